//! What reaches the master, in which order, and how often.

use std::io::{Read, Write};

use rmpv::Value;

use super::mock::{Load, Rig, clear};
use crate::support::{Client, Wire, pack};

const ONE_AT_A_TIME: &str = "[relay]\nwindow = 1";

/// Sends a request on a TCP connection, under this `mid`.
fn send_as(client: &mut Client, mid: &str, body: &[u8]) {
    let head = pack(&Value::Map(vec![("mid".into(), mid.into())]));
    client.stream().write_all(&[b"\x82\xa4head", &head[..], b"\xa4body", body].concat()).unwrap();
}

fn next_tagged(client: &mut Client) -> (String, String) {
    let frame = rmpv::decode::read_value(client.stream()).unwrap();
    [&frame["head"]["mid"], &frame["body"]].map(|text| text.as_str().unwrap().to_owned()).into()
}

#[test]
fn the_original_bytes_pass_both_ways_on_each_transport() {
    // Bytes in a str that is longer than it need be.
    let reply = [&b"\xdb\0\x01\0\0"[..], &[0xfe; 0x10000]].concat();
    for wire in Wire::ALL {
        let rig = Rig::new(wire, "");
        let mut client = rig.connect();
        for (command, size) in [("_pillar", 0), ("_file_recv", 2 << 20), ("_return", 9)] {
            let request = Load::new(command).set("data", vec![7_u8; size]).sealed();
            client.send(&request).unwrap();
            rig.next().expect(&request).answer_with_bytes(reply.clone());
            let framing = match wire {
                Wire::ZeroMq => 11,
                Wire::Tcp => 17,
                Wire::WebSocket => 10,
            };
            let mut received = vec![0; framing + reply.len()];
            client.stream().read_exact(&mut received).unwrap();
            assert!(received.ends_with(&reply), "{wire:?} {command}");
        }
        for class in ["pillar", "ordinary", "return"] {
            assert_eq!(rig.metric(&format!("relayed_total{{class={class}}}")), 1.0);
        }
    }
}

#[test]
fn after_a_twice_and_then_b_each_reply_has_its_own_head() {
    let rig = Rig::new(Wire::Tcp, "");
    let (a, b) = (Load::new("_pillar").sealed(), Load::new("_mine_get").sealed());
    let mut client = rig.connect();
    send_as(&mut client, "a1", &a);
    let late = rig.next().expect(&a);
    send_as(&mut client, "a2", &a);
    send_as(&mut client, "b", &b);
    rig.next().expect(&b).answer("for B");
    assert_eq!(next_tagged(&mut client), ("b".into(), "for B".into()));
    late.answer("for A");
    let mut replies = [next_tagged(&mut client), next_tagged(&mut client)];
    replies.sort();
    assert_eq!(replies, ["a1", "a2"].map(|mid| (mid.into(), "for A".into())));
    rig.assert_master_got_nothing();
}

#[test]
fn where_replies_have_no_head_b_never_gets_the_late_reply_to_a() {
    for wire in [Wire::ZeroMq, Wire::WebSocket] {
        let rig = Rig::new(wire, "");
        let (a, b) = (Load::new("_pillar").sealed(), Load::new("_mine_get").sealed());
        let mut client = rig.send(&a);
        let late = rig.next().expect(&a);
        client.send(&a).unwrap();
        client.send(&b).unwrap();
        let second = rig.next().expect(&b);
        late.answer("for A");
        rig.await_metric("relay_requests", 1);
        second.answer("for B");
        assert_eq!(client.receive().unwrap(), "for B".into());
    }
}

#[test]
fn returns_go_before_files_and_files_before_pillar() {
    let rig = Rig::new(Wire::ZeroMq, ONE_AT_A_TIME);
    // Both connections are taken, and only one comes free.
    let mut clients = vec![rig.send(&clear("ping"))];
    let _stuck = rig.next();
    clients.push(rig.send(&Load::new("_file_list").sealed()));
    let first = rig.next();
    let queued = ["_pillar", "_serve_file", "_return"].map(|command| Load::new(command).sealed());
    for (count, request) in (3..).zip(&queued) {
        clients.push(rig.send(request));
        rig.await_metric("relay_requests", count);
    }
    first.answer("done");
    queued.iter().rev().for_each(|request| rig.next().expect(request).answer("done"));
}

#[test]
fn a_stream_of_returns_does_not_starve_pillar() {
    let rig = Rig::new(Wire::Tcp, ONE_AT_A_TIME);
    let _ping = rig.send(&clear("ping"));
    let _stuck = rig.next();
    let (job, pillar) = (Load::job_return("req"), Load::new("_pillar").sealed());
    let mut clients = vec![rig.send(&job.sealed())];
    let first = rig.next();
    clients.extend((0..40).map(|_| rig.send(&job.sealed())).chain([rig.send(&pillar)]));
    rig.await_metric("relay_requests", 43);
    first.answer("done");
    let is_pillar = |_: &u32| {
        let taken = rig.next();
        let found = taken.body == pillar;
        taken.answer("done");
        found
    };
    assert_eq!((1..=41).find(is_pillar), Some(16));
}

#[test]
fn requests_pass_a_stuck_one_while_a_connection_is_free() {
    let rig = Rig::new(Wire::ZeroMq, ONE_AT_A_TIME);
    let _waiting = rig.send(&Load::new("_pillar").sealed());
    let _stuck = rig.next();
    (0..10).for_each(|jid| rig.assert_relayed(&Load::job_return(&jid.to_string()).sealed()));
}

#[test]
fn requests_whose_minion_has_left_are_dropped_except_returns() {
    for wire in Wire::ALL {
        let mut rig = Rig::new(wire, "");
        rig.site.master.stop();
        let requests = ["_pillar", "_serve_file", "_return"].map(|cmd| Load::new(cmd).sealed());
        let clients = requests.each_ref().map(|request| rig.send(request));
        rig.await_metric("relay_requests", 3);
        drop(clients);
        rig.await_metric("relay_dropped_total{cause=abandoned}", 2);
        rig.await_metric("connections", 0);
        rig.site.master.start();
        rig.next().expect(&requests[2]).answer("done");
        rig.assert_master_got_nothing();
    }
}

#[test]
fn only_a_return_is_sent_again_and_only_five_times_when_the_master_drops_the_connection() {
    for wire in Wire::ALL {
        let rig = Rig::new(wire, "");
        for (count, command) in (1..).zip(["_return", "_minion_event", "_pillar"]) {
            let request = Load::new(command).sealed();
            let _client = rig.send(&request);
            let tries = if command == "_return" { 5 } else { 1 };
            (0..tries).for_each(|_| drop(rig.next().expect(&request)));
            rig.await_metric("relay_dropped_total{cause=unanswered}", count);
            rig.await_metric("relay_requests", 0);
        }
        rig.assert_master_got_nothing();
    }
}

#[test]
fn a_return_that_its_minion_encrypts_again_arrives_once() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    rig.site.master.stop();
    let job = Load::job_return("20260102030405");
    drop(rig.send(&job.sealed()));
    rig.await_metric("relay_requests", 1);
    let again = job.sealed();
    let mut client = rig.send(&again);
    rig.await_metric("relay_dropped_total{cause=duplicate}", 1);
    rig.site.master.start();
    rig.next().expect(&again).answer("stored");
    assert_eq!(client.receive().unwrap(), "stored".into());
    rig.assert_master_got_nothing();
}
