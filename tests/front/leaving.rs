//! The master decides what saltgate cannot, and saltgate goes on answering the rest.

use std::os::unix::fs::lchown;

use serde_json::json;

use super::mock::{Rig, Site};
use crate::history::run;
use crate::support::enrolment::command;
use crate::support::operator::{needs_root, pem};
use crate::support::{Minion, Reply, Wire};

const FOREIGN: &str = r"(?i:db)\d+";

/// A site whose master has these rule files, each named after its setting.
fn with_rules(files: &[(&str, &str)]) -> Site {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    let paths =
        files.iter().map(|(name, text)| (name.to_string(), json!(site.state.write(name, text))));
    site.set(serde_json::Value::Object(paths.collect()));
    site
}

fn answer(rig: &Rig, id: &str) -> Reply {
    Minion::new(id).sign_in(rig.address())
}

#[track_caller]
fn assert_left(rig: &Rig, id: &str) {
    rig.assert_relayed(&Minion::new(id).request().bytes());
}

#[test]
fn a_line_that_only_python_takes_is_left_to_the_master_and_named() {
    let sign = format!("app*\n{FOREIGN}\nweb2.example.com\n");
    let site = with_rules(&[("autosign_file", &sign), ("autoreject_file", "bad*")]);
    let rig = site.run("[[rule]]\naction = 'hold'\nid = 'DB9'");
    assert_left(&rig, "DB1");
    assert!(!rig.site.path("pki/minions_pre/DB1").exists());
    assert!(["web1", "app1", "web2.example.com"].iter().all(|id| answer(&rig, id).is_accepted()));
    assert_eq!(
        ["DB9", "web2-example.com"].map(|id| answer(&rig, id)),
        [Reply::Pending, Reply::Pending]
    );
    assert!(
        !answer(&rig, "bad1").is_accepted() && rig.site.path("pki/minions_rejected/bad1").exists()
    );
    rig.assert_master_got_nothing();
    assert_eq!(
        ["sign_ins_total{outcome=passed}", "sign_in_requests_total"].map(|it| rig.metric(it)),
        [1.0, 7.0]
    );

    let (state, cause) = (&rig.site.state, "autosign_file: line 2: only Python");
    run("status", state, &[]).ok().says(cause);
    let findings: serde_json::Value = run("doctor", state, &["--json"]).out.parse().unwrap();
    let findings = findings.get("findings").unwrap_or(&findings).as_array().unwrap();
    let naming = findings.iter().filter(|it| it["what"].as_str().unwrap().contains(cause));
    assert_eq!(Vec::from_iter(naming.map(|it| &it["level"])), ["warning"]);
    command(state, "policy test DB1 --from 127.0.0.1").says("The master decides");
    assert_eq!(["left_to_master{cause=rule_file}", "answering"].map(|it| rig.metric(it)), [1.0; 2]);

    state.write("autosign_file", "app*");
    assert_eq!(answer(&rig, "DB1"), Reply::Pending);
    assert!(!run("status", state, &[]).out.contains("some sign-ins"));
    assert_eq!(rig.metric("left_to_master{cause=rule_file}"), 0.0);
}

#[test]
fn with_such_an_autoreject_line_only_the_master_accepts_by_rule() {
    let reject = format!("bad*\n{FOREIGN}");
    let site = with_rules(&[("autosign_file", "app1\nweb.x\nDB1"), ("autoreject_file", &reject)]);
    let rig = site.run("");
    ["app1", "DB1"].iter().for_each(|id| assert_left(&rig, id));
    assert!(answer(&rig, "web1").is_accepted());
    assert_eq!(answer(&rig, "web-x"), Reply::Pending);
    assert!(
        !answer(&rig, "bad1").is_accepted() && rig.site.path("pki/minions_rejected/bad1").exists()
    );
    rig.assert_master_got_nothing();
}

#[test]
fn a_deliberate_refusal_is_never_left_to_the_master() {
    // The id, saltgate's settings, and what happens once it runs.
    type Case = (&'static str, &'static str, fn(&Site));
    let cases: [Case; 7] = [
        ("DB1", "", |site| std::fs::remove_file(site.path("autoreject_file")).unwrap()),
        ("DB1", "", |site| site.state.chmod("autoreject_file", 0o666)),
        ("DB1", "max_accepted_keys = 9", |_| {}),
        ("DB1", "[[rule]]\naction = 'hold'", |_| {}),
        ("db1~", "", |site| drop(site.state.write("pki/minions_autosign/db1~", ""))),
        ("ax", "", |site| drop(site.state.write("autosign_file", format!("a|b\n{FOREIGN}")))),
        ("ax", "", |site| drop(site.state.write("autosign_file", "(?i:a)|b"))),
    ];
    for (id, settings, prepare) in cases {
        let site = with_rules(&[("autosign_file", FOREIGN), ("autoreject_file", "bad*")]);
        let rig = site.run(settings);
        prepare(&rig.site);
        assert_eq!(answer(&rig, id), Reply::Pending, "{id} {settings}");
        rig.assert_master_got_nothing();
    }
}

#[test]
fn the_master_is_not_left_to_pass_the_cap_on_pending_keys() {
    let site = with_rules(&[("autosign_file", FOREIGN)]);
    site.state.write("pki/minions_pre/waiting", pem(0));
    let rig = site.run("max_pending_keys = 1");
    assert_eq!(answer(&rig, "newcomer"), Reply::Pending);
    assert_left(&rig, "waiting");
}

fn with_grain(file: &str) -> Site {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    site.set(json!({"autosign_grains_dir": site.path("grains")}));
    site.state.write("grains/key", file);
    site
}

fn grains(value: impl Into<rmpv::Value>) -> rmpv::Value {
    rmpv::Value::Map(vec![("key".into(), value.into())])
}

#[test]
fn a_grain_that_only_python_can_print_is_left_to_the_master() {
    let rig = with_grain("1.5").run("");
    rig.assert_relayed(&Minion::new("db1").request().set("autosign_grains", grains(1.5)).bytes());
    run("status", &rig.site.state, &[]).ok().says("the grain key");
}

#[test]
fn a_masters_accept_files_may_belong_to_anyone_but_not_its_autoreject_file() {
    needs_root();
    let give_away = |site: &Site, name| lchown(site.path(name), Some(4321), None).unwrap();
    let site = with_grain("secret");
    site.state.chmod("grains/key", 0o644);
    give_away(&site, "grains/key");
    let rig = site.run("");
    let request = Minion::new("db1").request().set("autosign_grains", grains("secret"));
    assert!(request.send_to(rig.address()).is_accepted());
    run("status", &rig.site.state, &[]).ok();

    let rig = with_rules(&[("autosign_file", "db*"), ("autoreject_file", "")]).run("");
    give_away(&rig.site, "autosign_file");
    assert!(answer(&rig, "db1").is_accepted());
    give_away(&rig.site, "autoreject_file");
    assert_eq!(answer(&rig, "db2"), Reply::Pending);
}

#[test]
fn without_an_engine_the_metric_names_it() {
    let rig = Site::new(Wire::ZeroMq, json!({})).run_with(None, "");
    rig.await_metric("left_to_master{cause=engine}", 1);
}

#[test]
fn a_running_master_tells_what_it_made_of_yaml_that_saltgate_cannot_read() {
    let unreadable = format!("\nx: {}{}\n", "[".repeat(100), "]".repeat(100));
    // The file, what it gains, and whether the master has loaded `auto_accept`.
    for (file, text, accepts) in [
        ("etc/master", "", true),
        ("etc/master.d/a.conf", "auto_accept: True", true),
        ("etc/master.d/a.conf", "auto_accept: True\nret_port: 1\nautosign_grains_dir: /x", false),
    ] {
        let mut site = Site::new(Wire::ZeroMq, json!({}));
        let mut written = std::fs::read_to_string(site.path("etc/master")).unwrap();
        site.set(json!({"auto_accept": accepts, "conf_file": site.path("etc/master")}));
        site.state.write("etc/master", &written);
        site.state.write("etc/saltgate/setup.json", "");
        written.retain(|_| file == "etc/master");
        site.state.write(file, written + text + &unreadable);
        let rig = site.run("");
        assert_eq!(answer(&rig, "db1").is_accepted(), accepts, "{file} {text}");
        rig.site.key("-L").ok().says("db1");
        rig.daemon.logged(&[file, "what the running master has loaded"]);
    }
}

#[test]
fn another_masters_engine_is_not_believed() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    site.set(json!({"conf_file": site.state.write("other/master", "")}));
    site.state.write("etc/saltgate/setup.json", "");
    site.state.write("etc/master.d/a.conf", "pki_dir: [");
    let _engine = site.engine("3007.17");
    site.key("-L").fails_with("a.conf");
}
