//! The relay's memory is bounded in bytes.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::json;

use super::mock::{Load, Rig, Site};
use crate::support::{Client, Minion, Wire};

const FULL: &str = "relay_dropped_total{cause=queue_full}";

fn padded(load: Load, field: &'static str, bytes: usize) -> Vec<u8> {
    load.set(field, vec![0_u8; bytes]).sealed()
}

#[test]
fn past_its_classes_bytes_a_request_waits_and_only_a_return_outlives_its_minion() {
    for wire in Wire::ALL {
        let mut rig = Rig::new(wire, "[relay]\nqueued_bytes = 1048576");
        rig.site.master.stop();
        let loads = [Load::new("_pillar"), Load::job_return("req")];
        let clients =
            loads.map(|load| [(); 6].map(|()| rig.send(&padded(load.clone(), "x", 100_000))));
        rig.await_metric("relay_requests", 12);
        drop(clients);
        rig.await_metric("relay_dropped_total{cause=abandoned}", 6);
        // Three returns fit. Each of the others keeps its connection's seat, which bounds them.
        rig.await_metric("connections", 3);
        rig.site.master.start();
        (0..6).for_each(|_| rig.next().answer("done"));
        rig.await_metric("connections", 0);
        rig.await_metric("relay_request_bytes", 0);
        assert_eq!((rig.metric(FULL), rig.metric("relayed_total{class=return}")), (0.0, 6.0));
    }
}

#[test]
fn a_minion_that_fills_a_class_costs_another_minion_one_turn() {
    let mut rig = Rig::new(Wire::Tcp, "[relay]\nwindow = 1\nqueued_bytes = 1048576");
    rig.site.enrol("web2");
    rig.site.master.stop();
    let bulky = || padded(Load::job_return("req"), "return", 100_000);
    let _returns = [(); 8].map(|()| rig.send(&bulky()));
    rig.await_metric("relay_requests", 8);
    let other = padded(Load::from("web2", "_return"), "return", 100_000);
    let mut client = rig.send(&other);
    rig.await_metric("relay_requests", 9);
    rig.site.master.start();
    let is_other = |_| {
        let taken = rig.next();
        let found = taken.body == other;
        taken.answer("done");
        found
    };
    assert!((0..2).any(is_other));
    assert_eq!(client.receive().unwrap(), "done".into());
}

#[test]
fn behind_an_overflow_the_next_request_waits_and_never_gets_the_wrong_reply() {
    for wire in [Wire::ZeroMq, Wire::WebSocket] {
        let rig = Rig::new(wire, "[relay]\nqueued_bytes = 1048576");
        let _filler = rig.send(&padded(Load::new("_mine"), "data", 200_000));
        let _held = rig.next();
        let [a, b] = [(); 2].map(|()| Load::new("_mine_get").sealed());
        let mut client = rig.send(&a);
        let late = rig.next().expect(&a);
        client.send(&b).unwrap();
        rig.assert_master_got_nothing();
        late.answer("for A");
        rig.next().expect(&b).answer("for B");
        assert_eq!(client.receive().unwrap(), "for B".into());
    }
}

/// Sends `count` returns at once to a master that is away, and then lets the master take them.
fn burst(wire: Wire, settings: &str, count: u32, bytes: usize, most_held: u32) {
    let mut rig = Rig::new(wire, settings);
    rig.site.master.stop();
    let address = rig.address();
    std::thread::scope(|scope| {
        for jid in 0..count {
            scope.spawn(move || {
                let request = padded(Load::job_return(&jid.to_string()), "return", bytes);
                assert_eq!(Client::connect(address, wire).exchange(&request), "stored".into());
            });
        }
        rig.daemon.logged(&["minions are slowed down"]);
        rig.site.master.start();
        // A large reply does not wait for the returns' room.
        let first = rig.next();
        let mut client = rig.send(&Load::new("_pillar").sealed());
        rig.next().answer(vec![0_u8; bytes]);
        client.receive().unwrap();
        assert!(rig.metric("relay_requests") <= most_held.into());
        first.answer("stored");
        (1..count).for_each(|_| rig.next().answer("stored"));
    });
    assert_eq!(rig.metric("relayed_total{class=return}"), f64::from(count));
}

#[test]
fn a_burst_of_large_returns_is_slowed_and_all_arrive() {
    let limits = "[limits]\nmessage_bytes = 1000000\nbuffered_bytes = 1000000";
    let settings = format!("{limits}\n[relay]\nwindow = 1\nqueued_bytes = 1048576");
    Wire::ALL.into_iter().for_each(|wire| burst(wire, &settings, 12, 600_000, 4));
}

#[test]
#[ignore = "slow"]
fn a_return_of_140_mb_arrives_with_the_default_limits() {
    let request = padded(Load::job_return("1"), "return", 140_000_000);
    Rig::new(Wire::ZeroMq, "").assert_relayed(&request);
}

#[test]
fn a_request_or_a_reply_past_message_bytes_closes_its_connection() {
    for wire in Wire::ALL {
        let rig = Rig::new(wire, "[limits]\nmessage_bytes = 100000");
        let mut client = rig.connect();
        let sent = client.send(&padded(Load::job_return("1"), "return", 100_000));
        assert!(sent.and_then(|()| client.receive()).is_err());
        rig.await_metric("closed_connections_total{cause=malformed}", 1);
        rig.daemon.logged(&["closed a connection", "limits.message_bytes allows 100000 bytes"]);
        let request = Load::new("_pillar").sealed();
        let _client = rig.send(&request);
        rig.next().expect(&request).answer(vec![0_u8; 100_001]);
        rig.await_metric("relay_dropped_total{cause=unanswered}", 1);
        rig.assert_master_got_nothing();
    }
}

#[test]
fn replies_for_a_peer_that_does_not_read_are_bounded() {
    const REPLY: usize = 12 << 20;
    let limits = "[limits]\nstall_seconds = 600\nmessage_bytes = 16000000";
    let rig = Rig::new(Wire::Tcp, &format!("{limits}\n[relay]\nqueued_bytes = 1048576"));
    let mut client = rig.connect();
    (0..3).for_each(|_| client.send(&Load::new("_serve_file").sealed()).unwrap());
    let [first, second, third] = [(); 3].map(|()| rig.next());
    // This is more than the sockets hold, so the connection is stuck on it.
    first.answer(vec![0_u8; REPLY]);
    client.stream().read_exact(&mut [0]).unwrap();
    second.answer(vec![0_u8; REPLY]);
    third.answer(vec![0_u8; REPLY]);
    rig.await_metric(FULL, 1);
    rig.assert_relayed(&Load::job_return("1").sealed());
}

#[test]
fn an_envelope_of_millions_of_values_is_refused_from_its_header() {
    let rig = Rig::new(Wire::Tcp, "[limits]\nstall_seconds = 600");
    let _client = rig.send(b"\xdd\x01\0\0\0");
    rig.await_metric("closed_connections_total{cause=malformed}", 1);

    let rig = Rig::new(Wire::ZeroMq, "");
    let mut request = Load::new("_pillar").sealed();
    request[0] += 1;
    request.extend([&b"\xa1x\xdd\0\x10\0\0"[..], &vec![0xc0; 1 << 20]].concat());
    rig.assert_refused(&request);
}

#[test]
fn a_slow_sender_loses_its_room_to_a_return_that_waits() {
    let limits = "[limits]\nstall_seconds = 2\nmessage_bytes = 32000000\nbuffered_bytes = 32000000";
    let rig = Rig::new(Wire::Tcp, limits);
    // The start of a message of 30 MiB.
    let mut slow = rig.send(b"\x81\xa1x\xc6\x01\xe0\0\0");
    slow.stream().write_all(&vec![0; 24 << 20]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut drip = |_| {
                std::thread::sleep(Duration::from_millis(250));
                slow.stream().write_all(&vec![0; 64 << 10]).is_err()
            };
            assert!((0..80).any(&mut drip));
        });
        rig.assert_relayed(&padded(Load::job_return("1"), "return", 1_000_000));
    });
    rig.daemon.logged(&["closed a connection", "while others waited for room"]);
}

#[test]
#[ignore = "slow"]
fn a_connection_does_not_wait_for_room_without_end() {
    let limits = "[limits]\nstall_seconds = 1\nmessage_bytes = 1000000\nbuffered_bytes = 1000000";
    let mut rig = Rig::new(Wire::Tcp, &format!("{limits}\n[relay]\nqueued_bytes = 1048576"));
    rig.site.master.stop();
    let request = |jid: u32| padded(Load::job_return(&jid.to_string()), "return", 100_000);
    let _clients = Vec::from_iter((0..16).map(|jid| rig.send(&request(jid))));
    rig.daemon.logged(&["closed a connection", "fill limits.buffered_bytes"]);
}

#[test]
#[ignore = "slow"]
fn a_burst_of_24_returns_of_50_mb_arrives_with_the_default_limits() {
    burst(Wire::ZeroMq, "[relay]\nwindow = 1", 24, 50_000_000, 25);
}

#[test]
fn large_sign_ins_that_wait_for_the_master_share_one_budget() {
    const SHED: &str = "shed_total{cause=queue_full}";
    let mut rig = Site::new(Wire::Tcp, json!({})).run_with(None, "");
    rig.site.master.stop();
    let small = Minion::new("web1").request().bytes();
    let large = Minion::new("web1").request().set("x", vec![0_u8; 60_000]).bytes();
    let fitting = (64 << 20) / (3 * (large.len() - 4096));
    let _large = Vec::from_iter((0..fitting + 5).map(|_| rig.send(&large)));
    rig.await_metric(SHED, 5);
    let _small = rig.send(&small);
    rig.await_metric("sign_in_requests_total", (fitting + 6).try_into().unwrap());
    assert_eq!(rig.metric(SHED), 5.0);
}
