//! `kind = "jwt"`, with the keys in a file.

use std::thread;

use aws_lc_rs::hmac;
use saltgate_core::joins::{Evidence, Joins};
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use serde_json::{Value as Json, json};

use super::issuer::{JOIN, claims, encode, key_set, now, proof, signed, signed_by};
use super::{assert_pending, audience, with_proof};
use crate::support::enrolment::command;
use crate::support::operator::{config_check, key, pem};
use crate::support::{
    Daemon, Database, Key, Minion, Node, Reply, State, also_on_postgres, saved_forms, wait_until,
};

also_on_postgres![
    an_instance_joins_once_and_a_revoked_key_never,
    a_later_instance_takes_a_name_over_for_good,
];

const REPLACING: &str = "instance = '{instance.id}'\nreplace = true";

fn prepared(more: &str) -> State {
    let state = State::in_memory(&format!("{JOIN}jwks_file = 'issuer.json'\n{more}"));
    state.write("issuer.json", key_set(&[3]));
    state
}

fn changed(name: &str, key: usize, change: impl FnOnce(&mut Json)) -> String {
    let mut claims = claims(name, key);
    change(&mut claims);
    signed(&claims)
}

#[test]
fn each_flaw_leaves_the_key_pending_with_its_cause() {
    let state = prepared("");
    let daemon = Daemon::start(&state);
    let with = |name: &'static str, value: Json| {
        move |id: &str| changed(id, 0, |it| it[name] = value.clone())
    };
    let unsigned =
        |id: &str, header: Json| [header, claims(id, 0)].map(|it| encode(it.to_string())).join(".");
    let keyed = |id: &str, secret: &[u8]| {
        let text = unsigned(id, json!({ "alg": "HS256", "kid": "3" }));
        format!(
            "{text}.{}",
            encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), text.as_bytes()))
        )
    };
    type ProofFor<'a> = &'a dyn Fn(&str) -> String;
    let cases: [(&str, ProofFor<'_>); 21] = [
        ("algorithm none", &|id| unsigned(id, json!({ "alg": "none" })) + "."),
        ("algorithm HS256", &|id| keyed(id, pem(3).as_bytes())),
        ("algorithm HS256", &|id| keyed(id, b"secret")),
        ("signature is wrong", &|id| {
            signed_by(2, &json!({ "alg": "RS256", "kid": "3" }), &claims(id, 0))
        }),
        ("signature is wrong", &|id| {
            signed_by(3, &json!({ "alg": "ES256", "kid": "3" }), &claims(id, 0))
        }),
        ("unknown key", &|id| signed_by(2, &json!({ "alg": "RS256", "kid": "2" }), &claims(id, 0))),
        ("malformed", &|id| {
            signed_by(3, &json!({ "alg": "RS256", "crit": ["x"] }), &claims(id, 0))
        }),
        ("malformed", &|_| "a.b.c".into()),
        ("larger than 16 KiB", &with("padding", "x".repeat(13_000).into())),
        ("wrong audience", &|id| proof(id, 1)),
        ("wrong audience", &with("aud", audience(0).to_uppercase().into())),
        ("no usable claim aud", &|id| {
            changed(id, 0, |it| drop(it.as_object_mut().unwrap().remove("aud")))
        }),
        ("for another id: db1.example", &|_| proof("db1", 0)),
        ("has expired", &with("exp", (now() - 2).into())),
        ("no usable claim exp", &with("exp", Json::Null)),
        ("not valid yet", &with("nbf", (now() + 300).into())),
        ("not valid yet", &with("iat", (now() + 300).into())),
        ("https://issuer.example/, which no", &with("iss", "https://issuer.example/".into())),
        ("claim instance.project did not match: it is \"Prod-eu\"", &|id| {
            changed(id, 0, |it| it["instance"]["project"] = "Prod-eu".into())
        }),
        ("no usable claim instance.project", &with("instance.project", "prod-eu".into())),
        ("no usable claim instance.name", &|id| {
            changed(id, 0, |it| it["instance"]["name"] = json!([id]))
        }),
    ];
    for (number, (cause, make)) in cases.into_iter().enumerate() {
        let name = format!("web{number}");
        assert_pending(
            &state,
            daemon.address,
            (&format!("{name}.example"), 0, &make(&name)),
            cause,
        );
    }
    let listed = changed("web0", 0, |it| it["aud"] = json!(["other", audience(0)]));
    assert!(with_proof("web0.example", 0, &listed).send_to(daemon.address).is_accepted());
    command(&state, "audit web0.example").ok().says("by=join").says("prod web0.example");
}

#[test]
fn a_flood_of_bad_proofs_is_slowed_and_still_answered() {
    let state = prepared("");
    let daemon = Daemon::start(&state);
    let forged = with_proof("db1.example", 0, "a.b.c");
    thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| {
                (0..26).for_each(|_| assert_eq!(forged.send_to(daemon.address), Reply::Pending));
            });
        }
    });
    command(&state, "why db1.example").ok().says("malformed");
    assert!(with_proof("web1.example", 0, &proof("web1", 0)).send_to(daemon.address).is_accepted());
}

#[test]
fn a_refusal_keeps_little_of_a_large_proof() {
    let (long, id) = ("x".repeat(10_000), MinionId::offered(b"web1.example").unwrap());
    let key = PublicKey::from_pem(pem(0).as_bytes()).unwrap();
    for proof in [
        changed("web1", 0, |it| it["iss"] = long.clone().into()),
        signed_by(3, &json!({ "alg": long }), &claims("web1", 0)),
    ] {
        let refusal = Joins::default().attest(&Evidence::of(proof.as_bytes()), &id, &key);
        let kept = format!("{:?}", refusal.unwrap_err());
        assert!(kept.contains("xxx") && kept.len() < 200, "{}", kept.len());
    }
}

#[test]
fn a_key_that_is_removed_while_its_join_waits_for_the_hook_stays_out() {
    let state = prepared("[hook]\nprogram = 'hook'\ntimeout_ms = 3000");
    let first_waits = r#"#!/bin/sh
cd "${0%/*}" && mkdir asked && timeout 3 sh -c 'until [ -e go ]; do sleep 0.01; done'
echo '{"action": "abstain"}'"#;
    state.write("hook", first_waits);
    state.chmod("hook", 0o700);
    let daemon = Daemon::start(&state);
    let join = || with_proof("web1.example", 0, &proof("web1", 0)).send_to(daemon.address);
    thread::scope(|scope| {
        let first = scope.spawn(join);
        wait_until("the hook", || state.path("asked").exists());
        assert!(join().is_accepted());
        std::fs::remove_file(state.key_path("accepted", "web1.example")).unwrap();
        state.write("go", "");
        assert_eq!(first.join().unwrap(), Reply::Pending);
    });
    assert!(!state.key_path("accepted", "web1.example").exists());
}

#[test]
fn an_instance_joins_once_and_a_revoked_key_never() {
    let state = prepared("instance = '{instance.id}'");
    let mut daemon = Daemon::start(&state);
    assert!(with_proof("web1.example", 0, &proof("web1", 0)).send_to(daemon.address).is_accepted());
    assert!(with_proof("web1.example", 0, "not checked").send_to(daemon.address).is_accepted());
    assert_eq!(
        with_proof("web1.example", 1, &proof("web1", 1)).send_to(daemon.address),
        Reply::Refused
    );
    state.put_key("accepted", "by-hand.example", pem(2));
    key(&state, "-d *.example -y").ok();
    drop(daemon);
    daemon = Daemon::start(&state);
    for (name, key) in [("web1", 0), ("by-hand", 2)] {
        assert_pending(
            &state,
            daemon.address,
            (&format!("{name}.example"), key, &proof(name, key)),
            "was revoked",
        );
    }
    let again = changed("web2", 1, |it| it["instance"]["id"] = 0.into());
    assert_pending(
        &state,
        daemon.address,
        ("web2.example", 1, &again),
        "instance 0 has already joined",
    );
    // A pending key does not hold a name against a proof.
    assert!(with_proof("web1.example", 1, &proof("web1", 1)).send_to(daemon.address).is_accepted());
}

#[test]
fn a_key_that_was_removed_by_hand_a_moment_ago_is_not_admitted() {
    let state = prepared("");
    let daemon = Daemon::start(&state);
    let request = with_proof("web1.example", 0, &proof("web1", 0));
    assert!(request.send_to(daemon.address).is_accepted());
    state.remove_key("accepted", "web1.example");
    assert_eq!(request.send_to(daemon.address), Reply::Pending);
}

#[test]
fn a_later_instance_takes_a_name_over_for_good() {
    let state = prepared(REPLACING);
    let daemon = Daemon::start(&state);
    let send = |name: &str, key, (instance, age): (u32, u64)| {
        let proof = changed(name, key, |it| {
            (it["instance"]["id"], it["iat"]) = (instance.into(), (1_000_000 - age).into())
        });
        with_proof(&format!("{name}.example"), key, &proof).send_to(daemon.address)
    };
    let first = send("web1", 0, (1, 50)).grant();
    for (instance, age) in [(1, 0), (2, 50), (2, 60)] {
        assert_eq!(send("web1", 1, (instance, age)), Reply::Refused, "{instance} {age}");
    }
    let expired = changed("web1", 1, |it| it["exp"] = 1.into());
    assert_eq!(with_proof("web1.example", 1, &expired).send_to(daemon.address), Reply::Pending);
    assert!(send("web1", 1, (2, 49)).is_accepted());
    wait_until("a rotation", || send("web1", 1, (2, 49)).grant().aes != first.aes);
    for key in [0, 2] {
        assert_eq!(send("web1", key, (1, 0)), Reply::Refused);
    }
    state.put_key("accepted", "by-hand.example", pem(1));
    state.settle();
    assert_eq!(send("by-hand", 2, (3, 0)), Reply::Refused);
    command(&state, "why by-hand.example").ok().says("did not come in by this join");
}

#[test]
fn a_join_replaces_only_what_it_has_admitted_under_the_same_instance_setting() {
    let later = |project: &str| {
        changed("web1", 1, |it| {
            (it["instance"]["project"], it["iat"]) = (project.into(), now().into())
        })
    };
    let dev = format!("{}jwks_file = 'issuer.json'\n{REPLACING}", JOIN.replace("prod", "dev"));
    let state = prepared(&dev);
    let daemon = Daemon::start(&state);
    assert!(with_proof("web1.example", 0, &proof("web1", 0)).send_to(daemon.address).is_accepted());
    assert_eq!(
        with_proof("web1.example", 1, &later("dev-eu")).send_to(daemon.address),
        Reply::Refused
    );
    assert_eq!(with_proof("web1.example", 1, "").send_to(daemon.address), Reply::Pending);
    drop(daemon);
    state.configure(&format!("{JOIN}jwks_file = 'issuer.json'\n{REPLACING}"));
    let reply =
        with_proof("web1.example", 1, &later("prod-eu")).send_to(Daemon::start(&state).address);
    assert_eq!(reply, Reply::Refused);
}

#[test]
fn reject_and_hold_rules_come_first_and_spend_no_instance() {
    let rules = "[[rule]]\naction = 'hold'\nid = 'held*'\n[[rule]]\naction = 'reject'\nid = 'old*'";
    let state = prepared(&format!("instance = '{{instance.id}}'\n{rules}"));
    let daemon = Daemon::start(&state);
    let send = |name: &str| {
        with_proof(&format!("{name}.example"), 0, &proof(name, 0)).send_to(daemon.address)
    };
    assert_eq!([send("held"), send("old")], [Reply::Pending, Reply::Refused]);
    assert!(send("web1").is_accepted());
}

#[test]
fn one_instance_that_asks_two_nodes_at_once_joins_once() {
    let (database, files) = (Database::fresh(), prepared(""));
    let settings = format!(
        "{JOIN}jwks_file = '{}'\ninstance = '{{instance.id}}'",
        files.path("issuer.json").display()
    );
    let nodes: [Node; 2] = Node::several(&database, &settings);
    for round in 0..10 {
        let offer = |key: usize| {
            let name = format!("web{round}-{key}");
            with_proof(
                &format!("{name}.example"),
                key,
                &changed(&name, key, |it| it["instance"]["id"] = round.into()),
            )
        };
        let requests = [0, 1].map(|key| (offer(key), nodes[key].daemon.address));
        let replies = thread::scope(|scope| {
            requests
                .each_ref()
                .map(|(it, to)| scope.spawn(|| it.send_to(*to)))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(replies.iter().filter(|it| it.is_accepted()).count(), 1, "{replies:?}");
    }
    let lenient = Node::start(&database, &settings.replace("prod-*", "p*"));
    lenient.daemon.logged(&["differs from the fleet's in [[join]]"]);
}

#[test]
fn the_instances_go_through_a_backup_and_both_ways_of_a_move() {
    let (state, database) = (prepared("instance = '{instance.id}'"), Database::fresh());
    assert!(
        with_proof("web1.example", 0, &proof("web1", 0))
            .send_to(Daemon::start(&state).address)
            .is_accepted()
    );
    let again = changed("web2", 1, |it| it["instance"]["id"] = 0.into());
    let check = |state: &State| {
        assert_pending(
            state,
            Daemon::start(state).address,
            ("web2.example", 1, &again),
            "already joined",
        )
    };
    let settings = std::fs::read_to_string(state.config_file()).unwrap();
    state.name_store(&database);
    command(&state, "store move-in").ok();
    check(&state);
    let file = state.path("backup.tar.gz").display().to_string();
    let taken: Json = command(&state, &format!("backup --json {file}")).ok().out.parse().unwrap();
    command(&state, "store move-out").ok();
    state.configure(&settings);
    check(&state);
    // Its own join does not hide those of the backup.
    let bare = prepared("instance = '{instance.id}'");
    assert!(
        with_proof("db1.example", 2, &proof("db1", 2))
            .send_to(Daemon::start(&bare).address)
            .is_accepted()
    );
    command(
        &bare,
        &format!("restore {file} -y --signed-by {}", taken["signed_by"].as_str().unwrap()),
    )
    .ok();
    check(&bare);
}

#[test]
fn settings_that_would_admit_strangers_are_refused() {
    let require = "require = { \"instance.project\" = \"prod-*\" }";
    for (from, to, message) in [
        (require, "", "set require"),
        (require, "require = {}", "set require"),
        ("prod-*", "*", "set require"),
        ("\"instance.project\"", "iss", "set require"),
        ("kind", "replace = true\nkind", "replace needs instance"),
        ("name}", "name", "names of claims in braces"),
        ("https:", "http:", "must be a URL"),
        ("kind", "jwks_url = 'http://keys.example'\nkind", "jwks_url: write https"),
        ("kind", "jwks_file = 'absent.json'\nkind", "absent.json"),
        ("\"jwt\"", "'x509'", "goes with kind = \"jwt\""),
    ] {
        let state = State::in_memory(&JOIN.replace(from, to));
        config_check(&state, &[]).fails_with(message);
        assert!(Daemon::refusal(&state).contains(message), "{message}");
    }
    let state = prepared("");
    state.chmod("issuer.json", 0o666);
    assert!(Daemon::refusal(&state).contains("issuer.json"));
}

#[test]
fn a_key_file_is_read_in_any_saved_form_and_again_when_it_changes() {
    let state = prepared("");
    let daemon = Daemon::start(&state);
    let pretty = serde_json::to_string_pretty(&key_set(&[3]).parse::<Json>().unwrap()).unwrap();
    for (number, (form, bytes)) in saved_forms(&pretty).into_iter().enumerate() {
        state.write("issuer.json", bytes);
        let name = format!("web{number}");
        let reply =
            with_proof(&format!("{name}.example"), 0, &proof(&name, 0)).send_to(daemon.address);
        assert!(reply.is_accepted(), "{form}");
    }
    state.write("issuer.json", "{");
    assert_pending(&state, daemon.address, ("late.example", 0, &proof("late", 0)), "not a JWK set");
    assert!(Minion::new("web0.example").sign_in(daemon.address).is_accepted());
}

#[test]
fn policy_test_tries_a_proof_and_changes_nothing() {
    let state = prepared("");
    let test = |key: usize| {
        let (proof, key) = (
            state.write("proof", proof("web1", 0) + "\r\n"),
            state.write("pub", &Key::nth(key).public_pem),
        );
        command(
            &state,
            &format!(
                "policy test web1.example --from 10.0.0.1 --proof {} --key {}",
                proof.display(),
                key.display()
            ),
        )
        .ok()
    };
    test(0).says("accept, by join").says("good for join prod");
    let daemon = Daemon::start(&state);
    test(1).says("hold").says("wrong audience");
    test(0).says("accept, by join");
    assert!(with_proof("web1.example", 1, &proof("web1", 1)).send_to(daemon.address).is_accepted());
    test(0).says("reject").says("already joined");
}
