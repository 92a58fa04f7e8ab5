//! Job returns across a restart, which changes every session key.

use rmpv::Value;
use saltgate::internal::crypto::KeyString;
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
    assert!(!rig.state.path(SPOOL).exists());
}

#[test]
fn an_upstream_spool_of_format_1_is_delivered() {
    let mut rig = Rig::new("");
    rig.stop_daemon();
    rig.state.write("state/master.pem", include_str!("../fixtures/state-1/state/master.pem"));
    rig.state.write("state/master.pub", include_str!("../fixtures/state-1/state/master.pub"));
    let web1 = include_str!("../fixtures/state-1/state/keys/65/accepted/web1");
    rig.state.put_key("accepted", "web1", web1);
    rig.state.write(SPOOL, include_bytes!("../fixtures/returns-1/upstream.spool"));
    rig.daemon = Daemon::start(&rig.state);
    assert_eq!(next_return(&rig)["return"], "kept".into());
}

crate::support::also_on_postgres![
    kept_returns_open_with_the_next_runs_key_unless_their_minion_is_revoked,
];
