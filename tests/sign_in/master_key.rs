//! The master key and the signing key: making, opening and presenting them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rsa::pkcs8::{DecodePublicKey, EncodePrivateKey, LineEnding};
use rsa::traits::PublicKeyParts;
use sha1::Sha1;

use crate::support::enrolment::command;
use crate::support::{Daemon, Key, Minion, State, saved_forms};

fn public_key(state: &State, name: &str) -> rsa::PublicKey {
    rsa::PublicKey::from_public_key_pem(&fs::read_to_string(state.dir().join(name)).unwrap())
        .unwrap()
}

/// Starts the daemon and signs in, trusting the `master.pub` in its folder.
fn gets_in(state: &State) -> bool {
    let daemon = Daemon::start(state);
    let minion = Minion { master: public_key(state, "master.pub"), ..Minion::new("a") };
    minion.sign_in(daemon.address).grant().token_returned
}

#[test]
fn the_first_start_makes_a_private_key_that_later_starts_keep() {
    let state = State::empty();
    state.configure("auto_accept = true\nkeysize = 3072");
    assert!(gets_in(&state));
    let first = public_key(&state, "master.pub");
    assert_eq!(first.size(), 384);
    let mode = |name| fs::metadata(state.dir().join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("."), mode("master.pem")), (0o700, 0o600));
    assert!(gets_in(&state));
    assert_eq!(public_key(&state, "master.pub"), first);
}

#[test]
fn a_key_of_an_unusual_size_works_if_salt_can_use_it_and_is_refused_by_its_size_if_not() {
    for bits in [2050, 2056] {
        let key = rsa::PrivateKey::new(&mut rand::rng(), bits).unwrap();
        let state = State::empty();
        state.configure("auto_accept = true");
        state.write("state/master.pem", key.to_pkcs8_pem(LineEnding::LF).unwrap().as_bytes());
        if bits % 8 == 0 {
            assert!(gets_in(&state));
        } else {
            let refusal = Daemon::refusal(&state);
            assert!(refusal.contains("master.pem: the key has 2050 bits"), "{refusal}");
        }
    }
}

#[test]
#[ignore = "slow"]
fn the_largest_keys_work_on_both_sides() {
    let (master, key) = (Key::generate(8192), Key::generate(8192));
    for backend in ["auto", "aws-lc", "portable"] {
        let state = State::new(&format!("auto_accept = true\nrsa_backend = '{backend}'"));
        state.write("state/master.pem", &master.private_pem);
        let minion = Minion { master: master.public(), ..Minion::with_key("a", &key) };
        assert!(minion.sign_in(Daemon::start(&state).address).grant().token_returned);
    }
}

#[test]
fn the_same_pub_key_is_sent_however_the_files_are_saved() {
    let master = Key::master();
    let pkcs8 = master.private.to_pkcs8_pem(LineEnding::LF).unwrap();
    let mut forms: Vec<_> =
        saved_forms(&master.private_pem).into_iter().zip(saved_forms(&master.public_pem)).collect();
    forms.push((("PKCS#8", pkcs8.as_bytes().into()), ("", master.public_pem.clone().into())));
    for ((name, private), (_, public)) in forms {
        let state = State::new("auto_accept = true");
        state.write("state/master.pem", private);
        state.write("state/master.pub", public);
        let grant = Minion::new("a").sign_in(Daemon::start(&state).address).grant();
        assert_eq!(grant.pub_key, master.public_pem.trim_end(), "{name}");
    }
}

#[test]
fn an_unusable_master_key_stops_the_daemon_and_is_never_replaced() {
    let good = &Key::master().private_pem;
    let middle = good.len() / 2;
    let flipped = if &good[middle..=middle] == "A" { "B" } else { "A" };
    let cases = [
        (String::new(), "damaged"),
        (good[..middle].to_owned(), "damaged"),
        (format!("{}{flipped}{}", &good[..middle], &good[middle + 1..]), "damaged"),
        (Key::generate(1024).private_pem, "1024 bits"),
    ];
    for (content, cause) in cases {
        let state = State::empty();
        let file = state.write("state/master.pem", &content);
        let said = Daemon::refusal(&state);
        assert!(said.contains("master.pem") && said.contains(cause), "{said}");
        assert_eq!(fs::read_to_string(file).unwrap(), content);
    }
}

#[test]
fn a_missing_mismatched_or_readable_key_stops_the_daemon() {
    let state = State::new("");
    state.chmod("state/master.pem", 0o644);
    assert!(Daemon::refusal(&state).contains("chmod it to 640"));
    state.chmod("state/master.pem", 0o400);
    state.write("state/master.pub", &Key::nth(0).public_pem);
    assert!(Daemon::refusal(&state).contains("is not the public half"));
    fs::remove_file(state.dir().join("master.pem")).unwrap();
    assert!(Daemon::refusal(&state).contains("master.pem is missing"));
    assert!(!state.dir().join("master.pem").exists());
}

#[test]
fn a_passphrase_protects_the_key_and_never_reaches_the_log() {
    let state = State::empty();
    state.configure("auto_accept = true\nkey_pass_file = 'pass'");
    state.write("pass", "open sesame #1\r\n");
    assert!(gets_in(&state));
    let pem = fs::read_to_string(state.dir().join("master.pem")).unwrap();
    assert!(pem.contains("DEK-Info: AES-256-CBC"));

    state.write("pass", "sesame");
    let said = Daemon::refusal(&state);
    assert!(said.contains("passphrase is wrong") && !said.contains("sesame"), "{said}");
    state.write("pass", "# a comment, or the passphrase?\nopen sesame #1\n");
    assert!(Daemon::refusal(&state).contains("one line"));
    state.configure("");
    assert!(Daemon::refusal(&state).contains("needs a passphrase; give it in key_pass_file"));
    assert_eq!(fs::read_to_string(state.dir().join("master.pem")).unwrap(), pem);
    for (name, form) in saved_forms(&pem) {
        state.write("state/master.pem", form);
        let started = Daemon::try_start(&state, |command| {
            _ = command.env("SALTGATE_KEY_PASS", "open sesame #1")
        });
        assert!(!started.expect(name).log().contains("sesame"));
    }
}

#[test]
fn pub_sig_is_made_in_each_minions_algorithm() {
    let state = State::new("auto_accept = true\nmaster_sign_pubkey = true");
    let daemon = Daemon::start(&state);
    let signer = public_key(&state, "master_sign.pub");
    for sha224 in [false, true] {
        let minion = Minion { sha224, ..Minion::new("a") };
        let grant = minion.sign_in(daemon.address).grant();
        let signature = BASE64_STANDARD.decode(grant.pub_sig.unwrap().trim()).unwrap();
        assert!(minion.verifies(&signer, grant.pub_key.as_bytes(), &signature));
    }
    drop(daemon);
    for (setting, sent) in [("", true), ("master_sign_pubkey = false", false)] {
        state.configure(setting);
        let grant = Minion::new("a").sign_in(Daemon::start(&state).address).grant();
        assert_eq!(grant.pub_sig.is_some(), sent);
    }
}

#[test]
fn a_precomputed_pub_sig_must_match_the_bytes_that_are_sent() {
    let state = State::new("auto_accept = true\nmaster_use_pubkey_signature = true");
    let (signer, public) = (Key::nth(1), &Key::master().public_pem);
    let sign = |text: &str| {
        BASE64_STANDARD.encode(signer.private.pkcs1v15_sign::<Sha1>(text.as_bytes()).unwrap())
    };
    assert!(Daemon::refusal(&state).contains("--gen-signature"));
    state.write("state/master_sign.pub", &signer.public_pem);
    state.write("state/master_pubkey_signature", sign(public));
    assert!(Daemon::refusal(&state).contains("master_pubkey_signature does not match"));
    let good = sign(public.trim_end());
    for (name, form) in saved_forms(&format!("{good}\n")) {
        state.write("state/master_pubkey_signature", form);
        let grant = Minion::new("a").sign_in(Daemon::start(&state).address).grant();
        assert_eq!(grant.pub_sig.as_ref(), Some(&good), "{name}");
    }
}

/// In Latin-1. As text, both would be `caf\u{fffd}-secret`.
const PASSPHRASES: [&[u8]; 2] = [b"caf\xe9-secret", b"caf\xe8-secret"];

fn start_with(state: &State, source: &str, passphrase: &[u8]) -> Result<Daemon, String> {
    state.write("pass", [passphrase, b"\r\n"].concat());
    state.configure(if source == "file" { "key_pass_file = 'pass'" } else { "" });
    Daemon::try_start(state, |command| {
        command
            .envs((source != "file").then(|| ("SALTGATE_KEY_PASS", OsStr::from_bytes(passphrase))));
    })
}

#[track_caller]
fn assert_opens_only_with_its_bytes(state: &State) {
    for source in ["file", "variable"] {
        for wrong in [PASSPHRASES[1], "caf\u{fffd}-secret".as_bytes()] {
            let said = start_with(state, source, wrong).err().expect(source);
            assert!(said.contains("passphrase is wrong"), "{said}");
        }
        assert!(!start_with(state, source, PASSPHRASES[0]).unwrap().log().contains("-secret"));
    }
}

fn state_with_old_key(name: &str) -> State {
    let state = State::empty();
    for end in ["pem", "pub"] {
        let path =
            format!("{}/tests/fixtures/passphrase-0/{name}.{end}", env!("CARGO_MANIFEST_DIR"));
        state.write(format!("state/master.{end}"), fs::read(path).unwrap());
    }
    state
}

#[test]
fn a_passphrase_is_bytes() {
    for source in ["file", "variable"] {
        let state = State::empty();
        drop(start_with(&state, source, PASSPHRASES[0]).unwrap());
        assert_opens_only_with_its_bytes(&state);
    }
}

#[test]
fn no_key_is_made_with_a_passphrase_that_could_not_open_it() {
    for passphrase in [&b"a\0b"[..], &[b'x'; 1024]] {
        let state = State::empty();
        assert!(
            start_with(&state, "file", passphrase).err().unwrap().contains("at most 1023 bytes")
        );
        assert!(!state.dir().join("master.pem").exists());
    }
    assert!(start_with(&State::empty(), "file", &[b'x'; 1023]).is_ok());
}

#[test]
fn a_key_under_a_mangled_or_ignored_passphrase_opens_and_is_encrypted_anew() {
    for (name, source) in [("mangled", "file"), ("clear", "variable")] {
        let state = state_with_old_key(name);
        let public = public_key(&state, "master.pub");
        start_with(&state, source, PASSPHRASES[0]).unwrap().logged(&["is now encrypted"]);
        assert_opens_only_with_its_bytes(&state);
        assert_eq!(public_key(&state, "master.pub"), public);
    }
}

#[test]
fn the_old_file_is_kept_in_case_the_passphrase_was_mistyped_but_never_in_clear() {
    let state = state_with_old_key("mangled");
    let (file, replaced) = (state.dir().join("master.pem"), state.dir().join("replaced"));
    let before = fs::read(&file).unwrap();
    start_with(&state, "file", b"caf\xe8-secret").unwrap().logged(&["old_file", "/replaced/"]);
    let kept = replaced.read_dir().unwrap().next().unwrap().unwrap().path().join("master.pem");
    assert_eq!(fs::read(&kept).unwrap(), before);
    fs::rename(kept, file).unwrap();
    drop(start_with(&state, "file", PASSPHRASES[0]).unwrap());
    assert_opens_only_with_its_bytes(&state);

    let state = state_with_old_key("clear");
    start_with(&state, "variable", PASSPHRASES[0]).unwrap().logged(&["is now encrypted"]);
    assert!(!state.dir().join("replaced").exists());
}

#[test]
fn a_linked_key_under_a_mangled_passphrase_opens_and_is_left_alone() {
    let state = state_with_old_key("mangled");
    let (link, mounted) = (state.dir().join("master.pem"), state.path("mounted.pem"));
    fs::rename(&link, &mounted).unwrap();
    std::os::unix::fs::symlink(&mounted, &link).unwrap();
    let before = fs::read(&mounted).unwrap();
    start_with(&state, "file", PASSPHRASES[0]).unwrap().logged(&["cannot be replaced", "a link"]);
    command(&state, "fsck").ok();
    assert!(link.is_symlink() && fs::read(&mounted).unwrap() == before);
}
