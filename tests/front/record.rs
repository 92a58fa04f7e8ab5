//! The audit log and the history, in front of a master.

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::mock::{Load, Rig, Site};
use super::modes::master_says;
use crate::history::{
    audit_lines, diagnoses, ids, json_of, key_lines, pretend_watched, run, sign_in_from, why,
};
use crate::support::operator::{fingerprint, pem};
use crate::support::{Daemon, Key, Minion, Reply, Wire, wait_until};

fn watching(site: Site, settings: &str) -> Rig {
    let rig = site.run(settings);
    wait_until("the keys to be watched", || rig.site.path("state/audited-keys.json").exists());
    rig
}

#[track_caller]
fn await_lines(rig: &Rig, stream: &str, expected: &[&str]) {
    wait_until("the lines", || key_lines(&rig.site.state, stream).len() >= expected.len());
    rig.await_ticks(2);
    assert_eq!(key_lines(&rig.site.state, stream), expected);
}

#[test]
fn what_salt_key_does_is_logged_as_from_outside_and_nothing_is_logged_twice() {
    let rig = watching(Site::new(Wire::ZeroMq, json!({})), "");
    let site = &rig.site;
    for id in ["a", "b"] {
        assert_eq!(sign_in_from(2, &Minion::new(id), rig.address()), Reply::Pending);
    }
    site.key("-ya a").ok();
    fs::rename(site.path("pki/minions_pre/b"), site.path("pki/minions/b")).unwrap();
    fs::remove_file(site.path("pki/minions/web1")).unwrap();
    // Before the deletion can have been noticed.
    assert_eq!(Minion::new("web1").sign_in(rig.address()), Reply::Pending);
    wait_until("the lines", || key_lines(&site.state, "operators").len() >= 3);
    rig.await_ticks(2);
    let mut lines = key_lines(&site.state, "operators");
    lines.sort();
    let expected = [
        "key a pending>accepted user",
        "key b pending>accepted outside",
        "key web1 accepted> outside",
    ];
    assert_eq!(lines, expected);
    assert_eq!(audit_lines(&site.state.dir(), "operators")[2]["fingerprint"], fingerprint(pem(0)));

    // A master stores strangers' keys, which must not push out what operators did.
    site.state.write("pki/minions_pre/c", pem(1));
    site.state.write("pki/minions/a", pem(1));
    await_lines(&rig, "admissions", &["key a accepted>accepted outside"]);
    let attempts = ["a", "b", "web1"].map(|id| format!("key {id} >pending minion"));
    assert_eq!(
        key_lines(&site.state, "attempts"),
        [&attempts[..], &["key c >pending outside".into()]].concat()
    );

    rig.engine().rotate();
    wait_until("the rotation", || {
        audit_lines(&site.state.dir(), "operators")
            .last()
            .is_some_and(|line| line["cause"] == "master")
    });
}

#[test]
fn changes_between_two_runs_are_logged_once_even_after_a_crash() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    ["a", "b", "c"].iter().for_each(|id| site.enrol(id));
    let mut rig = watching(site, "mode = 'pass'");
    fs::remove_file(rig.site.path("pki/minions/a")).unwrap();
    await_lines(&rig, "operators", &["key a accepted> outside"]);
    rig.daemon.signal(rustix::process::Signal::KILL);
    rig.daemon.wait();
    rig.site.key("-yd b").ok();
    fs::rename(rig.site.path("pki/minions/c"), rig.site.path("pki/minions_rejected/c")).unwrap();
    rig.daemon = Daemon::start(&rig.site.state);
    let expected =
        ["key a accepted> outside", "key b accepted> user", "key c accepted>rejected outside"];
    await_lines(&rig, "operators", &expected);
}

#[test]
fn a_record_of_audited_keys_of_format_1_is_gone_on_from() {
    for (record, knows_the_folder_is_new) in [
        (include_str!("../fixtures/history-1/audited-keys.json"), false),
        (include_str!("../fixtures/history-1/audited-keys-with-births.json"), true),
    ] {
        let site = Site::new(Wire::ZeroMq, json!({}));
        saltgate_core::state::Disk::create_state(&site.state.dir(), None).unwrap();
        let record = record.replace("/etc/salt/pki/master", site.path("pki").to_str().unwrap());
        site.state.write("state/audited-keys.json", record);
        let rig = site.run("");
        await_lines(&rig, "operators", &["key gone accepted> outside"]);
        let line = &audit_lines(&rig.site.state.dir(), "operators")[0];
        assert_eq!(line["via"].is_string(), knows_the_folder_is_new, "{line}");
    }
}

#[test]
fn why_reports_what_the_master_answered() {
    let rig = Rig::new(Wire::ZeroMq, "mode = 'pass'");
    let state = &rig.site.state;
    master_says(&rig, &Minion::new("web1"), "aes", "key");
    assert_eq!(diagnoses(&why(state, "web1")), ["signed_in"]);
    state.write("pki/minions_denied/web1", pem(1));
    master_says(&rig, &Minion::with_key("web1", Key::nth(1)), "ret", false);
    assert_eq!(diagnoses(&why(state, "web1")), ["denied", "signed_in"]);
    state.write("pki/minions_pre/new", pem(0));
    master_says(&rig, &Minion::new("new"), "ret", true);
    run("why", state, &["new"]).says("is pending").says("from 127.0.0.1");
    run("why", state, &["web2"]).says("reaching the master directly").says("\n  web1");
}

#[test]
fn a_relayed_request_or_a_renewed_session_shows_that_a_minion_lives() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    ["busy", "direct", "forged"].iter().for_each(|id| site.enrol(id));
    let mut rig = site.run("");
    rig.assert_relayed(&Load::from("busy", "_pillar").sealed());
    rig.assert_refused(&Load::from("forged", "_pillar").signed_by(Key::nth(1)).sealed());
    assert_eq!(ids(&json_of("minions", &rig.site.state, &["--seen-within", "1h"])), ["busy"]);
    rig.stop_daemon();

    let site = &rig.site;
    pretend_watched(&site.state, &[(0, 100)]);
    let later = SystemTime::now() + Duration::from_secs(50 * 86_400);
    fs::File::open(site.path("cache/sessions/direct")).unwrap().set_modified(later).unwrap();
    let flags = ["--unseen", "90d", "--include-never-seen", "-y", "--only-master"];
    let done = json_of("prune", &site.state, &flags);
    assert_eq!(done["deleted"], json!(["busy", "forged", "web1"]));
    assert!(site.path("cache/.dfn").exists() && site.path("pki/minions/direct").exists());
}
