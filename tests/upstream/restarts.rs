//! Job returns across a restart, which changes every session key.

use rmpv::Value;
use saltgate_proto::crypto::KeyString;
use serde_json::json;

use super::rig::Rig;
use crate::front::mock::{Load, Master};
use crate::support::operator::{Ran, key, pem};
use crate::support::{Daemon, Wire, saltgate, wait_until};

const SPOOL: &str = "state/upstream.spool";

/// The next return that the master gets, opened with the key from the socket.
fn next_return(rig: &Rig) -> Value {
    let (taken, read) =
        (rig.master.next(), |bytes: &[u8]| rmpv::decode::read_value(&mut { bytes }));
    let envelope = read(&taken.body).unwrap();
    taken.answer("stored");
    let session = rig.control().key("session_key", json!({"id": envelope["id"].as_str()}));
    let session = KeyString::parse(session.as_bytes()).unwrap();
    read(&session.open(envelope["load"].as_slice().unwrap()).expect("this run's key")).unwrap()
}

#[test]
fn kept_returns_open_with_the_next_runs_key_unless_their_minion_is_revoked() {
    let mut rig = Rig::before(Master::reserve(Wire::ZeroMq), "");
    for id in ["deleted", "replaced"] {
        rig.state.put_key("accepted", id, pem(0));
    }
    for (id, count) in ["deleted", "replaced", "web1"].into_iter().zip(1..) {
        let session = rig.control().key("session_key", json!({"id": id}));
        let load = Load::from(id, "_return").set("jid", "1").set("return", "a secret result");
        let _client = rig.send(Wire::ZeroMq, &load.sealed_with(&session, 3));
        wait_until("the queue", || rig.metric("relay_requests") == f64::from(count));
    }
    rig.stop_daemon();
    let kept = std::fs::read(rig.state.path(SPOOL)).unwrap();
    assert!(!String::from_utf8_lossy(&kept).contains("secret"));
    assert!(!Ran::of(&mut saltgate("fsck", &rig.state)).out.contains("spool"));

    key(&rig.state, "-d deleted -y").ok();
    rig.state.put_key("accepted", "replaced", pem(1));
    rig.master.start();
    rig.daemon = Daemon::start(&rig.state);
    let load = next_return(&rig);
    assert_eq!([&load["id"], &load["return"]], [&"web1".into(), &"a secret result".into()]);
    rig.daemon.logged(&["job returns are dropped", "count=2"]);
    rig.assert_master_got_nothing();
    wait_until("the spool to go", || !rig.state.path(SPOOL).exists());
}

#[test]
fn an_upstream_spool_of_format_1_is_delivered() {
    assert_spool_is_delivered(include_bytes!("../fixtures/returns-1/upstream.spool"));
}

#[test]
fn an_upstream_spool_of_format_2_is_delivered() {
    assert_spool_is_delivered(include_bytes!("../fixtures/returns-2/upstream.spool"));
}

fn assert_spool_is_delivered(spool: &[u8]) {
    let mut rig = Rig::new("");
    rig.stop_daemon();
    rig.state.write("state/master.pem", include_str!("../fixtures/state-1/state/master.pem"));
    rig.state.write("state/master.pub", include_str!("../fixtures/state-1/state/master.pub"));
    let web1 = include_str!("../fixtures/state-1/state/keys/65/accepted/web1");
    rig.state.put_key("accepted", "web1", web1);
    rig.state.write(SPOOL, spool);
    rig.daemon = Daemon::start(&rig.state);
    assert_eq!(next_return(&rig)["return"], "kept".into());
}

#[test]
fn a_return_outlives_kills_before_and_after_the_master_is_sent_it() {
    let mut rig = rig_with_a_return();
    wait_until("the spool", || rig.state.path(SPOOL).exists());
    let kept = std::fs::read(rig.state.path(SPOOL)).unwrap();
    assert!(!String::from_utf8_lossy(&kept).contains("a result"));
    let kill = |rig: &mut Rig| {
        rig.daemon.signal(rustix::process::Signal::KILL);
        rig.daemon.wait();
    };
    kill(&mut rig);
    rig.daemon = Daemon::start(&rig.state);
    rig.master.start();
    let _held = rig.master.next();
    kill(&mut rig);
    rig.master.stop();
    assert_delivered_after_a_start(rig);
}

#[test]
fn a_return_whose_key_cannot_be_read_at_a_start_waits_for_the_next() {
    let mut rig = rig_with_a_return();
    rig.stop_daemon();
    rig.state.put_key("accepted", "web1", "torn");
    rig.daemon = Daemon::start(&rig.state);
    rig.daemon.logged(&["job returns wait for the next start", "count=1"]);
    rig.stop_daemon();
    rig.state.put_key("accepted", "web1", pem(0));
    assert_delivered_after_a_start(rig);
}

#[test]
fn a_node_that_stops_without_its_database_loses_no_return() {
    crate::support::on_postgres(|| {
        let mut rig = rig_with_a_return();
        rig.state.database().unwrap().sql("ALTER TABLE saltgate.fleet RENAME TO away");
        wait_until("the loss", || rig.daemon.monitor().ask("GET /readyz").0 == 503);
        rig.stop_daemon();
        rig.state.database().unwrap().sql("ALTER TABLE saltgate.away RENAME TO fleet");
        assert_delivered_after_a_start(rig);
    });
}

/// A daemon that holds one return of `web1`, since its master is away.
fn rig_with_a_return() -> Rig {
    let rig = Rig::before(Master::reserve(Wire::ZeroMq), "");
    let session = rig.control().key("session_key", json!({"id": "web1"}));
    let load = Load::from("web1", "_return").set("jid", "1").set("return", "a result");
    let _client = rig.send(Wire::ZeroMq, &load.sealed_with(&session, 3));
    wait_until("the queue", || rig.metric("relay_requests") == 1.0);
    rig
}

fn assert_delivered_after_a_start(mut rig: Rig) {
    rig.master.start();
    rig.daemon = Daemon::start(&rig.state);
    assert_eq!(next_return(&rig)["return"], "a result".into());
}

crate::support::also_on_postgres![
    a_return_outlives_kills_before_and_after_the_master_is_sent_it,
    kept_returns_open_with_the_next_runs_key_unless_their_minion_is_revoked,
];
