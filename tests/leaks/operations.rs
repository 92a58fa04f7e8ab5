//! What operators do to a running server: reload it, scrape it and listen to it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use saltgate_core::answering::Received;
use saltgate_core::sign_in::TestHooks;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;

use crate::links::Link;
use crate::support::{Embedded, Minion, Monitor, PATIENCE, SelfSigned, State, wait_until};
use crate::usage::{Baseline, HEAP_SLACK};

/// What a stalled subscriber may cost.
const SUBSCRIBER_BYTES: usize = 1 << 20;

pub fn reloads() {
    let settings = |port| {
        format!("autosign_file = 'autosign.conf'\npublish_port = {port}\n{}", SelfSigned::TABLE)
    };
    let state = State::in_memory(&settings(1));
    state.write("autosign.conf", "web*\n");
    let certificate = SelfSigned::install(&state);
    let server = Embedded::start(&state, TestHooks::default());
    let mut clients = Link::ALL.map(|link| link.open(server.address, &certificate).unwrap());
    let mut round = |port: u64| {
        SelfSigned::install(&state);
        state.configure(&settings(port));
        server.server.reload(Embedded::config(&state)).unwrap();
        state.configure(&settings(port + 1000));
        state.write("server.key", "not a key");
        assert!(server.server.reload(Embedded::config(&state)).is_err());
        for client in &mut clients {
            assert_eq!(Minion::new("web1").request().send_on(client).grant().publish_port, port);
        }
    };
    round(1);
    let baseline = Baseline::take(&server);
    (2..=21).for_each(&mut round);
    baseline.assert_regained();
}

fn subscribe(state: &State) -> UnixStream {
    let mut socket = UnixStream::connect(state.dir().join("control.sock")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(b"{\"version\":1,\"command\":\"events\"}\n").unwrap();
    let mut line = String::new();
    BufReader::new(&socket).read_line(&mut line).unwrap();
    assert!(line.contains("subscribed"), "{line}");
    socket
}

/// Causes events of about 1.7 kB each, which cost no RSA.
fn cause_events(server: &Embedded, count: usize) {
    let request = Minion::new(&"\0".repeat(255)).request().bytes();
    let peer = Peer { address: server.address.ip(), transport: Transport::Tcp };
    for _ in 0..count {
        assert!(matches!(server.server.node().take(request.clone(), peer), Received::Reply(_)));
    }
}

pub fn scrapes_and_subscribers_that_come_and_go() {
    let state = State::in_memory(Monitor::SETTING);
    let server = Embedded::start(&state, TestHooks::default());
    let round = || {
        let _subscriber = subscribe(&state);
        cause_events(&server, 3);
        assert_eq!(server.monitor().ask("GET /metrics").0, 200);
        assert_eq!(server.monitor().ask("GET /readyz").0, 200);
    };
    let baseline = Baseline::take(&server).warm_up(round);
    (0..100).for_each(|_| round());
    baseline.assert_regained();
}

pub fn a_subscriber_that_never_reads() {
    let state = State::in_memory("");
    let server = Embedded::start(&state, TestHooks::default());
    let alone = Baseline::take(&server).warm_up(|| cause_events(&server, 1));
    let subscriber = subscribe(&state);
    let subscribed = Baseline::take(&server);
    cause_events(&server, 10_000);
    wait_until("events to be dropped", || server.metrics().dropped_events.get() > 9000);
    subscribed.assert_within(SUBSCRIBER_BYTES);
    drop(subscriber);
    alone.assert_regained();
}

pub fn events_with_no_subscriber() {
    let state = State::in_memory("");
    let server = Embedded::start(&state, TestHooks::default());
    let baseline = Baseline::take(&server).warm_up(|| drop(subscribe(&state)));
    cause_events(&server, 10_000);
    assert!(baseline.heap_growth() <= HEAP_SLACK, "{} bytes", baseline.heap_growth());
    assert_eq!(server.metrics().dropped_events.get(), 0);
}
