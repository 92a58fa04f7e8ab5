//! The control socket's lines, limits and guards.

use std::fs;
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;

use rustix::process::Uid;
use serde_json::{Value, json};

use super::rig::Control;
use crate::support::operator::{STRANGER, needs_root};
use crate::support::{Daemon, State, wait_until};

const LIST: &str = r#"{"version": 1, "command": "list"}"#;

#[test]
fn requests_may_be_sent_together_and_the_last_needs_no_line_end() {
    let state = State::new("");
    let _daemon = Daemon::start(&state);
    let mut control = Control::connect(&state);
    control.say(format!("{LIST}\r\n{}\n{LIST}", r#"{"version":1,"command":"show","id":"x"}"#));
    control.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(control.next()["accepted"], json!([]));
    assert_eq!(control.next(), json!({"error": "x has no key", "code": "not_found"}));
    assert_eq!(control.next()["accepted"], json!([]));
    assert_eq!(control.next(), Value::Null);
}

#[test]
fn a_line_that_is_no_request_gets_an_error_and_ends_its_connection() {
    let state = State::new("");
    let _daemon = Daemon::start(&state);
    let padded = |size: usize| LIST.to_owned() + &" ".repeat(size - LIST.len() - 1);
    for (line, code, part) in [
        ("list", "bad_request", "expected"),
        (&"[".repeat(10_000), "bad_request", "expected a map"),
        (r#"{"command": "list"}"#, "version", "version 1"),
        (r#"{"version": 2, "command": "list"}"#, "version", "version 1"),
        (r#"{"version": 1, "command": "publish"}"#, "bad_request", "`publish_key`"),
        (r#"{"version": 1, "command": "show"}"#, "bad_request", "`id`"),
        (r#"{"version": 1, "command": "rotate", "dry_run": true}"#, "bad_request", "`dry_run`"),
        (
            r#"{"version": 1, "command": "events", "only": ["revoked"]}"#,
            "bad_request",
            "`revocation`",
        ),
        (r#"{"version": 1, "command": "events", "onyl": ["key"]}"#, "bad_request", "`onyl`"),
        (&padded(32_769), "bad_request", "32768 bytes"),
    ] {
        let mut control = Control::connect(&state);
        let reply = control.say(format!("{line}\n{LIST}\n")).next();
        assert!(reply["code"] == code && reply["error"].to_string().contains(part), "{reply}");
        assert_eq!(control.next(), Value::Null);
    }
    assert_eq!(Control::connect(&state).say(padded(32_768) + "\n").next()["denied"], json!([]));
}

#[test]
fn clients_are_bounded_and_subscribers_leave_room_for_commands() {
    let state = State::new("");
    let _daemon = Daemon::start(&state);
    let served = || {
        let mut control = Control::connect(&state);
        control.ask("list", json!({})).is_object().then_some(control)
    };
    let subscribers = [(); 32].map(|()| Control::subscribe(&state, &[]));
    let mut surplus = Control::connect(&state);
    assert_eq!(surplus.ask("events", json!({}))["code"], "busy");
    assert_eq!(surplus.next(), Value::Null);
    let _clients = [(); 32].map(|()| served().unwrap());
    assert!(served().is_none());
    drop(subscribers);
    let subscribes = || Control::connect(&state).ask("events", json!({}))["event"] == "subscribed";
    wait_until("a free seat", subscribes);
}

#[test]
fn a_client_that_stalls_is_closed_and_one_that_rests_is_not() {
    let state = State::new("");
    let _daemon = Daemon::start(&state);
    let [mut resting, mut silent, mut halting] = [(); 3].map(|()| Control::connect(&state));
    resting.ask("list", json!({}));
    halting.ask("list", json!({}));
    assert_eq!([halting.say("{").next(), silent.next()], [Value::Null, Value::Null]);
    assert!(resting.ask("list", json!({})).is_object());
}

#[test]
fn only_the_owner_is_answered_whatever_the_sockets_mode() {
    let state = State::new("");
    let _daemon = Daemon::start(&state);
    assert_eq!(fs::metadata(state.path("state/control.sock")).unwrap().mode() & 0o777, 0o600);
    needs_root();
    for (path, mode) in [("", 0o711), ("state", 0o711), ("state/control.sock", 0o666)] {
        state.chmod(path, mode);
    }
    let stranger = || {
        rustix::thread::set_thread_uid(Uid::from_raw(STRANGER)).unwrap();
        Control::connect(&state).ask("publish_key", json!({}))
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(stranger).join().unwrap()), Value::Null);
}
