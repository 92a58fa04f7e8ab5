//! Commands that speak for all masters.

use serde_json::Value;

use super::rig::Host;
use crate::history::sign_in_from;
use crate::support::{Minion, wait_until};

fn json(host: &Host, words: &str) -> Value {
    host.run(&format!("{words} --json")).ok().out.parse().unwrap()
}

#[test]
fn why_minions_and_status_name_the_master_whichever_one_is_asked() {
    let (_database, [one, mut two]) = Host::pair(&["web1", "web2"], "");
    // A minion may have another address towards each master.
    sign_in_from(2, &Minion::new("web1"), one.front.address()).grant();
    sign_in_from(3, &Minion::new("web1"), two.front.address()).grant();
    one.sign_in("web2", 0).grant();
    let why = json(&one, "why web1");
    assert_eq!([0, 1].map(|place| &why["sign_ins"][place]["master"]), ["two", "one"]);
    assert_eq!(why["findings"].as_array().unwrap().len(), 1, "{why}");
    one.run("why web1").ok().says("from 127.0.0.3 on two").says("MASTER");
    let minions = json(&two, "minions");
    assert_eq!([0, 1].map(|place| &minions[place]["master"]), ["two", "one"]);
    two.run("minions").ok().says("MASTER");
    one.run("status").ok().says("this is one").says("one: connected").says("two: connected");

    two.kill();
    wait_until("the master to be missed", || one.status()["masters"][1]["connected"] == false);
    one.run("status").ok().says("two: NOT CONNECTED");
    one.run("doctor").says("the master two is not connected");
    one.run("store forget one").fails_with("is connected");
    one.run("store forget three").fails_with("lists no master");
    one.run("store forget two").ok();
    assert_eq!(one.status()["masters"].as_array().unwrap().len(), 1);
    two.restart();
    two.run("status").ok().says("two: connected");
}

#[test]
fn prune_takes_a_minion_only_if_every_master_has_watched_and_none_has_seen_it() {
    let (database, [one, two]) = Host::pair(&["gone", "moved"], "");
    ["gone", "moved"].into_iter().for_each(|id| drop(one.sign_in(id, 0).grant()));
    let watched = || json(&one, "prune --unseen 1d --dry-run")["watched_seconds"].as_u64().unwrap();
    wait_until("some watching", || watched() >= 2);

    two.cut_off();
    two.sign_in("moved", 0).grant();
    one.run("prune --unseen 1s -y").fails_with("the master two is not connected");
    let stretches = || database.sql("SELECT sum(until - start) FROM saltgate.watches");
    let (before, progress) =
        (stretches(), || database.sql("SELECT max(until) FROM saltgate.recorders"));
    for _ in 0..4 {
        let last = progress();
        wait_until("a batch", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            progress() != last
        });
    }
    assert_eq!(stretches(), before);

    two.link.mend();
    two.settle();
    two.sign_in("moved", 0).grant();
    let pruned = json(&one, "prune --unseen 1s -y");
    assert_eq!(
        (&pruned["unseen"][0]["id"], &pruned["unseen"][0]["master"]),
        (&"gone".into(), &"one".into())
    );
    two.await_keys(&["accepted/moved"]);
}
