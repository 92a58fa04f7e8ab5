//! Random changes by every route, among random failures. All three sides must end alike, with each
//! change that nothing else has touched.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::rig::{Host, files, rows};
use crate::support::operator::pem;
use crate::support::{Database, wait_until};

const STATES: [&str; 3] = ["accepted", "pending", "rejected"];

#[test]
fn both_masters_and_the_database_end_alike() {
    turmoil(1, 120);
}

#[test]
#[ignore = "slow"]
fn both_masters_and_the_database_end_alike_for_many_seeds() {
    (2..14).for_each(|seed| turmoil(seed, 300));
}

fn turmoil(seed: u64, steps: usize) {
    let quiet = Vec::from_iter((0..steps / 20).map(|number| format!("quiet{number}")));
    let stays = ["stays"].into_iter().chain(quiet.iter().map(String::as_str));
    let (database, mut hosts) = Host::pair(&Vec::from_iter(stays), "");
    let (mut random, mut expected) =
        (StdRng::seed_from_u64(seed), BTreeMap::from([("stays".to_owned(), true)]));
    for step in 0..steps {
        let host = &mut hosts[random.random_range(0..2)];
        if step % 20 == 0 {
            // Each of these ids is changed once, so its end is known.
            let (revoked, added) = (&quiet[step / 20], format!("added{step}"));
            match random.random() {
                true => database.remove_key("accepted", revoked),
                false => {
                    host.link.mend();
                    host.run(&format!("key -d {revoked} -y"));
                }
            }
            database.put_key("accepted", &added, pem(1));
            expected.extend([(revoked.clone(), false), (added, true)]);
        }
        act(host, &database, &mut random);
        std::thread::sleep(Duration::from_millis(random.random_range(0..30)));
    }
    hosts.iter().for_each(|host| host.link.mend());
    let mut last = String::new();
    wait_until(&format!("all sides to agree, with seed {seed}"), || {
        for host in &hosts {
            host.settle();
            // So many removals in a short time may have been taken for an accident.
            host.run("store missing --restore").ok();
        }
        let mut sides = [rows(&database), files(hosts[0].state()), files(hosts[1].state())];
        let [rows, on_hosts @ ..] = &mut sides;
        // Damage does not spread, so it stays if the database has nothing to put in its place.
        let has_row = |name: &str| {
            let (_, id) = name.split_once('/').unwrap();
            STATES.iter().any(|state| rows.contains_key(&format!("{state}/{id}")))
        };
        for files in on_hosts {
            files.retain(|name, text| !text.is_empty() || has_row(name));
        }
        let odd = sides.each_ref().map(|side| {
            let is_odd = |(name, text): &(&String, &String)| {
                sides.iter().any(|other| other.get(*name) != Some(*text))
            };
            Vec::from_iter(side.iter().filter(is_odd))
        });
        if std::mem::replace(&mut last, format!("{odd:?}")) != last {
            println!("seed {seed}: {last}");
        }
        odd.iter().all(Vec::is_empty)
    });
    let keys = rows(&database);
    for (id, is_accepted) in expected {
        assert_eq!(keys.contains_key(&format!("accepted/{id}")), is_accepted, "{id}, seed {seed}");
    }
    for host in &hosts {
        for (id, key) in (0..6).flat_map(|id| [(format!("web{id}"), 0), (format!("web{id}"), 1)]) {
            let is_accepted =
                keys.get(&format!("accepted/{id}")).is_some_and(|it| it.trim() == pem(key).trim());
            assert_eq!(host.sign_in(&id, key).is_accepted(), is_accepted, "{id}, seed {seed}");
        }
    }
}

fn act(host: &mut Host, database: &Database, random: &mut StdRng) {
    let (id, key) = (format!("web{}", random.random_range(0..6)), random.random_range(0..2));
    let [from, to] = [(); 2].map(|()| STATES[random.random_range(0..3)]);
    let from = STATES.into_iter().find(|state| host.path(state, &id).exists()).unwrap_or(from);
    let (source, target) = (host.path(from, &id), host.path(to, &id));
    // The mirror may take a file away at any moment, so these calls may fail.
    match random.random_range(0..24) {
        0..=2 => drop(host.sign_in(&id, key)),
        3..=5 => drop(fs::write(&target, pem(key))),
        6 => drop(fs::write(&target, "")),
        7..=8 => drop(fs::remove_file(&source)),
        9 => drop(fs::rename(&source, &target)),
        10..=13 => {
            let act = ["accept", "reject", "delete"][random.random_range(0..3)];
            let done = match act {
                "delete" => fs::remove_file(&source),
                _ => fs::rename(&source, host.path(&format!("{act}ed"), &id)),
            };
            done.iter().for_each(|()| host.bus.fire("salt/key", &[("act", act), ("id", &id)]));
        }
        14..=15 => {
            let flag = ["-a", "-d", "--include-accepted -r"][random.random_range(0..3)];
            host.run(&format!("key {flag} {id} -y"));
        }
        16..=17 => database.put_key(to, &id, pem(key)),
        18 => database.remove_key(from, &id),
        19 => drop(fs::remove_dir_all(host.path(to, ""))),
        20 => host.link.cut(),
        21..=22 => host.link.mend(),
        _ => {
            host.kill();
            host.restart();
        }
    }
}
