//! `saltgate events`.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::process::Signal;
use saltgate::internal::{Config, Server};
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Disk;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;
use serde_json::{Value, json};

use crate::support::{
    Client, Daemon, Embedded, Key, Minion, PATIENCE, Reply, State, Turnstile, Wire, saltgate,
    wait_for, wait_until,
};

/// The command, past its `subscribed` line. Its output is read only on demand.
pub struct Subscriber {
    child: Child,
    output: BufReader<UnixStream>,
}

impl Subscriber {
    pub fn start(state: &State) -> Self {
        Self::run(saltgate("events", state))
    }

    fn run(mut command: Command) -> Self {
        // Unlike a pipe, a socket can time out.
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let child = command.stdout(OwnedFd::from(theirs)).stderr(Stdio::piped()).spawn().unwrap();
        let mut subscriber = Self { child, output: BufReader::new(ours) };
        assert_eq!(subscriber.next(), json!({"event": "subscribed"}));
        subscriber
    }

    /// The next event of one kind.
    pub fn next_of(&mut self, kind: &str) -> Value {
        (0..1000).map(|_| self.next()).find(|event| event["event"] == kind).unwrap()
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.strip_suffix('\n').expect("a whole line").into()
    }

    /// The next event, without its time.
    pub fn next(&mut self) -> Value {
        let line = self.line();
        assert!(line.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line:?}");
        let mut event: Value = serde_json::from_str(&line).unwrap();
        let time = event.as_object_mut().unwrap().remove("time").unwrap().as_f64().unwrap();
        let age = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - time;
        assert!(age.abs() < 3600.0, "{line}");
        event
    }

    /// Reads until each of `total` numbered events has come or been counted. Gives the count.
    fn account_for(&mut self, total: u64) -> u64 {
        let (mut number, mut missed) = (0, 0);
        while number < total {
            let event = self.next();
            if event["event"] == "missed" {
                let count = event["count"].as_u64().unwrap();
                (number, missed) = (number + count, missed + count);
            } else {
                assert_eq!(event["id"], bulky_id(number));
                number += 1;
            }
        }
        assert_eq!(number, total);
        missed
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// An id that is refused without RSA work, and makes a long event.
fn bulky_id(number: u64) -> String {
    format!("{number}{}", "\0".repeat(250))
}

fn tokenless(id: &str) -> Minion<'static> {
    Minion { with_token: false, ..Minion::new(id) }
}

fn sign_in_event(id: &str, outcome: &str, transport: &str, reason: Option<&str>) -> Value {
    json!({
        "event": "sign_in", "outcome": outcome, "id": id, "address": "127.0.0.1",
        "transport": transport, "version": 3, "reason": reason,
    })
}

#[test]
fn every_subscriber_gets_each_kind_of_event_as_a_json_line() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let mut subscribers = [(); 2].map(|()| Subscriber::start(&state));
    let mut expect =
        |event: Value| subscribers.iter_mut().for_each(|s| assert_eq!(s.next(), event));

    Minion::new("web1").sign_in(daemon.address);
    expect(json!({"event": "key", "id": "web1", "state": "pending"}));
    expect(sign_in_event("web1", "pending", "zeromq", None));

    let impostor = Minion::with_key("web1", Key::nth(1));
    impostor.request().send_on(&mut Client::connect(daemon.address, Wire::Tcp));
    expect(json!({"event": "key", "id": "web1", "state": "denied"}));
    expect(sign_in_event("web1", "denied", "tcp", Some("the id belongs to another key")));

    for (settings, applied) in [("junk", false), ("", true)] {
        state.configure(settings);
        daemon.signal(Signal::HUP);
        expect(json!({"event": "reload", "applied": applied}));
    }
    let disk = Disk::open_state(&state.dir()).unwrap();
    drop(disk.request_rotation().unwrap());
    expect(json!({"event": "rotation", "cause": "revocation"}));
}

#[test]
fn each_accepted_key_that_a_command_takes_away_is_a_revocation() {
    let state = State::new("");
    for (folder, id) in [("accepted", "a\nb"), ("accepted", "c"), ("pending", "d")] {
        state.put_key(folder, id, &Key::nth(0).public_pem);
    }
    let _daemon = Daemon::start(&state);
    let mut subscriber = Subscriber::start(&state);
    assert!(saltgate("key", &state).args(["-D", "-y"]).output().unwrap().status.success());
    assert_eq!(subscriber.next(), json!({"event": "revocation", "id": "a\nb"}));
    assert_eq!(subscriber.next(), json!({"event": "revocation", "id": "c"}));
    assert_eq!(subscriber.next(), json!({"event": "rotation", "cause": "revocation"}));
}

#[test]
fn the_stream_starts_exactly_at_the_subscribed_line() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let mut client = Client::connect(daemon.address, Wire::Tcp);
    for round in 0..25 {
        client.exchange(&tokenless("before\0").request().bytes());
        let request = tokenless(&bulky_id(round)).request().bytes();
        let mut subscriber = Subscriber::start(&state);
        client.exchange(&request);
        assert_eq!(subscriber.next()["id"], bulky_id(round));
    }
}

#[test]
fn a_subscriber_that_stops_reading_holds_nobody_up_and_is_told_what_it_missed() {
    const EVENTS: u64 = 1500;
    let state = State::new("auto_accept = true");
    let server = Embedded::start(&state, TestHooks::default());
    let (mut stalled, mut attentive) = (Subscriber::start(&state), Subscriber::start(&state));
    let mut client = Client::connect(server.address, Wire::ZeroMq);
    for number in 0..EVENTS {
        assert_eq!(tokenless(&bulky_id(number)).request().send_on(&mut client), Reply::bad_load());
        assert_eq!(attentive.next()["id"], bulky_id(number));
    }
    let missed = stalled.account_for(EVENTS);
    assert!(missed > 0);
    assert_eq!(server.metrics().dropped_events.get(), missed);

    assert!(Minion::new("web1").request().send_on(&mut client).is_accepted());
    assert_eq!(stalled.next(), json!({"event": "key", "id": "web1", "state": "accepted"}));
}

#[test]
fn events_lost_while_the_server_is_too_busy_to_forward_them_are_counted_too() {
    const EVENTS: u64 = 5000;
    let state = State::new("");
    let server = Embedded::start(&state, TestHooks::default());
    let mut subscriber = Subscriber::start(&state);
    let (turnstile, request) = (Arc::<Turnstile>::default(), tokenless("").request());
    let io_thread = Arc::clone(&turnstile);
    let busy = turnstile.catch(|| drop(server.runtime.spawn(async move { io_thread.pass() })));
    let peer = Peer { address: server.address.ip(), transport: Transport::Tcp };
    (0..EVENTS).fold(request, |request, number| {
        let request = request.set("id", bulky_id(number));
        drop(server.server.node().take(request.bytes(), peer));
        request
    });
    drop(busy);
    let missed = subscriber.account_for(EVENTS);
    assert!(missed > 0);
    wait_until("the counter", || server.metrics().dropped_events.get() == missed);
}

#[test]
fn a_request_cannot_name_an_event_or_add_a_field() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let mut subscriber = Subscriber::start(&state);
    let ids = [
        r#"x","event":"reload","applied":true,"y":""#,
        "x\"}\n{\"event\":\"missed\",\"count\":1}",
        "\u{1b}[2J\u{9b}\u{202e}\u{7f}\r",
        "null",
    ];
    for id in ids {
        let mut request = Minion::new(id).request();
        for field in ["event", "tag", "outcome", "address", "reason", "time", "extra"] {
            request = request.set(field, "forged");
            request.envelope.push((field.into(), "forged".into()));
        }
        request.send_to(daemon.address);
        assert_eq!(subscriber.next(), json!({"event": "key", "id": id, "state": "pending"}));
        assert_eq!(subscriber.next(), sign_in_event(id, "pending", "zeromq", None));
    }
    Minion::new("").request().set("id", &b"a\xff"[..]).send_to(daemon.address);
    assert_eq!(subscriber.next()["id"], "a\u{fffd}");
    Minion::new(&"a".repeat(100_000)).sign_in(daemon.address);
    assert!(subscriber.line().len() < 1000, "a request cannot make an event large");
}

#[test]
fn no_event_holds_a_secret() {
    let state = State::new("auto_accept = true\nautosign_grains_dir = 'grains'");
    state.write("grains/uuid", "grain-secret\n");
    let daemon = Daemon::start(&state);
    let mut subscriber = Subscriber::start(&state);
    let grains = rmpv::Value::Map(vec![("uuid".into(), "grain-secret".into())]);
    let request = |id| Minion::new(id).request().set("autosign_grains", grains.clone());
    let grant = request("web1").send_to(daemon.address).grant();
    request("web1").set("token", "token-secret").send_to(daemon.address);
    // A private key in place of the public one is an easy mistake.
    request("web2").set("pub", &*Key::nth(0).private_pem).send_to(daemon.address);
    request("web3").set("enc_algo", "field-secret").send_to(daemon.address);

    let lines = [(); 5].map(|()| subscriber.line()).join("\n");
    assert!(["accepted", "bad_token", "refused", "malformed"].iter().all(|o| lines.contains(o)));
    let [aes, session] = [grant.aes, grant.session].map(|key| String::from_utf8(key).unwrap());
    let private = [Key::master(), Key::nth(0)].map(|key| key.private_pem.lines().nth(9).unwrap());
    for secret in [&aes[..16], &session[..16], "-secret", private[0], private[1]] {
        assert!(!lines.contains(secret), "{secret} in {lines}");
    }
}

#[test]
fn the_state_path_may_be_longer_than_a_socket_address() {
    let state = State::new("");
    let long = state.path("long-".repeat(50));
    std::fs::rename(state.dir(), &long).unwrap();
    let config = Embedded::config(&state).unwrap();
    let config = Config { state_dir: Some(long.clone()), ..config };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let start = async { Server::start(config, TestHooks::default()).unwrap() };
    let server = runtime.block_on(start);

    let mut command = Command::new(env!("CARGO_BIN_EXE_saltgate"));
    command.args(["events", "--config"]).arg(state.config_file()).arg("--state-dir").arg(long);
    let mut subscriber = Subscriber::run(command);
    Minion::new("web1").sign_in(server.addresses[0]);
    assert_eq!(subscriber.next()["id"], "web1");
}

#[test]
fn the_command_fails_clearly_when_the_daemon_stops_or_is_not_there() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let mut subscriber = Subscriber::start(&state);
    drop(daemon);
    let status = wait_for("the command to end", || subscriber.child.try_wait().unwrap());
    let complaint = std::io::read_to_string(subscriber.child.stderr.take().unwrap()).unwrap();
    assert!(status.code() == Some(1) && complaint.contains("daemon stopped"), "{complaint}");

    let output = saltgate("events", &state).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("no saltgate is serving"));
}
