//! A source that fills `max_pending_keys` pushes out only its own keys.

use std::net::SocketAddr;

use serde_json::json;

use crate::front::mock::Site;
use crate::history::sign_in_from;
use crate::support::operator::{key, pem};
use crate::support::{Client, Daemon, Minion, Reply, State, Wire, wait_until};

fn offer_many(host: u8, prefix: &str, numbers: std::ops::Range<usize>, to: SocketAddr) {
    for n in numbers {
        assert_eq!(
            sign_in_from(host, &Minion::new(&format!("{prefix}{n:02}")), to),
            Reply::Pending
        );
    }
}

fn count(state: &State, prefix: &str) -> usize {
    state.keys().iter().filter(|key| key.starts_with(prefix)).count()
}

#[test]
fn a_flood_makes_room_for_others_and_takes_none_from_them_also_after_a_restart() {
    let state = State::in_memory("max_pending_keys = 20");
    let daemon = Daemon::start(&state);
    offer_many(2, "nat", 0..12, daemon.address);
    offer_many(9, "junk", 0..8, daemon.address);
    state.put_key("denied", "junk00", pem(1));
    drop(daemon);
    let daemon = Daemon::start(&state);
    offer_many(9, "junk", 8..24, daemon.address);
    assert_eq!(count(&state, "pending/nat"), 12);
    offer_many(3, "late", 0..1, daemon.address);
    offer_many(2, "nat", 12..15, daemon.address);
    offer_many(9, "junk", 24..27, daemon.address);
    let counts =
        ["pending/nat", "pending/late", "pending/junk", "denied"].map(|it| count(&state, it));
    assert_eq!(counts, [15, 1, 4, 0]);
    assert!(state.keys().contains(&"pending/junk26".into()));
}

#[test]
fn a_flood_that_has_stopped_makes_room_and_a_second_one_takes_none_from_the_others() {
    let state = State::in_memory("max_pending_keys = 20");
    let daemon = Daemon::start(&state);
    offer_many(9, "junk", 0..20, daemon.address);
    offer_many(2, "nat", 0..8, daemon.address);
    assert_eq!([count(&state, "pending/nat"), count(&state, "pending/junk")], [8, 12]);
    offer_many(8, "more", 0..30, daemon.address);
    assert_eq!(count(&state, "pending/nat"), 8);
}

#[test]
fn sources_with_few_keys_lose_none() {
    let state = State::in_memory("max_pending_keys = 6");
    let daemon = Daemon::start(&state);
    [2, 3, 4, 5]
        .into_iter()
        .for_each(|host| offer_many(host, &format!("h{host}-"), 0..2, daemon.address));
    assert_eq!([count(&state, "pending"), count(&state, "pending/h5")], [6, 0]);
    crate::history::run("status", &state, &[]).fails_with("max_pending_keys is reached");
}

#[test]
fn pending_keys_alone_are_deleted_by_address_or_age() {
    let state = State::in_memory("");
    let daemon = Daemon::start(&state);
    offer_many(2, "a", 0..2, daemon.address);
    offer_many(3, "b", 0..2, daemon.address);
    key(&state, "-a a00 -y").ok();
    key(&state, "-D --pending-from 127.0.0.2 -y").ok();
    key(&state, "-D --pending-older-than 1h -y").ok();
    assert_eq!(state.keys(), ["accepted/a00", "pending/b00", "pending/b01"]);
    key(&state, "-d *0 --pending-older-than 1ms --pending-from 127.0.0.0/8 -y").ok();
    assert_eq!(state.keys(), ["accepted/a00", "pending/b01"]);
    assert_eq!(key(&state, "-A --pending-from 127.0.0.3 -y").code, 2);
}

#[test]
fn so_it_is_while_the_master_answers() {
    let rig = Site::new(Wire::ZeroMq, json!({})).run_with(None, "max_pending_keys = 4");
    let (site, pending) = (&rig.site, |id| rig.site.path(&format!("pki/minions_pre/{id}")));
    wait_until("the keys to be watched", || site.path("state/audited-keys.json").exists());
    let send = |host: u8, id: &str| {
        let mut client =
            Client::connect_from([127, 0, 0, host].into(), rig.address(), Wire::ZeroMq);
        client.send(&Minion::new(id).request().bytes()).unwrap();
        client
    };
    for (host, id) in [(2, "honest"), (9, "junk1"), (9, "junk2"), (9, "junk3")] {
        let _client = send(host, id);
        let taken = rig.next();
        site.state.write(pending(id), pem(0));
        taken.answer(0);
        wait_until("its line", || {
            crate::history::key_lines(&site.state, "attempts").concat().contains(id)
        });
    }
    let mut waiting = Vec::new();
    wait_until("room", || {
        waiting.push(send(3, "late"));
        std::thread::sleep(std::time::Duration::from_millis(100));
        !pending("junk1").exists()
    });
    assert!(["honest", "junk2", "junk3"].iter().all(|id| pending(id).exists()));
}

crate::support::also_on_postgres![
    a_flood_makes_room_for_others_and_takes_none_from_them_also_after_a_restart,
    pending_keys_alone_are_deleted_by_address_or_age,
];
