//! The commands that manage keys.

use serde_json::json;

use super::rig::Control;
use crate::support::operator::{fingerprint, pem, state_with};
use crate::support::{Daemon, Key, Minion, Reply, State, pem_with};

#[test]
fn keys_are_listed_shown_accepted_rejected_and_deleted() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    // No glob, and nothing that a terminal would obey.
    let id = "web*,\u{202e}1";
    let (minion, named) = (Minion::new(id), || json!({"id": id}));
    minion.sign_in(daemon.address);
    Minion::with_key(id, Key::nth(1)).sign_in(daemon.address);
    Minion::new("web2").sign_in(daemon.address);
    let mut events = Control::subscribe(&state, &["key", "revocation"]);
    let mut control = Control::connect(&state);
    let listed = json!({"accepted": [], "pending": [id, "web2"], "rejected": [], "denied": [id]});
    assert_eq!(control.ask("list", json!({})), listed);
    let shown = control.ask("show", named());
    for (index, folder) in ["pending", "denied"].into_iter().enumerate() {
        let (text, finger) = (state.key_text(folder, id), fingerprint(pem(index)));
        let expected = json!({"state": folder, "fingerprint": finger, "public_key": text});
        assert_eq!(shown["keys"][index], expected);
    }

    assert_eq!(control.ask("accept", named()), json!({"ok": true}));
    assert_eq!(events.next(), json!({"event": "key", "id": id, "state": "accepted"}));
    assert!(minion.sign_in(daemon.address).is_accepted());
    assert_eq!(control.ask("reject", named()), json!({"ok": true}));
    assert_eq!(events.next(), json!({"event": "revocation", "id": id}));
    assert_eq!(minion.sign_in(daemon.address), Reply::Refused);
    assert_eq!(control.ask("delete", named()), json!({"ok": true}));
    assert_eq!(state.keys(), ["pending/web2"]);
    for command in ["show", "accept", "reject", "delete"] {
        assert_eq!(control.ask(command, named())["code"], "not_found");
    }
}

#[test]
fn no_key_is_accepted_but_the_pending_one_that_was_meant() {
    let state = state_with(&[
        ("pending", "web1", 0),
        ("denied", "web1", 1),
        ("denied", "impostor", 1),
        ("rejected", "banned", 0),
    ]);
    state.put_key("pending", "junk", "junk");
    let (_daemon, before) = (Daemon::start(&state), state.keys());
    let other = fingerprint(pem(1));
    for (fields, code) in [
        (json!({"id": "web1", "fingerprint": other}), "not_found"),
        (json!({"id": "web1", "finger": other}), "bad_request"),
        (json!({"id": "web1", "fingerprint": null}), "bad_request"),
        (json!({"id": "web1", "fingerprint": ""}), "bad_request"),
        (json!({"id": "*"}), "not_found"),
        (json!({"id": "impostor"}), "not_found"),
        (json!({"id": "banned"}), "not_found"),
        (json!({"id": "junk"}), "invalid"),
        (json!({"id": "../pending/web1"}), "bad_request"),
    ] {
        assert_eq!(
            Control::connect(&state).ask("accept", fields.clone())["code"],
            code,
            "{fields}"
        );
    }
    assert_eq!(state.keys(), before);
    let meant = json!({"id": "web1", "fingerprint": fingerprint(pem(0))});
    let mut control = Control::connect(&state);
    for _ in 0..2 {
        assert_eq!(control.ask("accept", meant.clone())["ok"], true);
    }
    let impostor = json!({"id": "web1", "fingerprint": other});
    assert_eq!(control.ask("accept", impostor)["code"], "not_found");
    assert_eq!(state.key_text("accepted", "web1"), pem(0));
}

#[test]
fn a_key_is_added_only_for_a_free_id_and_only_if_a_new_minion_could_offer_it() {
    let state = State::new("");
    for folder in ["accepted", "pending", "rejected"] {
        state.put_key(folder, folder, pem(1));
    }
    let (daemon, before) = (Daemon::start(&state), state.keys());
    let mut control = Control::connect(&state);
    let mut add = |id, key: &str| control.ask("add", json!({"id": id, "public_key": key}));
    for id in ["accepted", "pending", "rejected"] {
        assert_eq!(add(id, pem(0))["code"], "conflict");
    }
    for unusable in ["junk", &pem_with(65537, 128), &pem_with(3, 256), &Key::nth(0).private_pem] {
        assert_eq!(add("web1", unusable)["code"], "invalid");
    }
    assert_eq!(add(".hidden", pem(0))["code"], "invalid");
    assert_eq!(state.keys(), before);

    assert_eq!(add("web1", pem(0)), json!({"ok": true}));
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
}

crate::support::also_on_postgres![keys_are_listed_shown_accepted_rejected_and_deleted,];
