//! `saltgate import`: the master key, the signing key and the signature.

use std::fs;
use std::os::unix::fs::symlink;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rsa::Pkcs1v15Sign;
use saltgate_core::state::Disk;
use saltgate_proto::crypto::PrivateKey;
use sha1::{Digest, Sha1};

use super::import::{import, salt_master};
use crate::support::operator::{Ran, pem, snapshot};
use crate::support::{Daemon, Grant, Key, Minion, State, saltgate, saved_forms};

fn with_web1() -> State {
    salt_master(&[("minions/web1", 0)])
}

fn web1_signs_in(state: &State) -> Grant {
    Minion::new("web1").sign_in(Daemon::start(state).address).grant()
}

fn signature_of(text: &str) -> String {
    let signed = Key::nth(1).private.sign(Pkcs1v15Sign::new::<Sha1>(), &Sha1::digest(text));
    BASE64_STANDARD.encode(signed.unwrap())
}

#[test]
fn the_public_key_is_sent_in_the_text_that_minions_cached() {
    let (state, cached) = (with_web1(), Key::master().pkcs1_pem());
    state.write("pki/master.pub", &cached);
    import(&state).ok();
    assert_eq!(web1_signs_in(&state).pub_key, cached.trim());
}

#[test]
fn files_are_taken_however_they_were_saved() {
    let master = Key::master();
    let forms = [pem(0), &master.private_pem, &master.public_pem].map(saved_forms);
    for (index, (form, _)) in forms[0].iter().enumerate() {
        let state = State::empty();
        for (name, forms) in ["minions/web1", "master.pem", "master.pub"].iter().zip(&forms) {
            state.write(format!("pki/{name}"), &forms[index].1);
        }
        assert_eq!(import(&state).ok().err, "", "{form}");
        assert_eq!(web1_signs_in(&state).pub_key, master.public_pem.trim(), "{form}");
    }
}

#[test]
fn salt_3008s_names_are_understood_with_its_links_broken_or_gone() {
    for link_folder in [Some("pki"), Some("where-it-was-copied-from"), None] {
        let state = with_web1();
        for end in ["pem", "pub"] {
            let usual = state.path(format!("pki/master.{end}"));
            fs::rename(&usual, state.path(format!("pki/salt.example.{end}"))).unwrap();
            if let Some(folder) = link_folder {
                symlink(state.path(format!("{folder}/salt.example.{end}")), usual).unwrap();
            }
        }
        let signature = signature_of(Key::master().public_pem.trim());
        state.write("pki/salt.example_master_pubkey_signature", &signature);
        state.write("pki/master_sign.pub", pem(1));
        assert_eq!(import(&state).ok().says("sends pub_sig").err, "");
        fs::remove_dir_all(state.path("pki")).unwrap();
        assert_eq!(web1_signs_in(&state).pub_sig, Some(signature));
    }
}

#[test]
fn the_signing_key_is_carried_and_any_other_is_named() {
    let state = with_web1();
    state.write("pki/master_sign.pem", &Key::nth(1).private_pem);
    state.write("pki/custom_sign.pem", &Key::nth(2).private_pem);
    import(&state).ok().says("sends pub_sig").says("custom_sign.pem: left out");
    let grant = web1_signs_in(&state);
    assert_eq!(grant.pub_sig.unwrap().trim(), signature_of(&grant.pub_key));
}

#[test]
fn a_signature_of_other_bytes_draws_a_warning() {
    let state = with_web1();
    state.write("pki/master_pubkey_signature", signature_of(&Key::master().public_pem));
    import(&state).ok().says("cannot check it without master_sign.pub");
    state.write("pki/master_sign.pub", pem(1));
    import(&state).ok().says("does not match the master public key");
}

#[test]
fn a_key_with_a_passphrase_is_copied_as_it_is() {
    let locked = PrivateKey::generate_pem(2048, Some(b"secret")).unwrap();
    let opened = PrivateKey::from_pem(&locked, Some(b"secret"), Default::default()).unwrap();
    let state = with_web1();
    let import_with = |passphrase| {
        let mut command = saltgate("import", &state);
        Ran::of(command.arg(state.path("pki")).env("SALTGATE_KEY_PASS", passphrase))
    };
    state.write("pki/master.pem", &locked);
    import_with("secret").fails_with("not the public half");
    state.write("pki/master.pub", opened.public().to_pem().unwrap());
    import_with("wrong").fails_with("passphrase is wrong");
    assert!(!state.dir().exists());

    import(&state).ok().says("needs that in key_pass_file or in the variable SALTGATE_KEY_PASS");
    assert_eq!(fs::read(state.path("state/master.pem")).unwrap(), *locked);
    import(&state).ok().says("Already there: 1");
    assert!(!import_with("secret").ok().out.contains("not checked"));
}

#[test]
fn a_source_without_a_sound_master_key_is_refused() {
    for (name, content, problem) in [
        ("pki/master.pem", Some(&Key::master().private_pem[..900]), "damaged"),
        ("pki/master.pub", Some(pem(0)), "not the public half"),
        ("pki/master_sign.pem", Some("junk"), "damaged"),
        ("pki/master.pem", None, "holds no master.pem"),
    ] {
        let state = with_web1();
        match content {
            Some(content) => drop(state.write(name, content)),
            None => fs::remove_file(state.path(name)).unwrap(),
        }
        import(&state).fails_with(problem);
        assert!(!state.dir().exists());
    }
}

#[test]
fn another_master_key_is_refused_before_anything_changes() {
    for (name, content) in [("master.pem", &*Key::nth(1).private_pem), ("master.pub", pem(1))] {
        let state = with_web1();
        state.write(format!("state/{name}"), content);
        let before = snapshot(&state.dir());
        import(&state).fails_with("holds another master key");
        assert_eq!(snapshot(&state.dir()), before);
    }
}

#[test]
fn a_daemon_that_is_about_to_make_a_master_key_is_not_raced() {
    let state = with_web1();
    let _daemon = Disk::create_state(&state.dir(), None).unwrap().claim().unwrap();
    import(&state).fails_with("already serving");
    assert_eq!(state.keys(), [""; 0]);
}
