//! In front of a master, whose part the test plays.

use std::fs;
use std::thread;

use rmpv::Value;
use rsa::Pkcs1v15Sign;
use rsa::pkcs8::{EncodePublicKey, LineEnding};
use sha2::{Digest, Sha224};

use super::{audited_steps, counts, keys, pinning, sign_in};
use crate::front::mock::{Load, Rig, Taken};
use crate::library::rig::{decrypt, map, unpack};
use crate::support::enrolment::command;
use crate::support::{Key, Wire, pack, wait_until};

fn rig(settings: &str) -> Rig {
    let rig = Rig::new(Wire::ZeroMq, settings);
    rig.site.state.write("cache/.root_key", "the user's key");
    rig
}

fn installed(rig: &Rig) -> Key {
    Key::from_pem(fs::read_to_string(rig.site.path("pki/master.pem")).unwrap())
}

/// Answers as a master does, until a job is published. Gives its id.
fn next_job(rig: &Rig) -> String {
    for _ in 0..10 {
        let taken = rig.site.master.next();
        let load = unpack(&taken.body)["load"].clone();
        if let Some(jid) = load["jid"].as_str() {
            assert_eq!(
                (load["key"].as_str(), &load["tgt"][0]),
                (Some("the user's key"), &"web1".into())
            );
            taken.answer(map([("load", map([("jid", jid.into())]))]));
            return jid.into();
        }
        let signature =
            installed(rig).private.sign(Pkcs1v15Sign::new::<Sha224>(), &Sha224::digest("no"));
        taken.answer(map([("load", "no".into()), ("sig", signature.unwrap().into())]));
    }
    panic!("no job came");
}

fn give_back(rig: &Rig, jid: &str, pin: &rsa::PublicKey, settings: &[&str]) {
    let pins = vec![Value::from(pin.to_public_key_pem(LineEnding::LF).unwrap())];
    let found = map([("pins", pins.into()), ("settings", settings.iter().copied().collect())]);
    assert_passes(rig, &Load::job_return(jid).set("return", found).sealed());
}

fn assert_passes(rig: &Rig, body: &[u8]) {
    let mut client = rig.send(body);
    // A job may be sent again meanwhile.
    let mut requests = (0..10).map(|_| rig.site.master.next());
    let is_it = |taken: Taken| {
        let is_it = taken.body == body;
        taken.answer(map([("load", map([("jid", "1".into())]))]));
        is_it
    };
    assert!(requests.any(is_it));
    client.receive().unwrap();
}

#[test]
fn a_minion_moves_only_by_its_own_return_and_is_rescued_until_then() {
    let mut rig = rig("");
    let old = Key::master().public();
    thread::scope(|scope| {
        let state = &rig.site.state;
        let started = scope.spawn(move || command(state, "rekey start -y"));
        give_back(&rig, &next_job(&rig), &old, &["master_finger"]);
        started.join().unwrap().ok().says("web1: remove master_finger").says("restart salt-master");
    });
    let [_, new] = keys(&rig.site.state);
    assert_eq!(installed(&rig).public(), new);
    rig.stop_master();
    rig.start_master();
    let jid = next_job(&rig);
    command(&rig.site.state, "rekey status").ok().says("remove master_finger");

    sign_in("web1", &old, rig.address());
    let pillar = Load::from("web1", "_pillar");
    let (reply, minion) = (rig.connect().exchange(&pillar.sealed()), pinning("web1", &old));
    let signed = unpack(&decrypt(&minion.decrypt(&reply["key"]), &reply["pillar"]).unwrap());
    let [data, signature] = ["data", "sig"].map(|name| signed[name].as_slice().unwrap());
    assert!(minion.verifies(&old, data, signature));
    assert!(pack(&unpack(data)["pillar"]["_errors"][0]).ends_with(b"saltgate rekey status"));

    // Anyone can sign in so, and another job shows nothing.
    sign_in("web1", &new, rig.address());
    give_back(&rig, "20260101000000000001", &new, &[]);
    assert_eq!(counts(&rig.site.state), [0, 0, 1]);
    command(&rig.site.state, "rekey finish -y").fails_with("not known to pin the new key");
    give_back(&rig, &jid, &new, &[]);
    assert_eq!(counts(&rig.site.state), [0, 1, 0]);
    command(&rig.site.state, "rekey finish -y").fails_with("web1");
    // The next job has it fetch its pillar.
    give_back(&rig, &next_job(&rig), &new, &[]);

    // A stranger's sign-in under the old key costs it no pillar.
    sign_in("web1", &old, rig.address());
    assert_passes(&rig, &pillar.sealed());
    give_back(&rig, &jid, &new, &[]);

    command(&rig.site.state, "rekey finish -y").ok();
    assert!(rig.site.path("cache/.dfn").exists());
    wait_until("the master to be hurried", || rig.engine().hurries() > 0);
    assert_eq!(audited_steps(&rig.site.state), ["start", "finish"]);
}

#[test]
fn a_change_is_refused_while_the_master_answers_sign_ins() {
    for mode in ["shadow", "pass"] {
        let rig = rig(&format!("mode = '{mode}'"));
        command(&rig.site.state, "rekey start -y").fails_with(&format!("the mode is {mode}"));
        assert_eq!(installed(&rig).public(), Key::master().public());
    }
}

#[test]
fn a_master_that_comes_back_with_another_key_is_reported_in_any_mode() {
    for mode in ["answer", "pass"] {
        let mut rig = rig(&format!("mode = '{mode}'"));
        rig.stop_master();
        rig.site.state.write("pki/master.pem", &Key::nth(3).private_pem);
        rig.site.state.write("pki/master.pub", &Key::nth(3).public_pem);
        rig.start_master();
        rig.daemon.logged(&["the master key has changed"]);
        wait_until("the audit line", || audited_steps(&rig.site.state) == ["found"]);
    }
}
