//! Each diagnosis of `saltgate why`, provoked, and fixed with the command that it gives.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use saltgate_proto::outcome::{Outcome, ShedCause};
use serde_json::{Value, json};

use super::{HOSTILE, assert_inert, diagnoses, json_of, run, sign_in_from, why};
use crate::support::operator::{Ran, fingerprint, key, pem, state_with};
use crate::support::{Client, Daemon, Embedded, Key, Minion, Reply, State, Wire, wait_until};

/// Pastes into a shell the command of the first finding that holds `part`.
fn mend(answer: &Value, part: &str) {
    let remedies = answer["findings"][0]["remedies"].as_array().unwrap();
    let mut commands = remedies.iter().map(|remedy| remedy["command"].as_str().unwrap());
    let command = commands.find(|command| command.contains(part)).unwrap();
    let folder = Path::new(env!("CARGO_BIN_EXE_saltgate")).parent().unwrap();
    Ran::of(Command::new("/bin/sh").env("PATH", folder).args(["-c", &format!("{command} -y")]))
        .ok();
}

#[test]
fn a_pending_minion_is_shown_with_its_address_and_the_command_lets_it_in() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    for id in ["web9", HOSTILE, "-x", "a,b*"] {
        assert_eq!(sign_in_from(2, &Minion::new(id), daemon.address), Reply::Pending);
        let text = run("why", &state, &["--", id]).ok().says("is pending").says("from 127.0.0.2");
        assert_inert(&text.says(&fingerprint(pem(0))));
        let answer = why(&state, id);
        assert_eq!((diagnoses(&answer), &answer["id"]), (vec!["pending"], &json!(id)));
        mend(&answer, "--accept");
        assert_eq!(diagnoses(&why(&state, id)), ["accepted"]);
        assert!(sign_in_from(2, &Minion::new(id), daemon.address).is_accepted());
        assert_eq!(diagnoses(&why(&state, id)), ["signed_in"]);
    }
    let listed = saltgate_proto::text::Escaped(HOSTILE.as_bytes()).to_string();
    assert_eq!(why(&state, &listed)["id"], HOSTILE);
    run("why", &state, &["../master.pem"]).fails_with("holds a slash");
}

#[test]
fn a_wrong_token_is_mentioned_and_never_stored() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let made = Ran::of(
        Command::new(env!("CARGO_BIN_EXE_saltgate"))
            .args(["token", "create", "--state-dir"])
            .arg(state_with(&[]).dir()),
    );
    let token = made.ok().out.trim().to_owned();
    let grains = rmpv::Value::Map(vec![("saltgate_token".into(), token.as_str().into())]);
    Minion::new("web1").request().set("autosign_grains", grains).send_to(daemon.address);
    run("why", &state, &["web1"]).says("is pending").says("note: ").says("token");
    assert!(!why(&state, "web1").to_string().contains(&token[token.len() - 16..]));
}

#[test]
fn a_rejected_minion() {
    let state = state_with(&[("rejected", "web1", 0)]);
    let daemon = Daemon::start(&state);
    assert_eq!(sign_in_from(3, &Minion::new("web1"), daemon.address), Reply::Refused);
    run("why", &state, &["web1"]).says("is rejected").says("from 127.0.0.3");
    assert_eq!(diagnoses(&why(&state, "web1")), ["rejected"]);
    mend(&why(&state, "web1"), "--accept");
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
}

#[test]
fn a_reimaged_minion_in_a_loop_has_one_row_and_either_key_can_be_chosen() {
    for (remedy, kept) in [("--accept", 1), ("--delete", 0)] {
        let state = state_with(&[("accepted", "web1", 0)]);
        let daemon = Daemon::start(&state);
        for _ in 0..5 {
            sign_in_from(4, &Minion::with_key("web1", Key::nth(1)), daemon.address);
        }
        let text = run("why", &state, &["web1"]).says("was denied").says("from 127.0.0.4");
        text.says(&fingerprint(pem(0))).says(&fingerprint(pem(1)));
        let answer = why(&state, "web1");
        assert_eq!(diagnoses(&answer), ["denied"]);
        assert_eq!(
            (&answer["sign_ins"][0]["count"], &answer["sign_ins"][1]),
            (&json!(5), &Value::Null)
        );
        mend(&answer, remedy);
        assert_eq!(state.keys(), ["accepted/web1"]);
        assert_eq!(state.key_text("accepted", "web1").trim(), pem(kept).trim());
    }
}

#[test]
fn an_outdated_master_key_an_old_protocol_a_full_master_and_a_bad_key() {
    let state = state_with(&[("accepted", "stale", 0), ("accepted", "old", 0)]);
    state.configure("max_accepted_keys = 3");
    state.put_key("accepted", "torn", "junk");
    let daemon = Daemon::start(&state);
    let outdated = Minion { master: Key::nth(1).public(), ..Minion::new("stale") };
    let requests = [
        outdated.request(),
        Minion { version: 2, ..Minion::new("old") }.request(),
        Minion::new("extra").request(),
        Minion::new("junk").request().set("pub", "junk"),
        Minion::new("torn").request(),
    ];
    for request in requests {
        Client::connect(daemon.address, Wire::Tcp).exchange(&request.bytes());
    }
    for (id, expected, words) in [
        ("stale", &["outdated_master_key"][..], "minion_master.pub"),
        ("old", &["too_old"], "version 2, which is too old"),
        ("extra", &["full"], "max_accepted_keys"),
        ("junk", &["refused"], "was refused"),
        ("torn", &["fault", "damaged_key"], "saltgate fsck"),
    ] {
        assert_eq!(diagnoses(&why(&state, id)), expected);
        run("why", &state, &[id]).says(words).says("from 127.0.0.1");
    }
    // Once it is fixed, it is no longer reported.
    assert!(Minion::new("old").sign_in(daemon.address).is_accepted());
    assert_eq!(diagnoses(&why(&state, "old")), ["signed_in"]);
    key(&state, "-yd old").ok();
    assert_eq!(diagnoses(&why(&state, "old")), ["deleted"]);
}

#[test]
fn a_minion_that_was_shed_under_load() {
    let state = state_with(&[("accepted", "web2", 0)]);
    state.configure("rsa_threads = 1\n[limits]\nqueue = 1");
    let stall = std::sync::Arc::default();
    let server: Embedded = crate::sign_in::overload::stalling_server(&state, &stall);
    let _stalled = stall.write().unwrap();
    let (_first, mut second) =
        (crate::sign_in::overload::occupy(&server), Client::connect(server.address, Wire::Tcp));
    second.send(&Minion::new("web1").request().bytes()).unwrap();
    wait_until("a full queue", || server.server.auth().unwrap().queue_depth() == 1);
    Minion::new("web2").request().send_on(&mut Client::connect(server.address, Wire::WebSocket));
    assert_eq!(server.counted(Outcome::Shed(ShedCause::QueueFull)), 1);
    assert_eq!(diagnoses(&why(&state, "web2")), ["shed"]);
    run("why", &state, &["web2"]).says("shed under load").says("the queue was full");
}

#[test]
fn two_addresses_with_one_key_both_get_in_and_are_a_likely_clone() {
    let state = state_with(&[("accepted", "web1", 0), ("accepted", "web2", 0)]);
    let daemon = Daemon::start(&state);
    for (host, id) in [(2, "web1"), (3, "web1"), (2, "web2"), (2, "web2")] {
        assert!(sign_in_from(host, &Minion::new(id), daemon.address).is_accepted());
    }
    assert_eq!(diagnoses(&why(&state, "web1")), ["likely_clone", "signed_in"]);
    run("why", &state, &["web1"]).says("127.0.0.2 and 127.0.0.3");
    let clones = json_of("minions", &state, &["--clones"]);
    assert_eq!((&clones[0]["id"], &clones[1]), (&json!("web1"), &Value::Null));
}

#[test]
fn an_id_that_was_never_seen_comes_with_similar_ones_in_a_fleet_of_any_size() {
    let state = State::in_memory("");
    for id in ["mail", HOSTILE]
        .map(String::from)
        .into_iter()
        .chain((0..3000).map(|n| format!("node-{n}-x")))
    {
        state.put_key("accepted", &id, pem(0));
    }
    // Only the history knows this id. The daemon stops, so that `why` has nobody to wait for.
    let mut daemon = Daemon::start(&state);
    assert_eq!(Minion::new("db7.example.com").sign_in(daemon.address), Reply::Pending);
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());
    state.remove_key("pending", "db7.example.com");
    let near_hostile = &HOSTILE[1..];
    for (typed, meant) in [
        ("db7", "db7.example.com"),
        ("DB7.example.org", "db7.example.com"),
        ("mail.example.com", "mail"),
        ("mial", "mail"),
        ("ndoe-2999-x", "node-2999-x"),
        ("nod-1234-x", "node-1234-x"),
    ] {
        let answer = why(&state, typed);
        assert_eq!(
            (diagnoses(&answer), &answer["similar"][0]),
            (vec!["never_seen"], &json!(meant))
        );
    }
    assert_inert(&run("why", &state, &[near_hostile]).ok().says("never seen"));
    assert_eq!(why(&state, "unheard-of")["similar"], json!([]));
    assert_eq!(diagnoses(&why(&state, "mail")), ["accepted", "never_seen"]);
}

#[test]
fn every_answered_sign_in_is_reflected_at_once_and_after_a_stop() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let mut daemon = Daemon::start(&state);
    for count in 1..=10 {
        Minion::new("web1").sign_in(daemon.address);
        assert_eq!(why(&state, "web1")["sign_ins"][0]["count"], count);
    }
    Minion::new("web1").sign_in(daemon.address);
    daemon.signal(Signal::TERM);
    daemon.wait();
    assert_eq!(why(&state, "web1")["sign_ins"][0]["count"], 11);
    // A killed daemon leaves its socket and SQLite's log behind.
    let daemon = Daemon::start(&state);
    Minion::new("web1").sign_in(daemon.address);
    why(&state, "web1");
    drop(daemon);
    assert_eq!(why(&state, "web1")["sign_ins"][0]["count"], 12);
}

crate::support::also_on_postgres![
    a_pending_minion_is_shown_with_its_address_and_the_command_lets_it_in,
    an_outdated_master_key_an_old_protocol_a_full_master_and_a_bad_key,
    every_answered_sign_in_is_reflected_at_once_and_after_a_stop,
];
