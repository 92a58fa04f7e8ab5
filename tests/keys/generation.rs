//! `saltgate key --gen-keys` and `--gen-signature`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rsa::PublicKey;
use rsa::pkcs1::DecodeRsaPrivateKey;
use rsa::pkcs8::DecodePublicKey;
use rsa::traits::PublicKeyParts;

use crate::support::operator::{Ran, fingerprint, key, pem, snapshot, state_with};
use crate::support::{Daemon, Key, Minion, State, saltgate};

fn key_in_scratch(state: &State, flags: &str) -> Ran {
    Ran::of(saltgate("key", state).args(flags.split(' ')).current_dir(state.path("")))
}

fn text(state: &State, name: &str) -> String {
    fs::read_to_string(state.path(name)).unwrap()
}

#[test]
fn a_key_pair_needs_no_state_folder_and_replaces_nothing() {
    let state = State::empty();
    let flags = "--gen-keys=web1.example --gen-keys-dir out --keysize 3072";
    let ran = key_in_scratch(&state, flags).ok();
    let public = text(&state, "out/web1.example.pub");
    let private = rsa::PrivateKey::from_pkcs1_pem(&text(&state, "out/web1.example.pem")).unwrap();
    assert_eq!(private.to_public_key(), PublicKey::from_public_key_pem(&public).unwrap());
    assert_eq!(private.size(), 384);
    assert_eq!(state.path("out/web1.example.pem").metadata().unwrap().mode() & 0o777, 0o400);
    ran.says(&fingerprint(&public));
    assert!(!state.dir().exists());

    fs::remove_file(state.path("out/web1.example.pem")).unwrap();
    let before = snapshot(&state.path("out"));
    key_in_scratch(&state, flags).fails_with("web1.example.pub exists");
    key_in_scratch(&state, "--gen-keys ../up --gen-keys-dir out").fails_with("slash");
    assert_eq!(snapshot(&state.path("out")), before);
}

#[test]
fn the_signature_is_of_the_bytes_that_the_daemon_sends() {
    for (sha224, algorithm) in [(false, ""), (true, " --signing-algorithm PKCS1v15-SHA224")] {
        let state = state_with(&[("accepted", "web1", 0)]);
        state.write("state/master.pub", Key::master().public_pem.replace('\n', "\r\n"));
        state.write("offline.pem", &Key::nth(1).private_pem);
        let flags = format!("--gen-signature --priv offline.pem{algorithm}");
        key_in_scratch(&state, &flags).ok().says("sends pub_sig from its next start");
        key_in_scratch(&state, &flags).fails_with("remove it first");

        let (daemon, minion) = (Daemon::start(&state), Minion { sha224, ..Minion::new("web1") });
        let grant = minion.sign_in(daemon.address).grant();
        let signature = BASE64_STANDARD.decode(grant.pub_sig.unwrap().trim()).unwrap();
        assert!(minion.verifies(&Key::nth(1).public(), grant.pub_key.as_bytes(), &signature));
    }
}

#[test]
fn a_signing_key_is_made_only_when_asked() {
    let state = state_with(&[]);
    key(&state, "--gen-signature").fails_with("--auto-create");
    assert!(!state.path("state/master_sign.pem").exists());
    key(&state, "--gen-signature --auto-create").ok();
    let signer = PublicKey::from_public_key_pem(&text(&state, "state/master_sign.pub")).unwrap();
    let signature = BASE64_STANDARD.decode(text(&state, "state/master_pubkey_signature").trim());
    let sent = Key::master().public_pem.trim().as_bytes();
    assert!(Minion::new("web1").verifies(&signer, sent, &signature.unwrap()));
}

#[test]
fn a_signature_can_be_made_away_from_the_state_folder() {
    let state = State::empty();
    state.write("sign.pem", &Key::nth(1).private_pem);
    state.write("other.pub", pem(0));
    let flags = "--gen-signature --priv sign.pem --signature-path .";
    key_in_scratch(&state, &format!("{flags} --pub sign.pem")).fails_with("public key");
    key_in_scratch(&state, &format!("{flags} --pub other.pub")).ok();
    let signature = BASE64_STANDARD.decode(text(&state, "master_pubkey_signature").trim()).unwrap();
    let signed = pem(0).trim().as_bytes();
    assert!(Minion::new("web1").verifies(&Key::nth(1).public(), signed, &signature));
}

#[test]
fn a_signature_that_would_stop_the_daemon_is_not_written() {
    let state = state_with(&[]);
    state.write("state/master_sign.pub", pem(0));
    state.write("sign.pem", &Key::nth(1).private_pem);
    key_in_scratch(&state, "--gen-signature --priv sign.pem").fails_with("not the public half");
    assert!(!state.path("state/master_pubkey_signature").exists());
}
