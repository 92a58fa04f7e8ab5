//! Where no stock master runs the jobs.

use std::fs;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rsa::traits::PublicKeyParts;
use serde_json::Value as Json;

use super::{answer_under, audited_steps, counts, keys, pinning, sign_in, start, status};
use crate::library::rig::{Host, decrypt, unpack};
use crate::support::enrolment::command;
use crate::support::operator::{key, pem};
use crate::support::{
    Client, Daemon, Key, Minion, Monitor, Reply, Request, State, Wire, also_on_postgres, wait_until,
};

also_on_postgres![a_change_from_start_to_finish, an_abort_takes_the_same_road_back];

fn serving(settings: &str) -> (State, Daemon) {
    let state = State::in_memory(&format!("{}\n{settings}", Monitor::SETTING));
    let daemon = Daemon::start(&state);
    ["web1", "web2"].iter().for_each(|id| drop(state.put_key("accepted", id, pem(0))));
    state.settle();
    (state, daemon)
}

fn saved_key(state: &State) -> Key {
    Key::from_pem(fs::read_to_string(state.path("state/master.pem")).unwrap())
}

#[test]
fn a_change_from_start_to_finish() {
    let (state, daemon) = serving("");
    command(&state, "rekey finish -y").fails_with("no change of the master key is under way");
    command(&state, "rekey start").fails_with("nothing was changed");
    let [old, new] = start(&state, "");
    assert_eq!(start(&state, "")[1], new);
    command(&state, "rekey start -y --bits 3072").fails_with("of 2048 bits, is under way");
    assert_eq!(counts(&state), [0, 0, 2]);

    let before = sign_in("web1", &old, daemon.address);
    let unpinned = Minion { with_token: false, ..pinning("web2", &new) };
    assert_eq!(unpinned.sign_in(daemon.address).grant().aes, before.aes);
    assert_eq!(counts(&state), [1, 1, 0]);
    command(&state, "rekey status").ok().says("#...").says("1 of 2").says("web1").says("a hint");
    command(&state, "why web1").ok().says("pin: old");
    let listed: Json = command(&state, "minions --json").ok().out.parse().unwrap();
    assert_eq!([&listed[0]["pin"], &listed[1]["pin"]], ["old", "new"]);
    let on_old = || daemon.monitor().scrape()["saltgate_rekey_minions{pin=old}"];
    wait_until("the metric", || on_old() == 1.0);
    command(&state, "rekey finish -y").fails_with("1 accepted minions").says("web1");

    drop(daemon);
    let daemon = Daemon::start(&state);
    assert_eq!(counts(&state), [1, 1, 0]);
    let before = sign_in("web1", &new, daemon.address);
    command(&state, "rekey finish -y").ok().says("The old key is retired");
    command(&state, "rekey finish -y").ok();
    assert_ne!(sign_in("web1", &new, daemon.address).aes, before.aes);
    assert!(!answer_under("web2", [&old, &new], daemon.address).token_returned);
    assert_eq!(saved_key(&state).public(), new);
    assert!(fs::metadata(state.path("state/rekey.json")).unwrap().len() < 2000, "private keys");
    command(&state, "rekey abort").fails_with("its old key is gone");

    drop(daemon);
    sign_in("web1", &new, Daemon::start(&state).address);
    assert_eq!(audited_steps(&state), ["start", "finish"]);
    command(&state, "fsck").ok();
}

#[test]
fn finish_leaves_no_copy_of_the_old_key_and_its_return_is_reported() {
    let (state, daemon) = serving("");
    start(&state, "");
    let draft = state.write(format!("state/staging/{:032x}", 1), &Key::master().private_pem);
    command(&state, "rekey finish -y --force").ok();
    assert!(!draft.exists());
    daemon.logged(&["the change of the master key is finished"]);
    drop(daemon);
    state.write("state/master.pem", &Key::master().private_pem);
    state.write("state/master.pub", &Key::master().public_pem);
    Daemon::start(&state).logged(&["the master key has changed"]);
}

#[test]
fn an_abort_takes_the_same_road_back() {
    let (state, daemon) = serving("");
    let [old, new] = start(&state, "--bits 3072");
    assert_eq!(new.size(), 384);
    sign_in("web1", &new, daemon.address);
    command(&state, "rekey abort").ok().says("go to the old key");
    command(&state, "rekey abort").ok();
    sign_in("web1", &new, daemon.address);
    assert!(
        Minion { with_token: false, ..Minion::new("web2") }.sign_in(daemon.address).is_accepted()
    );
    command(&state, "rekey finish -y").fails_with("not known to pin the old key").says("web1");
    command(&state, "rekey finish -y --force").ok();
    assert_eq!(
        (status(&state)["state"].as_str(), saved_key(&state).public()),
        (Some("aborted"), old.clone())
    );
    assert!(!answer_under("web1", [&new, &old], daemon.address).token_returned);
    assert_ne!(start(&state, "")[1], new);
    assert_eq!(counts(&state), [0, 0, 2]);
    assert_eq!(audited_steps(&state), ["start", "abort", "finish", "start"]);
}

#[test]
fn keys_that_are_not_accepted_are_answered_under_their_pin_too() {
    for flags in ["", "--bits 3072"] {
        let (state, daemon) = serving("");
        state.put_key("rejected", "banned", pem(0));
        for key in start(&state, flags) {
            assert_eq!(pinning("newcomer", &key).sign_in(daemon.address), Reply::Pending);
            assert_eq!(pinning("banned", &key).sign_in(daemon.address), Reply::Refused);
        }
    }
}

#[test]
fn a_token_for_neither_key_gets_one_answer_whatever_is_known_and_changes_nothing() {
    let (state, daemon) = serving("");
    let ([old, new], third) = (start(&state, ""), Key::nth(2).public());
    sign_in("web1", &old, daemon.address);
    for id in ["web1", "web2"] {
        assert!(!answer_under(id, [&third, &new], daemon.address).token_returned);
    }
    assert_eq!(daemon.monitor().scrape()["saltgate_sign_ins_total{outcome=bad_token}"], 2.0);
    assert_eq!(counts(&state), [1, 0, 1]);
}

#[test]
fn a_sender_that_keeps_changing_its_pin_is_slowed_down() {
    let (state, daemon) = serving("[limits]\nsign_in_wait_seconds = 1");
    let keys = start(&state, "");
    for key in keys.iter().cycle().take(3) {
        sign_in("web1", key, daemon.address);
    }
    let requests = keys.each_ref().map(|key| pinning("web1", key).request().bytes());
    let (mut clients, mut requests) = (Vec::new(), requests.iter().cycle().take(300));
    let shed = || daemon.monitor().scrape()["saltgate_shed_total{cause=rate_limited}"];
    wait_until("a sign-in to be shed", || {
        for request in requests.by_ref().take(4) {
            clients.push(Client::connect(daemon.address, Wire::ZeroMq));
            clients.last_mut().unwrap().send(request).unwrap();
        }
        shed() > 0.0
    });
    sign_in("web2", &keys[0], daemon.address);
}

#[test]
fn a_mixed_storm_is_answered_under_each_minions_key() {
    let (state, daemon) = serving("auto_accept = true\nrsa_threads = 1");
    let keys = start(&state, "");
    for _ in 0..2 {
        let minions = Vec::from_iter(
            (0..41).map(|n| pinning(&format!("m{n}"), &keys[usize::from(n % 7 == 0)])),
        );
        let requests = Vec::from_iter(minions.iter().map(Minion::request));
        let send = |request: &Request<'_>| {
            let mut client = Client::connect(daemon.address, Wire::Tcp);
            client.send(&request.bytes()).map(|()| client).unwrap()
        };
        for (mut client, request) in
            Vec::from_iter(requests.iter().map(send)).into_iter().zip(&requests)
        {
            assert!(request.read(&client.receive().unwrap()).grant().token_returned);
        }
    }
    assert_eq!(counts(&state), [35, 6, 2]);
}

#[test]
fn a_finish_that_is_cut_short_after_any_file_loses_neither_key() {
    for written in [&["master.pem"][..], &["master.pem", "master.pub"]] {
        let (state, daemon) = serving("");
        let keys = start(&state, "");
        drop(daemon);
        let read =
            |name: &str| (format!("state/{name}"), fs::read(state.dir().join(name)).unwrap());
        let unwritten = ["master.pub", "rekey.json"].into_iter().filter(|it| !written.contains(it));
        let unwritten = Vec::from_iter(unwritten.map(read));
        command(&state, "rekey finish -y --force").ok();
        unwritten.iter().for_each(|(name, content)| drop(state.write(name, content)));
        let daemon = Daemon::start(&state);
        keys.iter().for_each(|key| drop(sign_in("web1", key, daemon.address)));
        command(&state, "rekey abort").ok();
        command(&state, "rekey finish -y --force").ok();
        drop(daemon);
        sign_in("web1", &keys[0], Daemon::start(&state).address);
    }
}

#[test]
fn a_record_that_was_edited_stops_the_daemon() {
    let (state, daemon) = serving("");
    start(&state, "");
    drop(daemon);
    let record = fs::read_to_string(state.path("state/rekey.json")).unwrap();
    state.write("state/rekey.json", record.replace("\"wanted\": \"new\"", "\"wanted\": \"old\""));
    assert!(Daemon::refusal(&state).contains("was not written by saltgate"));
}

#[test]
fn a_backup_holds_both_keys_and_an_old_one_brings_no_retired_key_back() {
    let (state, daemon) = serving("");
    let [old, new] = start(&state, "");
    let file = state.path("backup.tar.gz");
    let taken: Json =
        command(&state, &format!("backup --json {}", file.display())).ok().out.parse().unwrap();
    let restore = format!(
        "restore {} -y --signed-by {}",
        file.display(),
        taken["signed_by"].as_str().unwrap()
    );
    let bare = State::empty();
    command(&bare, &restore).ok();
    let restored = Daemon::start(&bare);
    [&old, &new].iter().for_each(|key| drop(sign_in("web1", key, restored.address)));

    command(&state, "rekey finish -y --force").ok();
    drop(daemon);
    command(&state, &restore);
    assert_eq!(
        (status(&state)["state"].as_str(), saved_key(&state).public()),
        (Some("finished"), new)
    );
}

#[test]
fn each_key_has_its_pub_sig_and_the_new_one_keeps_the_passphrase() {
    for is_saved in [false, true] {
        let state = State::in_memory("");
        let passphrase = state.write("passphrase", "open sesame");
        fs::remove_file(state.path("state/master.pem")).unwrap();
        state.configure(&format!("key_pass_file = '{}'", passphrase.display()));
        state.write("state/master_sign.pem", &Key::nth(1).private_pem);
        state.put_key("accepted", "web1", pem(0));
        drop(Daemon::start(&state));
        if is_saved {
            key(&state, "--gen-signature").ok();
            state.configure(&format!(
                "key_pass_file = '{}'\nmaster_use_pubkey_signature = true",
                passphrase.display()
            ));
        }
        command(&state, "rekey start -y").ok();
        let keys = keys(&state);
        let check = |keys: &[rsa::PublicKey]| {
            let daemon = Daemon::start(&state);
            for grant in keys.iter().map(|key| sign_in("web1", key, daemon.address)) {
                let signature = BASE64_STANDARD.decode(grant.pub_sig.unwrap().trim()).unwrap();
                assert!(Minion::new("web1").verifies(
                    &Key::nth(1).public(),
                    grant.pub_key.as_bytes(),
                    &signature
                ));
            }
        };
        check(&keys);
        command(&state, "rekey finish -y").ok();
        check(&keys[1..]);
        assert!(fs::read_to_string(state.path("state/master.pem")).unwrap().contains("ENCRYPTED"));
    }
}

#[test]
fn a_signing_key_on_another_host_signs_a_key_that_is_made_there() {
    let [state, offline] = [(); 2].map(|()| State::in_memory(""));
    offline.write("state/master.pem", &Key::nth(3).private_pem);
    for folder in [&state, &offline] {
        folder.write("state/master_sign.pem", &Key::nth(1).private_pem);
        drop(Daemon::start(folder));
        key(folder, "--gen-signature").ok();
    }
    fs::remove_file(state.path("state/master_sign.pem")).unwrap();
    command(&state, "rekey start -y").fails_with("give them with --key and --signature");
    let flags = |signed: &State| {
        let signature = signed.path("state/master_pubkey_signature");
        format!(
            "--key {} --signature {}",
            offline.path("state/master.pem").display(),
            signature.display()
        )
    };
    command(&state, &format!("rekey start -y {}", flags(&state))).fails_with("--signature is not");
    assert_eq!(start(&state, &flags(&offline))[1], Key::nth(3).public());
    state.put_key("accepted", "web1", pem(0));
    assert!(
        sign_in("web1", &Key::nth(3).public(), Daemon::start(&state).address).pub_sig.is_some()
    );
}

#[test]
fn a_key_that_was_replaced_by_hand_is_logged_and_audited_and_fails_doctor() {
    let (state, daemon) = serving("");
    drop(daemon);
    state.write("state/master.pem", &Key::nth(3).private_pem);
    fs::remove_file(state.path("state/master.pub")).unwrap();
    let daemon = Daemon::start(&state);
    daemon.logged(&["the master key has changed"]);
    assert_eq!(audited_steps(&state), ["found"]);
    let (old, new) = (Key::master().public(), Key::nth(3).public());
    answer_under("web1", [&old, &new], daemon.address);
    let is_named = || command(&state, "doctor").out.contains("locked out: 1, such as web1");
    wait_until("doctor to name it", is_named);
    command(&state, "doctor").fails_with("problem");
}

#[test]
fn a_gate_signs_pillar_with_each_minions_key_and_names_those_that_are_left() {
    let host = Host::open();
    let before = host.admit(Minion::new("web1"));
    assert!(host.wait(host.key_change()).unwrap().is_none());
    let [_, new] = start(&host.state, "");
    for session in [before, host.admit(pinning("web2", &new))] {
        let (request, minion) = (host.opened(&session.ask("_pillar").bytes()), &session.minion);
        let reply = unpack(&host.wait(request.reply(b"\x80")).unwrap().into_bytes());
        let signed = unpack(&decrypt(&minion.decrypt(&reply["key"]), &reply["pillar"]).unwrap());
        let [data, signature] = ["data", "sig"].map(|name| signed[name].as_slice().unwrap());
        assert!(minion.verifies(&minion.master, data, signature), "{}", minion.id);
    }
    let change = host.wait(host.key_change()).unwrap().unwrap();
    assert_eq!(change.public_key(), status(&host.state)["new_public_key"].as_str().unwrap().trim());
    let jobs =
        Vec::from_iter(change.jobs(|| "1".into()).map(|job| unpack(&job)["tgt"].to_string()));
    assert_eq!(jobs, ["[\"web1\"]"]);
}
