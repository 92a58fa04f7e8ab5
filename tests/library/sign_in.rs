//! Building a gate, and signing in without sockets.

use std::time::Duration;

use saltgate::{Builder, ErrorKind, Gate, Outcome, Received};

use super::rig::{Host, id, peer};
use crate::support::{Daemon, Key, Minion, Reply, State};

#[test]
fn each_reply_comes_with_its_outcome() {
    let host = Host::with(|gate| gate.settings("max_accepted_keys = 2").publish_port(14505));
    for (folder, name) in [("accepted", "web1"), ("pending", "waits"), ("rejected", "banned")] {
        host.state.put_key(folder, name, &Key::nth(0).public_pem);
    }
    host.state.put_key("accepted", "damaged", "");
    assert_eq!(host.admit(Minion::new("web1")).grant.publish_port, 14505);
    let cases = [
        (Minion::new("waits").request(), Outcome::Pending, Reply::Pending),
        (Minion::new("banned").request(), Outcome::Rejected, Reply::Refused),
        (Minion::with_key("web1", Key::nth(1)).request(), Outcome::Denied, Reply::Refused),
        (Minion::new("a/b").request(), Outcome::Refused, Reply::Refused),
        (Minion::new("damaged").request(), Outcome::Retry, Reply::Pending),
        (Minion::new("new").request(), Outcome::Full, Reply::Ret("full".into())),
        (Minion::new("web1").request().without("pub"), Outcome::Malformed, Reply::bad_load()),
        (Minion { version: 2, ..Minion::new("a") }.request(), Outcome::TooOld, Reply::bad_load()),
    ];
    for (request, outcome, reply) in cases {
        assert_eq!(host.send(&request), (outcome, reply));
    }
    assert_eq!(host.send(&Minion::new("web1").request().set("token", "x")).0, Outcome::BadToken);
    for (name, valid) in [("waits", Some(&id("waits"))), ("a/b", None)] {
        let received = host.wait(host.receive(&Minion::new(name).request().bytes(), peer()));
        assert!(matches!(received, Received::Answered(answer) if answer.id() == valid));
    }
}

#[tokio::test]
async fn a_setting_that_cannot_hold_is_an_error_that_names_it_and_makes_nothing() {
    let state = State::empty();
    let builder = || Gate::builder(state.dir());
    let open = builder().settings("open_mode = true");
    let cases: [(Builder, &str); 8] = [
        (builder().settings("\nauto_acept = true"), "line 2: unknown setting `auto_acept`"),
        (builder().settings("[limits]\nqueue = 0"), "limits.queue"),
        (builder().settings("auto_accept = True\nsalt_config = '/x'"), "salt_config: only the"),
        (builder().settings("[log]"), "log: only the daemon"),
        (builder().settings("[tls]\ncertfile = '/no/a'\nkeyfile = '/no/b'"), "tls.certfile /no/a"),
        (builder().publish_port(0), "publish_port"),
        (builder().max_request_age(Duration::MAX), "max_request_age"),
        (open.admission(|_| std::future::pending()), "open_mode"),
    ];
    for (builder, words) in cases {
        let error = builder.build().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    assert!(!state.dir().exists());
}

#[test]
fn a_gate_and_the_daemon_take_turns_on_one_state_folder() {
    let host = Host::open();
    host.admit(Minion::new("web1"));
    let second = host.wait(Gate::builder(host.state.dir()).build()).unwrap_err();
    assert!(second.to_string().contains("already serving"), "{second}");
    let Host { gate, runtime, state } = host;
    runtime.block_on(gate.close());
    assert!(Minion::new("web1").sign_in(Daemon::start(&state).address).is_accepted());
}
