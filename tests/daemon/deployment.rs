//! Every command finds the master that the state folder has recorded, and none an empty store.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::front::mock::{Rig, Site};
use crate::history::{diagnoses, ids, json_of, run, why};
use crate::support::operator::{Ran, key, pem};
use crate::support::{Daemon, Key, Minion, Reply, State, Wire, saltgate};

/// A running daemon that was given its master by a flag alone.
fn served() -> Rig {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    site.state.configure("");
    let engine = Some(site.engine("3007.17"));
    site.master.start();
    let named = |command: &mut Command| _ = command.arg("--salt-config").arg(site.path("etc"));
    Rig { daemon: Daemon::try_start(&site.state, named).unwrap(), engine, site }
}

#[test]
fn after_serve_a_bare_command_works_on_the_masters_keys() {
    let mut rig = served();
    let state = &rig.site.state;
    Minion::new("web1").sign_in(rig.address()).grant();
    assert_eq!(diagnoses(&why(state, "web1")), ["signed_in"]);
    assert_eq!(ids(&json_of("minions", state, &[])), ["web1"]);
    let backup = state.path("backup.tar.gz");
    assert_eq!(json_of("backup", state, &[backup.to_str().unwrap()])["keys"]["accepted"], 1);
    run("fsck", state, &[]).ok().says("Sound keys: 1.");
    state.write("pki/minions/torn", &pem(1)[..200]);
    run("fsck", state, &["--repair"]).fails_with("pki/minions/torn");
    assert!(state.path("pki/minions/torn").exists());
    run("import", state, &["/nowhere"]).fails_with("is for the master in");

    key(state, "-d web1 -y").ok().says("Key for minion web1 deleted.");
    assert_eq!(Minion::new("web1").sign_in(rig.address()), Reply::Pending);
    rig.stop_daemon();
    Daemon::start(&rig.site.state).logged(&["answering sign-ins for the master"]);
    let upstream = |command: &mut Command| _ = command.args(["--upstream", "127.0.0.1:1"]);
    let refusal = Daemon::try_start(&rig.site.state, upstream).err().unwrap();
    assert!(refusal.contains("is in front of the master in"), "{refusal}");
}

#[test]
fn salt_setup_records_the_master_and_undo_takes_that_back() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    let state = &site.state;
    state.configure("");
    let set_up = |flags: &[&str]| {
        Ran::of(
            saltgate("salt-setup", state).arg("--salt-config").arg(site.path("etc")).args(flags),
        )
    };
    set_up(&["-y"]).ok();
    key(state, "-l acc").ok().says("web1");
    let settings = fs::read(site.path("etc/master")).unwrap();
    state.write("etc/master", "pki_dir: [");
    key(state, "-d web1 -y").fails_with("cannot read the master's settings, which");
    state.write("etc/master", settings);
    set_up(&["--undo", "-y"]).ok();
    key(state, "-d web1 -y").fails_with("cannot use the state folder");
}

#[test]
fn a_record_of_format_1_is_followed_however_it_was_saved() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    site.state.configure("");
    let record = include_str!("../fixtures/salt-config-1/salt-config");
    let record = record.replace("/etc/salt", site.path("etc").to_str().unwrap());
    for (form, bytes) in crate::support::saved_forms(&record) {
        site.state.write("state/salt-config", bytes);
        assert!(key(&site.state, "-l acc").ok().out.contains("web1"), "{form}");
    }
    site.state.write("state/salt-config", "");
    key(&site.state, "-L").fails_with("salt-config is damaged");
}

#[test]
fn a_folder_that_never_held_keys_is_not_taken_for_an_empty_store() {
    let state = State::empty();
    fs::create_dir(state.dir()).unwrap();
    let commands: [&[&str]; 6] = [
        &["key", "-yd", "a"],
        &["why", "a"],
        &["minions"],
        &["fsck"],
        &["audit"],
        &["backup", "/"],
    ];
    let refused_with = |cause| {
        commands.iter().for_each(|words| _ = run(words[0], &state, &words[1..]).fails_with(cause));
    };
    refused_with("has not set it up");
    // As a daemon in front of a master left it, before it recorded that master.
    saltgate_core::state::Disk::create_state(&state.dir(), None).unwrap();
    state.write("state/accepted.keys", "");
    refused_with("name that master with --salt-config");
}

#[test]
fn a_database_that_nobody_uses_is_not_revoked_in_or_backed_up() {
    let database = crate::support::Database::fresh();
    let state = State::node(&database.url(), "");
    key(&state, "-yd web1").fails_with("no node has joined it");
    run("backup", &state, &["/"]).fails_with("no node has joined it");
}

#[test]
fn folders_and_dot_files_among_a_masters_keys_are_not_listed_imported_or_removed() {
    let site = Site::new(Wire::ZeroMq, json!({"id": "m"}));
    let foreign =
        ["minions/.git/HEAD", "minions/.gitkeep", "minions/retired/old", "minions_pre/.x"];
    foreign.iter().for_each(|name| drop(site.state.write(format!("pki/{name}"), "kept")));
    let listed = json!({"minions": ["web1"], "minions_pre": [], "minions_rejected": [], "minions_denied": []});
    assert_eq!(site.key("-L --out=json").ok().out.parse::<serde_json::Value>().unwrap(), listed);
    let copy = State::empty();
    let imported = run("import", &copy, &[site.path("pki").to_str().unwrap()]).ok();
    assert_eq!(copy.keys(), ["accepted/web1"]);
    assert!(!imported.err.contains("pki/minions"), "{imported:?}");

    for flags in ["-yd .git,retired,.gitkeep", "-yr retired --include-accepted", "-yD"] {
        site.key(flags).ok();
    }
    assert!(!site.path("pki/minions/web1").exists());
    assert!(foreign.iter().all(|name| site.path(&format!("pki/{name}")).exists()));
    fs::create_dir(site.state.dir()).unwrap();
    run("fsck", &site.state, &[]).ok();
    site.state.write("pki/minions/.hidden", &Key::nth(1).public_pem);
    run("fsck", &site.state, &[]).fails_with("whose file name starts with a dot");
}
