//! Every change has its line, on disk before the change is confirmed.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use saltgate_core::audit::{Actor, Audit, AuditEvent, By, GENERATIONS, MAX_FILE_BYTES};
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::{Disk, DiskHook, Folder, Step};
use saltgate_core::store::{OperatorPlan, Selection, Store, Verb};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use serde_json::json;

use super::{HOSTILE, audit_lines, key_lines, sign_in_from};
use crate::support::operator::{
    Ran, assert_owned_by, fingerprint, give_away, key, pem, start, state_with,
};
use crate::support::{Daemon, Embedded, Key, Minion, Reply, State, saltgate, wait_until};

fn failing(at: fn(Step<'_>) -> bool) -> DiskHook {
    Arc::new(move |step| if at(step) { Err(Errno::NOSPC.into()) } else { Ok(()) })
}

#[test]
fn a_keys_life_is_recorded_with_who_when_where_and_which_key() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    assert_eq!(sign_in_from(2, &Minion::new(HOSTILE), daemon.address), Reply::Pending);
    let mut accept = saltgate("key", &state);
    accept.env("SUDO_USER", "ops").env("SSH_CONNECTION", "192.0.2.7 50000 192.0.2.1 22");
    Ran::of(accept.arg("-Ay")).ok();
    sign_in_from(3, &Minion::with_key(HOSTILE, Key::nth(1)), daemon.address);
    Ran::of(saltgate("key", &state).args(["--literal", "--include-denied", "-ya", HOSTILE])).ok();
    let operators = || audit_lines(&state.dir(), "operators");
    wait_until("the rotation", || operators().len() == 5);

    let [first, second] = [0, 1].map(|index| fingerprint(pem(index)));
    let uid = rustix::process::getuid().as_raw();
    let expected = [
        json!({"id": HOSTILE, "from": null, "to": "pending", "fingerprint": first, "by": "minion", "address": "127.0.0.2"}),
        json!({"to": "denied", "fingerprint": second, "by": "minion", "address": "127.0.0.3"}),
        json!({"event": "rotation", "cause": "start", "by": "saltgate"}),
        json!({"from": "pending", "to": "accepted", "fingerprint": first, "by": "user", "uid": uid,
            "sudo_user": "ops", "via": "saltgate key", "address": "192.0.2.7"}),
        json!({"from": "accepted", "to": "accepted", "fingerprint": second, "replaced": first}),
        json!({"from": "denied", "to": null, "fingerprint": second}),
        json!({"event": "rotation", "cause": "revocation"}),
    ];
    let lines = [audit_lines(&state.dir(), "attempts"), operators()].concat();
    assert_eq!(lines.len(), expected.len());
    for (line, expected) in lines.iter().zip(expected) {
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&line[name], value, "{line}");
        }
        let time = humantime::parse_rfc3339(line["time"].as_str().unwrap()).unwrap();
        assert!(time.elapsed().unwrap().as_secs() < 600 && line["format"] == 1, "{line}");
    }
}

#[test]
fn the_line_is_written_before_the_change_and_synced_before_the_reply() {
    let (state, steps) = (State::new("auto_accept = true"), Arc::new(Mutex::new(Vec::new())));
    let (on_disk, at_work) = (Arc::clone(&steps), Arc::clone(&steps));
    let watcher = move |step: Step<'_>| {
        on_disk.lock().extend(match step {
            Step::Append("audit/admissions.jsonl") => Some("line"),
            Step::Rename(_, to) if to.ends_with("web1") => Some("change"),
            Step::SyncAppended("audit/admissions.jsonl") => Some("sync"),
            _ => None,
        });
        Ok(())
    };
    let work = move |_: Option<&MinionId>| at_work.lock().push("reply");
    let server = Embedded::start(
        &state,
        TestHooks {
            disk: Some(Arc::new(watcher)),
            work: Some(Arc::new(work)),
            ..TestHooks::default()
        },
    );
    assert!(Minion::new("web1").sign_in(server.address).is_accepted());
    assert_eq!(*steps.lock(), ["line", "change", "sync", "reply"]);
    assert_eq!(key_lines(&state, "admissions"), ["key web1 >accepted autosign"]);
}

#[test]
fn no_key_is_accepted_without_its_line_and_a_failed_change_is_corrected() {
    let undone = ["key web1 >accepted autosign", "key_undone web1 >accepted autosign"];
    let faults: [(DiskHook, &[&str]); 3] = [
        (failing(|step| matches!(step, Step::Append(_))), &[]),
        (failing(|step| matches!(step, Step::SyncAppended(_))), &undone),
        (failing(|step| matches!(step, Step::Rename(_, to) if to.ends_with("web1"))), &undone),
    ];
    for (watcher, lines) in faults {
        let state = State::new("auto_accept = true");
        let server =
            Embedded::start(&state, TestHooks { disk: Some(watcher), ..TestHooks::default() });
        assert_eq!(Minion::new("web1").sign_in(server.address), Reply::Pending);
        assert_eq!((server.counted(Outcome::Retry), state.keys().len()), (1, 0));
        assert_eq!(key_lines(&state, "admissions"), lines);
    }
}

#[test]
fn a_log_that_cannot_be_written_stops_an_accept_but_no_revocation() {
    let state = state_with(&[("pending", "a", 0), ("pending", "b", 0), ("accepted", "c", 0)]);
    fs::create_dir_all(state.dir().join("audit/operators.jsonl")).unwrap();
    key(&state, "-ya a").fails_with("audit/operators.jsonl");
    key(&state, "-yr b").fails_with("rejected, but the audit log does not say so");
    key(&state, "-yd c").fails_with("deleted, but the audit log does not say so");
    assert_eq!(state.keys(), ["pending/a", "rejected/b"]);

    let state = state_with(&[("pending", "a", 0)]);
    let unsyncable = failing(|step| matches!(step, Step::SyncAppended(_)));
    let store = Store::in_files(Disk::create_state(&state.dir(), Some(unsyncable)).unwrap());
    let plan =
        OperatorPlan::new(&store, Verb::Reject, &Selection::literal("a"), &[Folder::Pending]);
    plan.unwrap().carry_out(&store, |_, result| result.unwrap());
    assert!(store.audit().unwrap().take_unrecorded().is_some());
}

#[test]
fn a_minion_that_offers_new_keys_in_a_loop_gets_three_lines() {
    for (settings, stream, lines) in [("", "attempts", 3), ("open_mode = true", "admissions", 3)] {
        let state = State::in_memory(settings);
        let daemon = Daemon::start(&state);
        state.put_key("accepted", "web1", pem(0));
        for round in 0..40 {
            Minion::with_key("web1", Key::nth(1 + round % 2)).sign_in(daemon.address);
        }
        assert_eq!(key_lines(&state, stream).len(), lines, "{settings}");
    }
}

#[test]
fn files_rotate_within_a_bound_and_strangers_push_out_only_their_own_lines() {
    let state = state_with(&[("pending", "first", 0)]);
    key(&state, "-Ay").ok();
    let daemon = Daemon::start(&state);
    let attempts = state.dir().join("audit/attempts.jsonl");
    for round in 0..GENERATIONS + 3 {
        assert_eq!(Minion::new(&format!("m{round}")).sign_in(daemon.address), Reply::Pending);
        assert_eq!(key_lines(&state, "attempts"), [format!("key m{round} >pending minion")]);
        fs::File::options().write(true).open(&attempts).unwrap().set_len(MAX_FILE_BYTES).unwrap();
    }
    assert_eq!(state.dir().join("audit").read_dir().unwrap().count(), GENERATIONS as usize + 1);
    let oldest = fs::read(state.dir().join("audit/attempts.7.jsonl")).unwrap();
    assert!(String::from_utf8_lossy(&oldest[..200]).contains(r#""id":"m3""#));
    assert_eq!(key_lines(&state, "operators"), ["key first pending>accepted user"]);
}

#[test]
fn a_torn_line_does_not_spoil_the_next() {
    let state = state_with(&[]);
    let path = state.write("state/audit/operators.jsonl", r#"{"format":1,"ti"#);
    let event = AuditEvent::Token { action: "create".into(), token: "abc".into(), detail: None };
    Audit::new(Disk::open_state(&state.dir()).unwrap())
        .record(&Actor::new(By::User), event)
        .unwrap();
    let text = fs::read_to_string(path).unwrap();
    let last: serde_json::Value = serde_json::from_str(text.lines().nth(1).unwrap()).unwrap();
    assert_eq!(last["token"], "abc");
}

#[test]
fn several_processes_at_once_lose_and_mix_no_line() {
    let ids: Vec<_> = (0..400).map(|number| format!("{}-{number}", number % 4)).collect();
    let state = state_with(&Vec::from_iter(ids.iter().map(|id| ("pending", id.as_str(), 0))));
    let owner = give_away(&state.dir());
    let accept = |part| start(saltgate("key", &state).args(["-qya", &format!("{part}-*")]));
    for child in [0, 1, 2, 3].map(accept) {
        Ran::answered(child, "").ok();
    }
    let mut lines = key_lines(&state, "operators");
    let mut expected =
        Vec::from_iter(ids.iter().map(|id| format!("key {id} pending>accepted user")));
    lines.sort();
    expected.sort();
    assert_eq!(lines, expected);
    assert_owned_by(&state.dir(), owner);
}

#[test]
fn the_control_socket_names_its_user() {
    let state = state_with(&[("pending", "web1", 0)]);
    let _daemon = Daemon::start(&state);
    let mut socket = UnixStream::connect(state.dir().join("control.sock")).unwrap();
    for command in [r#""accept", "id": "web1""#, r#""rotate""#] {
        writeln!(socket, r#"{{"version": 1, "command": {command}}}"#).unwrap();
        BufReader::new(&socket).read_line(&mut String::new()).unwrap();
    }
    let [_, accepted, rotated] = &audit_lines(&state.dir(), "operators")[..] else { panic!() };
    assert_eq!([&accepted["to"], &rotated["cause"]], ["accepted", "request"]);
    for line in [accepted, rotated] {
        assert_eq!(line["via"], "control socket");
        assert_eq!(line["uid"], rustix::process::geteuid().as_raw());
    }
}

#[test]
fn imports_and_repairs_are_recorded() {
    let state = State::empty();
    state.write("pki/master.pem", &Key::master().private_pem);
    state.write("pki/master.pub", &Key::master().public_pem);
    state.write("pki/minions/web1", pem(0));
    Ran::of(saltgate("import", &state).arg(state.path("pki"))).ok();
    state.put_key("accepted", "web1", "torn");
    Ran::of(saltgate("fsck", &state).arg("--repair")).ok();
    let [imported, repaired] = &audit_lines(&state.dir(), "operators")[..] else { panic!() };
    assert_eq!([&imported["via"], &imported["to"]], ["saltgate import", "accepted"]);
    assert_eq!([&repaired["via"], &repaired["event"]], ["saltgate fsck", "repair"]);
    assert!(repaired["path"].as_str().unwrap().ends_with("accepted/web1"));
    assert!(!Ran::of(&mut saltgate("fsck", &state)).ok().out.contains("audit"));
}
