//! The relay's memory is bounded in bytes.

use std::io::Read;

use super::mock::{Load, Rig};
use crate::support::Wire;

const FULL: &str = "relay_dropped_total{cause=queue_full}";

fn padded(load: Load, field: &'static str, bytes: usize) -> Vec<u8> {
    load.set(field, vec![0_u8; bytes]).sealed()
}

#[test]
fn a_class_that_has_filled_its_bytes_gets_silence_and_the_others_go_on() {
    let mut rig = Rig::new(Wire::ZeroMq, "[relay]\nqueued_bytes = 1048576");
    rig.site.master.stop();
    // Pillar has a quarter of the room.
    let _clients = [(); 5].map(|()| rig.send(&padded(Load::new("_pillar"), "grains", 100_000)));
    rig.await_metric(FULL, 3);
    assert_eq!(rig.metric("relay_requests"), 2.0);
    let _job = rig.send(&padded(Load::job_return("1"), "return", 100_000));
    rig.await_metric("relay_requests", 3);
    assert!((300_000.0..310_000.0).contains(&rig.metric("relay_request_bytes")));
    rig.site.master.start();
    (0..3).for_each(|_| rig.next().answer("done"));
    rig.await_metric("relay_request_bytes", 0);
    rig.assert_master_got_nothing();
}

#[test]
fn a_resent_return_is_held_to_the_limit_too() {
    let mut rig = Rig::new(Wire::ZeroMq, "[relay]\nqueued_bytes = 1048576");
    rig.site.master.stop();
    let small = ["1", "2"].map(|jid| Load::job_return(jid).sealed());
    let _clients = small.each_ref().map(|request| rig.send(request));
    rig.await_metric("relay_requests", 2);
    let _large = rig.send(&padded(Load::job_return("1"), "sig", 500_000));
    rig.await_metric(FULL, 1);
    rig.site.master.start();
    let taken = [rig.next(), rig.next()];
    assert!(small.iter().all(|request| taken.iter().any(|taken| taken.body == *request)));
}

#[test]
fn a_request_or_a_reply_past_message_bytes_closes_its_connection() {
    for wire in Wire::ALL {
        let rig = Rig::new(wire, "[limits]\nmessage_bytes = 100000");
        let mut client = rig.connect();
        let sent = client.send(&padded(Load::job_return("1"), "return", 100_000));
        assert!(sent.and_then(|()| client.receive()).is_err());
        rig.await_metric("closed_connections_total{cause=malformed}", 1);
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
