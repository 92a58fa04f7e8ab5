//! `saltgate token`.

use std::fs;

use serde_json::{Value, json};

use crate::support::enrolment::{command, offer, token, tokens};
use crate::support::operator::{assert_owned_by, fingerprint, give_away, state_with};
use crate::support::{Daemon, Key, Reply};

#[test]
fn a_token_is_printed_alone_then_listed_and_revoked_by_name() {
    let state = state_with(&[]);
    let owner = give_away(&state.dir());
    let out = command(&state, "token create").ok().out;
    assert!(out.starts_with("sgt_") && out.len() == 69 && out.ends_with('\n'), "{out:?}");
    let made = command(&state, "token create --json --uses 3 --id w\x1b[2J* --from ::1").ok().out;
    let mut made: Value = made.parse().unwrap();
    assert!(made.as_object_mut().unwrap().remove("token").unwrap().is_string());
    assert!(made.as_object_mut().unwrap().remove("cloud_init").unwrap().is_null());
    assert_eq!(tokens(&state)[1], made);
    assert_eq!(json!([made["state"], made["uses"], made["from"]]), json!(["live", 3, ["::1/128"]]));
    let name = made["name"].as_str().unwrap();
    command(&state, "token list").ok().says(name).says("0/3").says(r"w\u{1b}[2J* from ::1/128");
    assert_owned_by(&state.dir(), owner);
    assert!(!command(&state, "fsck").ok().out.contains("tokens"));

    command(&state, &format!("token revoke {name} --json")).ok().says(r#""state":"revoked""#);
    command(&state, &format!("token revoke {name}")).fails_with("no such token");
    assert_eq!(fs::read_dir(state.dir().join("tokens")).unwrap().count(), 1);
}

#[test]
fn terms_that_make_no_sense_make_no_token() {
    let state = state_with(&[]);
    fs::remove_file(state.dir().join("master.pub")).unwrap();
    for (flags, remedy) in [
        ("--ttl 10", "such as 90s"),
        ("--ttl 0s", "such as 90s"),
        ("--ttl 2y", "a year at most"),
        ("--uses 0", "1..=10000"),
        ("--id=", "a value is required"),
        ("--from 10.0.0.1/8", "is unclear"),
        ("--replace a/b", "slash"),
        ("--replace web1 --uses 2", "drop --uses"),
        ("--replace web1 --id web*", "cannot be used with"),
        ("--cloud-init", "start the server once"),
    ] {
        assert_ne!(command(&state, &format!("token create {flags}")).says(remedy).code, 0);
    }
    assert_eq!(tokens(&state).len(), 0);
}

#[test]
fn the_cloud_init_flag_prints_a_minions_settings() {
    let state = state_with(&[]);
    let made: serde_json::Value =
        token(&state, "--json --cloud-init --master salt1,salt2:4507 --replace a\"b")
            .parse()
            .unwrap();
    let (settings, module) =
        made["cloud_init"].as_str().unwrap().split_once("write_files").unwrap();
    let finger = fingerprint(&Key::master().public_pem);
    let expected = format!(
        "#cloud-config\nsalt_minion:\n  conf:\n    master: [\"salt1\", \"salt2:4507\"]\n    \
         master_finger: \"{finger}\"\n    id: \"a\\U00000022b\"\n    \
         autosign_grains: [\"saltgate_proof\"]\n    grains_dirs: [\"/etc/salt/saltgate/grains\"]\n"
    );
    assert_eq!(settings, expected);
    assert!(module.contains(&format!("\"token\": {}", made["token"])), "{module}");
}

#[test]
fn a_tokens_signature_admits_only_its_own_id_and_key() {
    use crate::joins::{audience, with_proof};
    use sha2::{Digest, Sha256};

    let state = state_with(&[]);
    let (daemon, token) = (Daemon::start(&state), token(&state, "--uses 5"));
    let proof = |secret: &str| {
        let seed = Sha256::digest(format!("saltgate token key\n{secret}"));
        let key = aws_lc_rs::signature::Ed25519KeyPair::from_seed_unchecked(&seed).unwrap();
        let signature = key.sign(format!("saltgate token\nweb1\n{}", audience(0)).as_bytes());
        format!("token.{}.{}", hex::encode(&Sha256::digest(&token)[..8]), hex::encode(signature))
    };
    let stored_hash = hex::encode(Sha256::digest(&token));
    for (id, key, secret) in [("web2", 0, &token), ("web1", 1, &token)] {
        assert_eq!(with_proof(id, key, &proof(secret)).send_to(daemon.address), Reply::Pending);
    }
    assert_eq!(with_proof("web1", 0, &proof(&stored_hash)).send_to(daemon.address), Reply::Refused);
    assert!(with_proof("web1", 0, &proof(&token)).send_to(daemon.address).is_accepted());
    assert_eq!(tokens(&state)[0]["used"], 1);
}

#[test]
fn a_damaged_token_admits_nobody_is_named_and_can_be_revoked() {
    let state = state_with(&[]);
    let (daemon, token) = (Daemon::start(&state), token(&state, ""));
    let name = tokens(&state)[0]["name"].as_str().unwrap().to_owned();
    let path = state.dir().join(format!("tokens/{name}/token"));
    let sound = fs::read_to_string(&path).unwrap();
    let another_hash = sound.replace("sha256 = \"", "sha256 = \"0");
    for text in [&another_hash, &sound[..60], &sound.replace("version = 2", "version = 3")] {
        state.write(&path, text);
        assert_eq!(offer("web1", 0, &*token).send_to(daemon.address), Reply::Pending);
    }
    command(&state, "token list").fails_with(&name);
    command(&state, "fsck").fails_with(&format!("token revoke {name}"));
    command(&state, &format!("token revoke {name}")).ok();
    command(&state, "fsck").ok();
}

#[test]
fn making_a_token_clears_those_that_expired_long_ago() {
    let state = state_with(&[]);
    token(&state, "--ttl 1ms");
    let terms = "[terms]\ncreated = 0\nexpires = 1\nuses = 1\nfrom = []";
    state
        .write("state/tokens/0000000000000000/token", format!("version = 1\nsha256 = ''\n{terms}"));
    let states = || Value::from_iter(tokens(&state).iter().map(|token| token["state"].clone()));
    assert_eq!(states(), json!(["expired", "expired"]));
    token(&state, "");
    assert_eq!(states(), json!(["expired", "live"]));
}
