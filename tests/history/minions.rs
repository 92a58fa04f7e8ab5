//! `saltgate minions`, the accept prompt, and `saltgate audit`.

use serde_json::json;

use super::{HOSTILE, assert_inert, ids, json_of, run, sign_in_from};
use crate::support::operator::{Ran, fingerprint, key, pem, start, state_with};
use crate::support::{Client, Daemon, Key, Minion, State, Wire, saltgate};

#[test]
fn the_listing_shows_each_keys_own_minion_and_can_be_filtered() {
    let stored = [("accepted", "new", 0), ("accepted", "old", 0), ("accepted", "silent", 2)];
    let state = state_with(&stored);
    state.configure("minimum_auth_version = 2");
    let daemon = Daemon::start(&state);
    sign_in_from(2, &Minion::new("new"), daemon.address);
    sign_in_from(9, &Minion::with_key("new", Key::nth(1)), daemon.address);
    sign_in_from(3, &Minion::new(HOSTILE), daemon.address);
    let old = Minion { version: 2, ..Minion::new("old") };
    old.request().send_on(&mut Client::connect(daemon.address, Wire::Tcp));

    let listed = json_of("minions", &state, &[]);
    assert_eq!(ids(&listed), [HOSTILE, "new", "new", "old", "silent"]);
    let time = &listed[1]["last_seen"];
    assert!(
        humantime::parse_rfc3339(time.as_str().unwrap()).unwrap().elapsed().unwrap().as_secs()
            < 600
    );
    let expected = json!({
        "id": "new", "state": "accepted", "fingerprint": fingerprint(pem(0)), "first_seen": time,
        "last_seen": time, "address": "127.0.0.2", "transport": "zeromq", "version": 3, "likely_clone": false,
        "last_outcome": "accepted", "locked_out": false, "master": null,
    });
    assert_eq!(listed[1], expected);
    assert_eq!([&listed[2]["state"], &listed[2]["address"]], ["denied", "127.0.0.9"]);
    let text = run("minions", &state, &[]).ok().says("127.0.0.2").says(&fingerprint(pem(2)));
    assert_eq!(text.out.lines().count(), 6);
    assert_inert(&text);

    for (flags, expected) in [
        (&["--protocol-below", "3"][..], &["old"][..]),
        (&["--state", "pending,denied"], &[HOSTILE, "new"]),
        (&["--address", "127.0.0.2/31"], &[HOSTILE, "new"]),
        (&["--transport", "tcp"], &["old"]),
        (&["--outcome", "pending,denied"], &[HOSTILE, "new"]),
        (&["--outcome", "accepted"], &["new", "old"]),
        (&["--never-seen"], &["silent"]),
        (&["--unseen", "1h"], &["silent"]),
        (&["--seen-within", "1h", "[os]*"], &["old"]),
        (&["--with-finger", &fingerprint(pem(2))], &["silent"]),
    ] {
        assert_eq!(ids(&json_of("minions", &state, flags)), expected, "{flags:?}");
    }
}

#[test]
fn the_accept_prompt_shows_the_address_that_offered_this_very_key() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    for id in ["web9", HOSTILE] {
        sign_in_from(2, &Minion::new(id), daemon.address);
    }
    sign_in_from(7, &Minion::with_key("web9", Key::nth(1)), daemon.address);
    let asked = Ran::answered(start(saltgate("key", &state).arg("-A")), "n\n").ok();
    let asked = asked.says(&format!("web9: {} from 127.0.0.2 (", fingerprint(pem(0))));
    assert!(!asked.err.contains("127.0.0.7"), "{asked:?}");
    assert_inert(&asked);

    // The key is swapped between the look and the command.
    key(&state, "-yd web9").ok();
    sign_in_from(7, &Minion::with_key("web9", Key::nth(1)), daemon.address);
    key(&state, &format!("-ya web9 --with-finger {}", fingerprint(pem(0)))).says("does not match");
    key(&state, &format!("-yA --with-finger {}", fingerprint(pem(1)))).ok();
    assert_eq!(json_of("key", &state, &["-l", "acc"]), json!({"minions": ["web9"]}));
}

#[test]
fn the_audit_command_merges_the_files_in_order_of_time() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    for id in [HOSTILE, "web1"] {
        sign_in_from(2, &Minion::new(id), daemon.address);
        key(&state, "-yA").ok();
    }
    let text = run("audit", &state, &[]).ok();
    assert_inert(&text);
    let word =
        |line: &str| line.split(' ').find_map(|word| word.strip_prefix("by=")).unwrap().to_owned();
    assert_eq!(
        Vec::from_iter(text.out.lines().map(word)),
        ["saltgate", "minion", "user", "minion", "user"]
    );
    let lines = run("audit", &state, &["--json", "--since", "1h", "web*"]).ok().out;
    let lines = Vec::from_iter(lines.lines().map(|line| line.parse().unwrap()));
    assert_eq!(
        super::brief(&lines),
        ["key web1 >pending minion", "key web1 pending>accepted user"]
    );
    assert_eq!(run("audit", &state, &["--since", "0s"]).ok().out, "");
}

crate::support::also_on_postgres![
    the_listing_shows_each_keys_own_minion_and_can_be_filtered,
    the_accept_prompt_shows_the_address_that_offered_this_very_key,
];
