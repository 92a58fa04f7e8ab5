//! What reaches the upstream, and what does not.

use rmpv::Value;

use super::rig::Rig;
use crate::front::mock::{Load, Master, clear, new_key};
use crate::support::operator::{key, pem};
use crate::support::{Key, Wire, wait_until};

#[test]
fn requests_from_every_transport_arrive_as_they_were_sent_on_every_transport() {
    for (upstream, name) in Wire::ALL.into_iter().zip(["zeromq", "tcp", "ws"]) {
        let mut master = Master::reserve(upstream);
        master.start();
        let rig = Rig::before(master, &format!("upstream_transport = '{name}'"));
        let [_, session] = rig.sign_in();
        // Larger than a daemon with no upstream takes.
        let large = Load::job_return("1").set("return", vec![7_u8; 1 << 20]);
        let loads = [Load::new("_pillar"), Load::new("_file_hash"), large];
        for (wire, load) in Wire::ALL.into_iter().zip(loads) {
            rig.assert_relayed(wire, &load.sealed_with(&session, 3));
        }
        for (class, count) in [("pillar", 1), ("ordinary", 1), ("return", 1), ("sign_in", 0)] {
            assert_eq!(rig.metric(&format!("relayed_total{{class={class}}}")), f64::from(count));
        }
        assert_eq!(rig.metric("other_requests_total"), 3.0);
        assert!(!rig.daemon.monitor().scrape().contains_key("saltgate_answering"));
    }
}

#[test]
fn only_a_ping_or_a_proven_request_reaches_the_upstream() {
    let rig = Rig::new("");
    for (state, id) in [("accepted", "web2"), ("pending", "waiting"), ("rejected", "banned")] {
        rig.state.put_key(state, id, pem(0));
    }
    let ([publish, session], good) = (rig.sign_in(), Load::new("_pillar"));
    let strangers = ["web2", "waiting", "banned", "nobody", "../master.pub", ""];
    let loads = [
        good.clone().without("tok"),
        good.clone().set("tok", Value::Nil),
        good.clone().signed_by(Key::nth(1)),
        good.clone().set("id", "web2"),
        good.clone().without("id"),
    ];
    let loads = loads.into_iter().chain(strangers.map(|id| Load::from(id, "_pillar")));
    let requests: Vec<_> = (loads.map(|load| load.sealed_with(&session, 3)))
        .chain([(&new_key(), 3), (&publish, 3), (&publish, 2)].map(|(k, v)| good.sealed_with(k, v)))
        .chain(["publish", "wheel", "runner", "_return"].map(clear))
        .collect();
    requests.iter().for_each(|request| rig.assert_refused(request));
    assert_eq!(rig.metric("relay_dropped_total{cause=refused}"), requests.len() as f64);
    rig.assert_relayed(Wire::Tcp, &good.sealed_with(&session, 3));

    key(&rig.state, "-d web1 -y").ok();
    rig.assert_refused(&good.sealed_with(&session, 3));
    rig.assert_master_got_nothing();
}

#[test]
fn an_older_protocol_passes_if_it_is_allowed_and_under_the_publish_key() {
    let rig = Rig::new("minimum_auth_version = 2");
    let ([publish, _], good) = (rig.sign_in(), Load::new("_pillar"));
    rig.assert_refused(&good.sealed_with(&publish, 0));
    rig.assert_refused(&good.sealed_with(&new_key(), 2));
    rig.assert_refused(&good.clone().signed_by(Key::nth(1)).sealed_with(&publish, 2));
    rig.assert_refused(&Load::from("nobody", "_pillar").sealed_with(&publish, 2));
    rig.assert_refused(&good.clone().set("id", rmpv::Value::Nil).sealed_with(&publish, 2));
    rig.assert_relayed(Wire::ZeroMq, &good.sealed_with(&publish, 2));
}

#[test]
fn a_request_that_cannot_be_checked_gets_silence_and_goes_nowhere() {
    let rig = Rig::new("");
    let [_, session] = rig.sign_in();
    rig.state.put_key("accepted", "web1", "damaged");
    let request = Load::new("_pillar").sealed_with(&session, 3);
    // On WebSocket, a close takes the place of silence.
    let error = rig.send(Wire::WebSocket, &request).receive().unwrap_err();
    assert!(error.to_string().contains("reset"), "{error}");
    rig.daemon.logged(&["cannot check who sent a request", "web1"]);
    rig.assert_master_got_nothing();
}

#[test]
fn while_the_upstream_is_away_minions_sign_in_and_requests_wait_also_past_their_bytes() {
    let mut rig = Rig::before(Master::reserve(Wire::ZeroMq), "[relay]\nqueued_bytes = 1048576");
    let [_, session] = rig.sign_in();
    let bulky = Load::new("_mine").set("data", vec![0_u8; 100_000]);
    let [first, second] = [(); 2].map(|()| bulky.sealed_with(&session, 3));
    let mut waiting = rig.send(Wire::ZeroMq, &first);
    rig.daemon.logged(&["cannot reach the master"]);
    let mut slowed = rig.send(Wire::ZeroMq, &second);
    wait_until("the overflow", || rig.metric("relay_requests") == 2.0);
    rig.daemon.logged(&["minions are slowed down"]);
    rig.sign_in();
    assert_eq!(rig.daemon.monitor().ask("GET /readyz").0, 200);

    rig.master.start();
    (0..2).for_each(|_| rig.master.next().answer("late"));
    assert_eq!(slowed.receive().unwrap(), "late".into());
    assert_eq!(waiting.receive().unwrap(), "late".into());
    rig.assert_master_got_nothing();
}

crate::support::also_on_postgres![
    only_a_ping_or_a_proven_request_reaches_the_upstream,
    an_older_protocol_passes_if_it_is_allowed_and_under_the_publish_key,
];
