//! While saltgate cannot answer sign-ins, the master does, within saltgate's own rules.

use serde_json::json;

use super::mock::{Load, Rig, Site};
use crate::support::operator::pem;
use crate::support::{Minion, Wire, pem_with, wait_for};

const PASSED: &str = "sign_ins_total{outcome=passed}";

fn sign_in(id: &str) -> Vec<u8> {
    Minion::new(id).request().bytes()
}

#[track_caller]
fn assert_passes(rig: &Rig, reason: &str) {
    rig.daemon.logged(&["passing sign-ins", reason]);
    rig.assert_relayed(&sign_in("web1"));
    rig.assert_relayed(&sign_in("newcomer"));
    assert_eq!((rig.metric(PASSED), rig.metric("answering")), (2.0, 0.0));
    assert!(!rig.site.path("pki/minions_pre/newcomer").exists());
    rig.assert_relayed(&Load::job_return("1").sealed());
}

#[test]
fn without_the_engine_sign_ins_pass_until_it_comes() {
    for wire in Wire::ALL {
        let mut rig = Site::new(wire, json!({})).run_with(None, "");
        assert_passes(&rig, "the engine does not answer");
        rig.engine = Some(rig.site.engine("3007.17"));
        rig.await_metric("answering", 1);
        let grant = Minion::new("web1").request().send_on(&mut rig.connect()).grant();
        assert_eq!(grant.aes, rig.engine().key().as_bytes());
    }
}

#[test]
fn a_hung_engine_never_leads_to_a_remembered_key() {
    let rig = Rig::new(Wire::ZeroMq, "");
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    rig.engine().hang();
    let request = Minion::new("web1").request();
    let mut client = rig.send(&request.bytes());
    // It is told to retry, unless the daemon found the engine hung first.
    let retried = || rig.metric("sign_ins_total{outcome=retry}") == 1.0;
    let passed = wait_for("the sign-in", || match rig.site.master.try_next() {
        None => retried().then_some(None),
        taken => Some(taken),
    });
    match passed {
        Some(taken) => drop(taken),
        None => assert!(!request.read(&client.receive().unwrap()).is_accepted()),
    }
    assert_passes(&rig, "the engine does not answer");
    assert_eq!(rig.metric("sign_ins_total{outcome=accepted}"), 1.0);
}

#[test]
fn a_setting_that_cannot_be_honoured_is_named_and_sign_ins_pass() {
    for (name, value) in [("keys.cache_driver", json!("mmap_key")), ("max_minions", json!(5))] {
        assert_passes(&Site::new(Wire::ZeroMq, json!({name: value})).run(""), name);
    }
}

#[test]
fn a_cluster_is_left_to_its_master_unless_the_running_one_shares_its_folder() {
    for (mut settings, release, cause) in [
        (json!({"cluster_isolated_filesystem": true}), "3008.7", "cluster_isolated_filesystem"),
        (json!({"cluster_pki_dir": "shared"}), "3007.17", "not an absolute path"),
        (json!({}), "3006.30", "has no clusters"),
        (json!({}), "3007.17", "engine is too old"),
    ] {
        settings["cluster_id"] = "ring".into();
        let site = Site::new(Wire::ZeroMq, settings);
        let engine = site.engine(release);
        assert_passes(&site.run_with(Some(engine), ""), cause);
    }
}

#[test]
fn files_that_the_running_master_has_not_read_admit_nobody() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    let engine = site.engine("3007.17");
    site.set(json!({"auto_accept": true}));
    let rig = site.run_with(Some(engine), "");
    assert_passes(&rig, "auto_accept");
    assert!(!rig.site.path("pki/minions/newcomer").exists());
}

#[test]
fn what_saltgate_would_refuse_is_never_passed() {
    let rig = Site::new(Wire::ZeroMq, json!({})).run_with(None, "");
    rig.site.state.write("pki/minions/weak", pem_with(1, 256));
    let new = || Minion::new("newcomer").request();
    for request in [
        new().set("id", ".hidden"),
        new().set("id", "../web1"),
        new().set("id", "x".repeat(256)),
        new().set("pub", "junk"),
        new().set("pub", pem_with(65_537, 128)),
        new().set("pub", pem_with(3, 256)),
        new().set("id", "weak").set("pub", pem_with(1, 256)),
        new().set("enc_algo", "ROT13"),
        new().set("sig_algo", "ROT13"),
        new().without("nonce"),
        new().repeat("id", "web1"),
    ] {
        rig.assert_refused(&request.bytes());
    }
    rig.assert_master_got_nothing();
    assert_eq!(rig.metric(PASSED), 0.0);
}

#[test]
fn what_saltgate_would_hold_is_never_passed() {
    let cases = [("max_accepted_keys = 1", 0o600), ("max_pending_keys = 1", 0o600), ("", 0o666)];
    for (settings, mode) in cases {
        let mut site = Site::new(Wire::ZeroMq, json!({}));
        site.set(json!({"autoreject_file": site.state.write("autoreject", "bad*")}));
        site.state.chmod("autoreject", mode);
        site.state.write("pki/minions_pre/waiting", pem(0));
        let rig = site.run_with(None, settings);
        rig.assert_refused(&sign_in("newcomer"));
        assert_eq!(rig.metric("sign_ins_total{outcome=retry}"), 1.0, "{settings}");
        rig.assert_relayed(&sign_in("web1"));
    }
}

#[test]
fn a_passed_sign_in_that_has_gone_stale_is_dropped() {
    let settings = "[limits]\nsign_in_wait_seconds = 1";
    let mut rig = Site::new(Wire::Tcp, json!({})).run_with(None, settings);
    rig.site.master.stop();
    let _client = rig.send(&sign_in("web1"));
    rig.await_metric("shed_total{cause=expired}", 1);
    assert_eq!(rig.daemon.monitor().ask("GET /readyz").0, 503);
    rig.site.master.start();
    rig.assert_master_got_nothing();
}

#[test]
fn what_only_the_masters_wider_reading_of_rule_files_admits_is_never_passed() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    let sign = site.state.write("sign", "web2.example.com\na|b\n");
    site.set(json!({"autosign_file": sign, "autosign_grains_dir": site.path("grains")}));
    site.state.write("grains/uuid", "kept\n\n");
    site.state.write("grains/uuid~", "removed\n");
    site.state.write("pki/minions_autosign/db1~", "");
    let rig = site.run_with(None, "");
    let with_grain = |name: &str, value: &str| {
        let grains = rmpv::Value::Map(vec![(name.into(), value.into())]);
        Minion::new("newcomer").request().set("autosign_grains", grains).bytes()
    };
    ["web2-example.com", "ax", "db1~"].iter().for_each(|id| rig.assert_refused(&sign_in(id)));
    rig.assert_refused(&with_grain("uuid~", "removed"));
    rig.assert_refused(&with_grain("uuid", ""));
    rig.assert_master_got_nothing();
    ["web2.example.com", "a", "newcomer"].iter().for_each(|id| rig.assert_relayed(&sign_in(id)));
    rig.assert_relayed(&with_grain("uuid", "kept"));
}

#[test]
fn a_masters_autoreject_file_that_has_gone_since_the_last_run_passes_no_new_key() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    site.set(json!({"autoreject_file": site.state.write("autoreject", "bad*")}));
    let Rig { site, daemon, .. } = site.run_with(None, "");
    drop(daemon);
    std::fs::remove_file(site.path("autoreject")).unwrap();
    let rig = site.run_with(None, "");
    rig.assert_refused(&sign_in("bad1"));
    rig.assert_relayed(&sign_in("web1"));
}
