use std::fs;
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use super::{UNRULY, UNRULY_SHOWN, json, run};
use crate::front::mock::{Rig, Site};
use crate::support::operator::{Ran, pem, snapshot, state_with};
use crate::support::{Daemon, State, Wire, saltgate};

/// The findings of one check that are not `ok`, each as `level: what -> remedy`.
#[track_caller]
pub fn findings(state: &State, check: &str) -> Vec<String> {
    let ran = run("doctor", state, &[&"--json"]);
    let (code, report) = (ran.code, json(ran));
    let all = report["findings"].as_array().unwrap();
    let is_healthy = all.iter().all(|finding| finding["level"] != "problem");
    assert_eq!((code, &report["healthy"]), (i32::from(!is_healthy), &json!(is_healthy)));
    assert!(all.iter().any(|finding| finding["check"] == check), "{report:#}");
    let line = |finding: &Value| {
        let [level, what, remedy] =
            ["level", "what", "remedy"].map(|it| finding[it].as_str().unwrap());
        format!("{level}: {what} -> {remedy}")
    };
    all.iter().filter(|it| it["check"] == check && it["level"] != "ok").map(line).collect()
}

#[track_caller]
pub fn assert_finds(state: &State, check: &str, parts: &[&str]) {
    let found = findings(state, check);
    assert!(found.iter().any(|it| parts.iter().all(|part| it.contains(part))), "{found:#?}");
}

#[test]
fn a_sound_daemon_has_no_problem_and_nothing_is_changed() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let before = snapshot(&state.dir());
    assert_finds(&state, "daemon", &["warning: no saltgate is serving"]);
    assert_eq!(snapshot(&state.dir()), before);
    let _daemon = Daemon::start(&state);
    for check in ["state", "daemon", "files", "keys"] {
        assert_eq!(findings(&state, check), [""; 0]);
    }
    let backlog = fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
    run("doctor", &state, &[]).ok().says(&format!("net.core.somaxconn is {}", backlog.trim()));

    let empty = State::empty();
    fs::create_dir(empty.dir()).unwrap();
    assert_finds(&empty, "state", &["problem", "is not set up"]);
    assert_eq!(empty.dir().read_dir().unwrap().count(), 0);
}

#[test]
fn the_limits_that_count_are_the_running_daemons() {
    let state = state_with(&[("accepted", "web1", 0), ("pending", "web2", 0)]);
    let (serve, mut shell) = (saltgate("serve", &state), Command::new("sh"));
    shell.args(["-c", "ulimit -n 300 && exec \"$@\" --listen 127.0.0.1:0", "sh"]);
    shell.arg(serve.get_program()).args(serve.get_args());
    let daemon = Daemon::try_spawn(&state, shell).unwrap();
    assert_finds(&state, "descriptors", &["the daemon may open 300 files", "LimitNOFILE=4096"]);
    drop(daemon);
    state.configure("max_pending_keys = 1\n[limits]\nconnections = 1");
    assert_finds(&state, "descriptors", &["for 2 minions", "raise limits.connections"]);
    assert_finds(&state, "keys", &["a new key is stored only", "max_pending_keys"]);
}

#[test]
fn the_remedies_for_loose_modes_can_be_pasted_whatever_the_id() {
    let state = state_with(&[]);
    let hook = "[hook]\nurl = 'http://127.0.0.1:1/'\nbearer_file = 'bearer'";
    state.configure(&format!("key_pass_file = 'pass'\nautosign_file = 'rules'\n{hook}"));
    let ids = [UNRULY, "it's $(touch pasted) *"];
    let keys = ids.map(|id| state.put_key("accepted", id, pem(0)));
    keys.iter().chain([&state.config_file()]).for_each(|path| state.chmod(path, 0o666));
    ["pass", "bearer"].iter().for_each(|name| state.chmod(state.write(name, "secret"), 0o644));
    let found = findings(&state, "files");
    assert_eq!(found.len(), 5, "{found:#?}");
    run("doctor", &state, &[]).fails_with(UNRULY_SHOWN);
    for finding in found {
        let remedy = finding.rsplit(" -> ").next().unwrap();
        Ran::of(Command::new("bash").args(["-c", remedy]).current_dir(state.path(""))).ok();
    }
    assert_eq!(findings(&state, "files"), [""; 0]);
    assert!(!state.path("pasted").exists());

    state.chmod(state.write("rules", "web*"), 0o666);
    assert_finds(&state, "files", &["problem", "rules", "chmod"]);
    state.chmod("state", 0o777);
    assert_finds(&state, "files", &["problem: anyone can write to", "state -> chmod go-w"]);
}

#[test]
fn damaged_keys_are_named_up_to_a_limit() {
    let state = state_with(&[]);
    state.put_key("accepted", UNRULY, "torn");
    state.chmod("state/master.pem", 0o644);
    assert_finds(&state, "keys", &["problem", UNRULY_SHOWN, "fsck --repair"]);
    assert_finds(&state, "keys", &["problem: master.pem", "chmod it to 640"]);
    run("fsck", &state, &[&"--repair"]);
    assert_finds(&state, "keys", &["warning", UNRULY_SHOWN, "is reserved"]);
    (0..30).for_each(|number| drop(state.put_key("pending", &format!("web{number}"), "")));
    let found = findings(&state, "keys");
    assert!(found.len() == 21 && found[20].starts_with("problem: and 12 more"), "{found:#?}");
}

#[test]
fn in_front_of_a_master_its_engine_and_its_keys_are_checked() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    run("doctor", &rig.site.state, &[]).ok().says("it answers, in Salt 3007.17");
    assert_finds(&rig.site.state, "engine", &["warning", "out of date", "salt-setup"]);
    // The daemon knows the master's folder, even if this command is not told.
    rig.site.state.configure("");
    assert_eq!(findings(&rig.site.state, "back_port"), [""; 0]);

    rig.site.set(json!({"auto_accept": true, "max_minions": 5}));
    let state = &rig.site.state;
    assert_finds(state, "engine", &["problem", "auto_accept", "-> restart the master"]);
    assert_finds(state, "engine", &["warning", "max_minions"]);
    rig.engine = None;
    assert_finds(state, "engine", &["problem: it does not answer", "start the master"]);

    state.write(format!("pki/minions/{UNRULY}"), "torn");
    state.write("pki/minions_pre/web1", pem(1));
    state.chmod("pki/master.pem", 0o644);
    assert_finds(state, "keys", &["problem", UNRULY_SHOWN]);
    assert_finds(state, "keys", &["minions_pre/web1", "also accepted"]);
    assert_finds(state, "files", &["anyone can read", "master.pem"]);
    rig.site.set(json!({"user": "nobody"}));
    assert_finds(&rig.site.state, "files", &["not belong to the master's user", "chown -h"]);
}

#[test]
fn a_back_port_that_is_not_on_loopback_is_reported() {
    let mut site = Site::new(Wire::ZeroMq, json!({"interface": "0.0.0.0"}));
    assert_finds(&site.state, "back_port", &["warning", "is on 0.0.0.0", "leave it open"]);

    // What listens counts, and not what the settings say. Nothing connects to it.
    let listener = TcpListener::bind("0.0.0.0:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    site.set(json!({"ret_port": port}));
    let alone = state_with(&[]);
    alone.configure(&format!("upstream = '127.0.0.1:{port}'"));
    assert_finds(&site.state, "back_port", &[&format!("port {port} is on 0.0.0.0")]);
    assert_finds(&alone, "back_port", &["is on 0.0.0.0", &format!("tcp dport {port} drop")]);
}
