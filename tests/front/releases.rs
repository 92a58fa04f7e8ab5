//! Masters of other releases than the usual one: older, newer, and with algorithms of their own.

use std::fs;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use rmpv::Value;
use saltgate_proto::crypto::{Backend, Hash, KeyString, PrivateKey};
use serde_json::{Value as Json, json};

use super::mock::{Engine, Load, Rig, SESSION, Site};
use crate::support::operator::{Ran, pem};
use crate::support::{Key, Minion, Reply, Wire, pack, saltgate, wait_until};

const FILE: &str = "cache/sessions/web1";

fn rig(release: &str, masters: Json, own: &str) -> Rig {
    let site = Site::new(Wire::ZeroMq, masters);
    let engine = site.engine(release);
    site.run_with(Some(engine), own)
}

fn session(rig: &Rig, minion: &Minion) -> String {
    String::from_utf8(minion.sign_in(rig.address()).grant().session).unwrap()
}

#[test]
fn an_old_master_is_relayed_to_and_a_later_one_is_answered_for_on_its_own_terms() {
    let old = Minion { version: 2, ..Minion::new("web1") };
    for (release, is_answered) in [("3006.9", false), ("3007.3", false), ("3006.12", true)] {
        // The file says 3, and these releases ignore it.
        let rig = rig(release, json!({}), "");
        if is_answered {
            assert!(old.sign_in(rig.address()).is_accepted());
        } else {
            rig.daemon.logged(&["passing sign-ins", release, "from 3006.12"]);
            rig.assert_relayed(&old.request().bytes());
        }
        rig.await_ticks(1);
        rig.assert_relayed(&Load::job_return("1").sealed_with(&rig.engine().key(), 2));
        assert_eq!(rig.metric("relayed_total{class=return}"), 1.0);
    }
    assert_eq!(old.sign_in(rig("3006.17", json!({}), "").address()), Reply::bad_load());
}

#[test]
fn only_the_algorithms_that_the_master_takes_are_answered() {
    let (sha1, sha224) = (Minion::new("web1"), Minion { sha224: true, ..Minion::new("web1") });
    let bad = |kind: &str| Reply::Ret(format!("bad {kind} algo"));
    let own =
        json!({"encryption_algorithm": "OAEP-SHA224", "signing_algorithm": "PKCS1v15-SHA224"});
    let fixed = rig("3008.7", own.clone(), "");
    assert!(sha224.sign_in(fixed.address()).is_accepted());
    assert_eq!(sha1.sign_in(fixed.address()), bad("sig"));
    assert_eq!(sha224.request().without("enc_algo").send_to(fixed.address()), bad("enc"));
    assert_eq!(Minion::new("new").sign_in(fixed.address()), bad("sig"));
    assert!(!fixed.site.path("pki/minions_pre/new").exists());

    let older = rig("3008.6", own, "");
    assert!([&sha1, &sha224].iter().all(|it| it.sign_in(older.address()).is_accepted()));
    assert_eq!(sha1.request().set("enc_algo", "OAEP-SHA256").send_to(older.address()), bad("enc"));
    assert_eq!(sha1.request().set("sig_algo", "PSS-SHA256").send_to(older.address()), bad("sig"));
}

fn ed25519(seed: u8) -> String {
    let der = [&b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\0"[..], &[seed; 32]].concat();
    format!("-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----", BASE64_STANDARD.encode(der))
}

#[test]
fn keys_that_are_not_rsa_go_to_a_master_that_takes_them_within_saltgates_rules() {
    let masters = json!({
        "key_type": "ed25519", "signing_algorithm": "Ed25519-NONE",
        "encryption_algorithm": "X25519-HKDF-SHA256",
    });
    let sign_in = |id: &str, key: &str| {
        let request = Minion::new(id).request().set("pub", key).set("sig_algo", "Ed25519-NONE");
        request.set("enc_algo", "X25519-HKDF-SHA256").bytes()
    };
    let other = rig("3008.7", masters, "[[rule]]\nid = 'test-*'\naction = 'reject'");
    other.daemon.logged(&["passing sign-ins", "key_type: ed25519"]);
    other.site.state.write("pki/minions/test-1", ed25519(1));
    other.assert_refused(&sign_in("test-2", &ed25519(1)));
    other.assert_refused(&sign_in("test-1", &ed25519(2)));
    other.assert_refused(&sign_in(".web2", &ed25519(1)));
    other.assert_refused(&sign_in("web2", &format!("{}\nmore", ed25519(1))));
    other.assert_relayed(&sign_in("test-1", &ed25519(1)));
    other.assert_relayed(&sign_in("web2", &ed25519(1)));

    other.await_ticks(4);
    assert!(!other.site.path("cache/.dfn").exists());
    fs::remove_file(other.site.path("pki/minions/test-1")).unwrap();
    wait_until("a request for a rotation", || other.site.path("cache/.dfn").exists());

    let rsa = rig("3008.7", json!({"max_minions": 5}), "");
    rsa.assert_refused(&sign_in("web2", &ed25519(1)));
}

#[test]
fn a_removed_session_file_comes_back_while_the_workers_may_hold_its_key() {
    let mut rig = rig("3006.30", json!({}), "");
    let (web1, file) = (Minion::new("web1"), rig.site.path(FILE));
    let written = file.metadata().unwrap().modified().unwrap();
    rig.await_ticks(2);
    fs::remove_file(&file).unwrap();
    assert_eq!(session(&rig, &web1), SESSION);
    assert_eq!(file.metadata().unwrap().modified().unwrap(), written);

    // A worker that has not yet seen this minion would make a new file.
    fs::remove_dir_all(rig.site.path("cache/sessions")).unwrap();
    rig.reload("");
    rig.assert_relayed(&Load::job_return("1").sealed());
    assert_eq!(fs::read_to_string(&file).unwrap(), SESSION);

    // With another key for the id, removing the file and restarting the master ends the session.
    let next = Minion::with_key("web1", Key::nth(1));
    rig.site.state.write("pki/minions/web1", pem(1));
    fs::remove_file(&file).unwrap();
    assert_eq!(session(&rig, &next), SESSION);
    assert!(!file.exists());
    rig.stop_master();
    rig.await_metric("answering", 0);
    rig.site.master.start();
    rig.engine = Some(rig.site.engine("3006.30"));
    rig.await_metric("answering", 1);
    assert_ne!(session(&rig, &next), SESSION);
}

#[test]
fn an_ordinary_restart_logs_no_error_and_one_line_when_the_master_is_back() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    let request = Load::job_return("1").sealed();
    let _client = rig.send(&request);
    let lost = rig.next();
    rig.stop_master();
    drop(lost);
    rig.daemon.logged(&["has stopped or is restarting"]);
    rig.daemon.logged(&["cannot reach the master"]);
    rig.start_master();
    rig.next().expect(&request).answer("stored");
    rig.daemon.logged(&["the master is back; answering"]);
    let log = rig.daemon.log();
    assert_eq!(log.matches("is back").count(), 1, "{log}");
    let since = &log[log.find("answering sign-ins").unwrap()..];
    let is_alarm = |line: &&str| line.contains("ERROR") || line.contains("salt-setup");
    assert_eq!(since.lines().find(is_alarm), None);
}

#[test]
fn doctor_warns_of_an_older_engine_and_of_a_master_that_is_not_answered_for() {
    let doctor = |release: &str, can_hurry: bool| {
        let site = Site::new(Wire::ZeroMq, json!({}));
        let mut hello = site.hello(release);
        hello.as_object_mut().unwrap().retain(|name, _| can_hurry || name != "can_hurry");
        let _engine = Engine::start(&site.path("sock"), &hello);
        Ran::of(&mut saltgate("doctor", &site.state)).out
    };
    assert!(doctor("3007.17", false).contains("an older engine"));
    let old = doctor("3006.9", true);
    assert!(old.contains("from 3006.12") && !old.contains("an older engine"), "{old}");
}

type Fields = Vec<(&'static str, Value)>;

/// Signs web1 in, and has the master accept it with a reply that `change` has been at.
fn accept_at_master(rig: &Rig, change: impl Fn(&mut Fields)) {
    let master = PrivateKey::from_pem(Key::master().private_pem.as_bytes(), None, Backend::AwsLc);
    let master = master.unwrap();
    let digest = KeyString::signed_digest(rig.engine().key().as_bytes());
    let mut load: Fields = vec![
        ("enc", "pub".into()),
        ("pub_key", Key::master().public_pem.trim().into()),
        ("publish_port", 4505.into()),
        ("aes", vec![1_u8; 256].into()),
        ("session", vec![2_u8; 256].into()),
        ("sig", master.sign_x931(digest.as_bytes()).unwrap().into()),
        ("nonce", "n".into()),
    ];
    change(&mut load);
    let map = |fields: Fields| Value::Map(fields.into_iter().map(|(k, v)| (k.into(), v)).collect());
    let load = pack(&map(load));
    let signature = master.sign(Hash::Sha1, &load).unwrap();
    let mut client = rig.send(&Minion::new("web1").request().set("nonce", "n").bytes());
    let reply = vec![("enc", "clear".into()), ("load", load.into()), ("sig", signature.into())];
    rig.next().answer(map(reply));
    client.receive().unwrap();
}

#[test]
fn a_newer_master_is_answered_for_once_its_own_replies_have_matched() {
    let mut rig = rig("3009.0", json!({}), "");
    rig.daemon.logged(&["passing sign-ins", "newer than saltgate knows"]);
    // A reply that vouches for another publish key than the engine's does not count.
    accept_at_master(&rig, |load| load[5].1 = vec![3_u8; 256].into());
    (0..2).for_each(|_| accept_at_master(&rig, |_| {}));
    rig.await_ticks(2);
    assert_eq!(rig.metric("answering"), 0.0);
    accept_at_master(&rig, |_| {});
    rig.await_metric("answering", 1);
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());

    for (release, answering) in [("3009.0", "is back; answering"), ("3009.1", "is back; passing")] {
        rig.engine = None;
        rig.await_metric("answering", 0);
        rig.engine = Some(rig.site.engine(release));
        rig.daemon.logged(&[answering]);
    }
}

#[test]
fn a_newer_master_that_answers_differently_keeps_the_sign_ins() {
    let rig = rig("3008.8", json!({}), "");
    type Change = fn(&mut Fields);
    let cases: [(&str, Change); 4] = [
        ("the new field proof", |load| load.push(("proof", 1.into()))),
        ("lacks the field session", |load| drop(load.remove(4))),
        ("another aes", |load| load[3].1 = vec![1_u8; 300].into()),
        ("its verdict on web1", |load| *load = vec![("ret", false.into()), ("nonce", "n".into())]),
    ];
    for (difference, change) in cases {
        accept_at_master(&rig, change);
        wait_until("the reason", || rig.daemon.log().contains(difference));
        (0..4).for_each(|_| accept_at_master(&rig, |_| {}));
        assert_eq!(rig.metric("answering"), 0.0);
        rig.reload("");
    }
}
