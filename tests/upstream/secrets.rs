//! The commands that give secrets, or use them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha224};

use super::rig::{Control, Rig};
use crate::front::mock::token;
use crate::support::operator::{key, pem};
use crate::support::{Key, Minion, wait_for};

#[test]
fn the_socket_gives_the_keys_that_a_minion_got_and_none_for_a_key_that_is_not_accepted() {
    let rig = Rig::new("");
    let ([publish, session], mut control) = (rig.sign_in(), rig.control());
    assert_eq!(control.key("publish_key", json!({})), publish);
    let reply = control.ask("session_key", json!({"id": "web1"}));
    assert_eq!((&reply["key"], &reply["public_key"]), (&json!(session), &json!(pem(0))));
    for state in ["pending", "rejected", "denied"] {
        rig.state.put_key(state, state, pem(0));
    }
    // A rejection outranks an accepted file.
    rig.state.put_key("rejected", "web1", pem(0));
    let token = BASE64_STANDARD.encode(token(Key::nth(0)));
    for id in ["pending", "rejected", "denied", "nobody", "web1"] {
        assert_eq!(control.ask("session_key", json!({"id": id}))["code"], "not_accepted");
        let checked = control.ask("check_token", json!({"id": id, "token": token}));
        assert_eq!(checked["code"], "not_accepted");
    }
}

#[test]
fn the_last_periods_session_key_is_still_given() {
    let rig = Rig::new("publish_session = 1");
    let mut control = rig.control();
    let mut ask = || control.ask("session_key", json!({"id": "web1"}));
    let mut last = ask();
    // A stalled test may skip a period, and then tries again.
    wait_for("one key to follow another", || {
        let before = std::mem::replace(&mut last, ask());
        assert_ne!(last["key"], last["previous"]);
        (last["previous"] == before["key"]).then_some(())
    });
}

#[test]
fn a_token_passes_only_if_it_is_from_the_ids_key() {
    let rig = Rig::new("");
    let check = |token: &[u8]| {
        let fields = json!({"id": "web1", "token": BASE64_STANDARD.encode(token)});
        rig.control().ask("check_token", fields)
    };
    assert_eq!(check(&token(Key::nth(0))), json!({"ok": true}));
    for wrong in [token(Key::nth(1)), Vec::new(), vec![0xff; 256]] {
        assert_eq!(check(&wrong)["code"], "invalid");
    }
}

#[test]
fn a_digest_of_the_right_size_is_signed_with_the_master_key() {
    let rig = Rig::new("");
    let sign = |algorithm: &str, digest: &[u8]| {
        let fields = json!({"algorithm": algorithm, "digest": BASE64_STANDARD.encode(digest)});
        rig.control().ask("sign", fields)
    };
    for (sha224, name, digest) in [
        (false, "PKCS1v15-SHA1", &Sha1::digest("job")[..]),
        (true, "PKCS1v15-SHA224", &Sha224::digest("job")[..]),
    ] {
        let signature = BASE64_STANDARD.decode(sign(name, digest)["signature"].as_str().unwrap());
        let minion = Minion { sha224, ..Minion::new("web1") };
        assert!(minion.verifies(&minion.master, b"job", &signature.unwrap()));
        assert_eq!(sign(name, &digest[1..])["code"], "invalid");
    }
    assert_eq!(sign("PKCS1v15-MD5", &[0; 20])["code"], "bad_request");
}

#[test]
fn no_revoked_minion_has_had_the_publish_key_that_the_socket_gives() {
    let rig = Rig::new("rotation_merge_seconds = 3600\nauto_accept = true");
    let mut events = Control::subscribe(&rig.state, &["revocation", "rotation"]);
    let mut control = rig.control();
    for command in ["reject", "delete", "saltgate key", "saltgate key"] {
        let id = format!("{:x}", rand::random::<u64>());
        let had = Minion::new(&id).sign_in(rig.daemon.address).grant().aes;
        match command {
            "saltgate key" => drop(key(&rig.state, &format!("-d {id} -y")).ok()),
            _ => assert_eq!(control.ask(command, json!({"id": id}))["ok"], true),
        }
        let given = control.key("publish_key", json!({}));
        assert_ne!(given.as_bytes(), had);
        assert_eq!(events.next(), json!({"event": "revocation", "id": id}));
        assert_eq!(events.next(), json!({"event": "rotation", "cause": "revocation"}));
        assert_eq!(rig.sign_in()[0], given);
    }
}

#[test]
fn a_rotation_is_made_on_request_and_no_secret_is_in_an_event_or_the_log() {
    let rig = Rig::new("[log]\nlevel = 'debug'");
    let (mut events, mut control) = (rig.control(), rig.control());
    events.ask("events", json!({}));
    let old = control.key("publish_key", json!({}));
    let session = control.key("session_key", json!({"id": "web1"}));
    let new = control.key("rotate", json!({}));
    assert_eq!(events.next(), json!({"event": "rotation", "cause": "request"}));
    assert!(rig.sign_in()[0] == new && new != old);
    let written = events.next().to_string() + &rig.daemon.log();
    assert!([old, new, session].iter().all(|secret| !written.contains(&secret[..16])));
}

crate::support::also_on_postgres![
    the_socket_gives_the_keys_that_a_minion_got_and_none_for_a_key_that_is_not_accepted,
    no_revoked_minion_has_had_the_publish_key_that_the_socket_gives,
];
