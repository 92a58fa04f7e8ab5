//! The operator's commands, and the control socket.

use serde_json::json;

use super::enrolment::refusal_by_the_library;
use super::rig::{Rig, Shell};
use super::{Mode, in_every_mode};
use crate::history::{diagnoses, json_of, run, why};
use crate::library::rig::id;
use crate::support::operator::pem;
use crate::support::{Key, Minion};
use crate::upstream::rig::Control;

in_every_mode![
    the_history_has_a_sign_in,
    the_audit_log_has_each_change,
    a_bare_command_finds_the_keys,
    a_backup_holds_the_keys,
    fsck_finds_a_damaged_key,
    the_control_socket_manages_keys,
];

fn the_history_has_a_sign_in(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.sign_in(&Minion::new("web1"));
    if let Mode::Library(_) = mode {
        let refusal = refusal_by_the_library(&rig, "history = true");
        assert_eq!(refusal, "history: only the daemon has this setting; remove it");
        rig.run("why web1").ok().says("the library keeps none");
    } else {
        let answer = why(rig.state(), "web1");
        assert_eq!(diagnoses(&answer), ["signed_in"]);
        assert_eq!(answer["sign_ins"][0]["address"], "127.0.0.1");
    }
}

fn the_audit_log_has_each_change(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.assert_verdict(&Minion::new("new").request(), "pending");
    if mode.answers() {
        rig.await_audit_line("key new >pending minion");
    } else {
        // As the master does.
        rig.put_key("pending", "new", pem(0));
        rig.await_audit_line("key new >pending outside");
    }
    rig.run("key -a new -y").ok();
    rig.await_audit_line("key new pending>accepted user");
}

/// It is told of the state folder, and of no master or database.
fn a_bare_command_finds_the_keys(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.state().write("saltgate.toml", "");
    let ran = rig.run("key -d web1 -y");
    if mode.has_database() {
        ran.fails_with("are in postgres://").says("name that with --store");
        assert_eq!(rig.keys(), ["accepted/web1"]);
    } else {
        ran.ok().says("Key for minion web1 deleted.");
        assert_eq!(rig.keys(), [""; 0]);
    }
}

fn a_backup_holds_the_keys(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.put_key("rejected", "banned", pem(1));
    let file = rig.state().path("backup.tar.gz");
    let file = file.to_str().unwrap();
    let keys = &json_of("backup", rig.state(), &[file])["keys"];
    assert_eq!([&keys["accepted"], &keys["pending"], &keys["rejected"]], [1, 0, 1]);
    let restore = run("restore", rig.state(), &[file, "--dry-run"]);
    match mode {
        Mode::Mirror => restore.fails_with("does not work on a master that shares a database"),
        _ => restore.ok().says("The backup is sound"),
    };
}

fn fsck_finds_a_damaged_key(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.run("fsck").ok().says("Sound keys: 1.");
    rig.put_key("accepted", "torn", &pem(1)[..200]);
    rig.run("fsck").fails_with("torn").says("Problems left: 1.");
    let repair = rig.run("fsck --repair");
    if mode.store().is_some() {
        repair.ok().says("Reserved ids: 1. Set aside: 1.");
    } else {
        repair.fails_with("the master's key folder is damaged").says("or remove the file");
        assert_eq!(rig.key_text("accepted", "torn"), pem(1)[..200]);
    }
}

fn the_control_socket_manages_keys(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.put_key("pending", "waiting", pem(1));
    let (web1, waiting) = (json!({"id": "web1"}), json!({"id": "waiting"}));
    let changes = [("accept", &waiting), ("reject", &web1), ("delete", &web1)];
    match &rig.shell {
        Shell::Daemon { state, .. } => {
            let mut control = Control::connect(state);
            assert_eq!(control.ask("list", json!({}))["pending"], json!(["waiting"]));
            for (command, fields) in changes {
                assert_eq!(control.ask(command, fields.clone()), json!({"ok": true}), "{command}");
            }
        }
        Shell::Library(host, _) => {
            rig.run("status").fails_with("the library has no control socket");
            // Its methods do the same.
            let key = host.wait(host.key(&id("waiting"), saltgate::KeyState::Pending));
            host.wait(host.accept_key(&key.unwrap().unwrap())).unwrap();
            host.wait(host.reject_key(&id("web1"))).unwrap();
            host.wait(host.delete_key(&id("web1"))).unwrap();
        }
        Shell::Front(_) => {
            let (mut control, none) = (Control::connect(rig.state()), json!({}));
            let secrets = [("publish_key", &none), ("rotate", &none), ("session_key", &web1)];
            let reads = [("list", &none), ("show", &web1)];
            for (command, fields) in changes.into_iter().chain(secrets).chain(reads) {
                let reply = control.ask(command, fields.clone());
                let says = reply["error"].as_str().is_some_and(|it| it.contains("a stock master"));
                assert!(reply["code"] == "unsupported" && says, "{command}: {reply}");
            }
            return assert_eq!(rig.keys(), ["accepted/web1", "pending/waiting"]);
        }
    }
    assert_eq!(rig.keys(), ["accepted/waiting"]);
    rig.assert_verdict(&Minion::with_key("waiting", Key::nth(1)).request(), "accepted");
}
