//! `saltgate import`: the minions' keys, second runs, and runs that are cut short.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use crate::support::operator::{
    Ran, assert_owned_by, give_away, key, pem, put_unusable_files, snapshot, state_with,
};
use crate::support::{Daemon, Key, Minion, Reply, State, saltgate};

/// A Salt master's key folder at `pki`, with the shared master key, and no state folder yet.
pub fn salt_master(keys: &[(&str, usize)]) -> State {
    let state = State::empty();
    state.write("pki/master.pem", &Key::master().private_pem);
    state.write("pki/master.pub", &Key::master().public_pem);
    for &(path, index) in keys {
        state.write(format!("pki/{path}"), pem(index));
    }
    state
}

pub fn import(state: &State) -> Ran {
    Ran::of(saltgate("import", state).arg(state.path("pki")))
}

fn in_every_state() -> State {
    salt_master(&[
        ("minions/web1", 0),
        ("minions/.key_cache", 0),
        ("minions_pre/new1", 0),
        ("minions_rejected/bad", 0),
        ("minions_denied/web1", 1),
    ])
}

const EVERY_STATE: [&str; 4] = ["accepted/web1", "denied/web1", "pending/new1", "rejected/bad"];

#[test]
fn minions_notice_nothing_and_the_source_is_left_as_it_is() {
    let state = in_every_state();
    let source = snapshot(&state.path("pki"));
    let ran = import(&state).ok().says("1 accepted, 1 pending, 1 rejected, 1 denied");
    assert_eq!(ran.err, "");
    assert_eq!(state.keys(), EVERY_STATE);
    assert_eq!(snapshot(&state.path("pki")), source);
    let daemon = Daemon::start(&state);
    assert_eq!(Minion::new("web1").sign_in(daemon.address).grant().pub_sig, None);
    assert_eq!(Minion::new("new1").sign_in(daemon.address), Reply::Pending);
    assert_eq!(Minion::new("bad").sign_in(daemon.address), Reply::Refused);
}

#[test]
fn a_second_run_changes_nothing_and_undoes_nothing() {
    let state = in_every_state();
    import(&state).ok();
    let before = snapshot(&state.dir());
    import(&state).ok().says("Already there: 3.");
    assert_eq!(snapshot(&state.dir()), before);

    for flags in ["-d web1 -y", "-r new1 -y", "-a bad --include-rejected -y"] {
        key(&state, flags).ok();
    }
    let before = snapshot(&state.dir());
    import(&state).ok().says("stay as they are there: 3 (bad, new1, web1)");
    assert_eq!(snapshot(&state.dir()), before);
}

#[test]
fn a_later_run_adds_new_minions_beside_a_running_daemon() {
    let state = in_every_state();
    import(&state).ok();
    let daemon = Daemon::start(&state);
    state.write("pki/minions/web2", pem(0));
    import(&state).ok().says("1 accepted, 0 pending");
    Minion::new("web2").sign_in(daemon.address).grant();
}

#[test]
fn an_id_in_several_folders_gets_one_state() {
    let state = salt_master(&[
        ("minions/a", 0),
        ("minions_rejected/a", 0),
        ("minions/b", 0),
        ("minions_pre/b", 1),
        ("minions/c", 0),
        ("minions_pre/c", 1),
        ("minions_denied/c", 2),
    ]);
    import(&state)
        .ok()
        .says("c: the id is also accepted, which counts; this other key is left out");
    assert_eq!(state.keys(), ["accepted/b", "accepted/c", "denied/b", "denied/c", "rejected/a"]);
    for (folder, id, index) in [("accepted", "b", 0), ("denied", "b", 1), ("denied", "c", 2)] {
        assert_eq!(state.key_text(folder, id), pem(index));
    }
}

#[test]
fn an_unusable_file_is_named_and_nobody_can_claim_its_id() {
    for (folder, reply) in [
        ("minions", Reply::Pending),
        ("minions_pre", Reply::Pending),
        ("minions_rejected", Reply::Refused),
    ] {
        let state = salt_master(&[("minions/good", 0)]);
        state.configure("auto_accept = true");
        let ids = put_unusable_files(|id| state.path(format!("pki/{folder}/{id}")));
        let ran = import(&state).ok().says("Reserved without a usable key: 8");
        let daemon = Daemon::start(&state);
        for id in ids.into_iter().filter(|&id| id != "folder") {
            assert!(ran.err.contains(&format!("{folder}/{id}: ")), "{id}: {}", ran.err);
            assert_eq!(Minion::new(id).sign_in(daemon.address), reply, "{folder}/{id}");
        }
        Minion::new("good").sign_in(daemon.address).grant();
        Ran::of(&mut saltgate("fsck", &state)).ok().says("reserved: torn");
    }
}

#[test]
fn a_mended_file_fills_its_reservation() {
    let state = salt_master(&[]);
    state.write("pki/minions/web1", "");
    import(&state).ok();
    state.write("pki/minions/web1", pem(0));
    import(&state).ok().says("1 accepted");
    assert_eq!(state.key_text("accepted", "web1"), pem(0));
}

#[test]
fn odd_names_are_escaped_and_can_be_deleted() {
    let state = salt_master(&[("minions/a\nb", 0), ("minions/.dot", 0), ("minions/c\\d", 0)]);
    state.write("pki/minions/\x1b[2J", "junk");
    state.write(OsStr::from_bytes(b"pki/minions/\xff\xfe"), pem(0));
    let ran = import(&state).ok().says(r"\xff\xfe: the id is not UTF-8").says(r"c\\d: ");
    assert!(!ran.says(r"\u{1b}[2J: ").err.contains('\x1b'));
    assert_eq!(key(&state, "-l acc").out, "Accepted Keys:\n\\u{1b}[2J\na\\nb\n");
    key(&state, r"-d a\nb -y").ok();
    assert_eq!(state.keys(), ["accepted/\x1b[2J"]);
}

#[test]
fn a_folder_that_cannot_be_listed_stops_the_import() {
    let state = salt_master(&[("minions/web1", 0)]);
    std::os::unix::fs::symlink("unmounted", state.path("pki/minions_rejected")).unwrap();
    import(&state).fails_with("minions_rejected");
    assert!(!state.dir().exists());
}

#[test]
fn a_half_imported_folder_does_not_serve_until_the_import_is_finished() {
    let state = salt_master(&[]);
    fs::create_dir(state.path("pki/minions")).unwrap();
    for number in 0..2100 {
        fs::write(state.path(format!("pki/minions/m{number}")), pem(0)).unwrap();
    }
    // This id comes last, after a whole group is on disk, and its denied key cannot be stored.
    state.write("pki/minions_pre/zz", pem(0));
    let obstacle = state.key_path("denied", "zz");
    state.write("pki/minions_denied/zz", pem(1));
    state.write(obstacle.parent().unwrap(), "not a folder");
    import(&state).fails_with("run it again");
    assert!(!state.keys().is_empty() && !state.path("state/master.pem").exists());
    assert!(Daemon::refusal(&state).contains("run `saltgate import` again"));
    Ran::of(&mut saltgate("fsck", &state)).fails_with("an import was cut short");

    let other = salt_master(&[("minions/intruder", 0)]);
    other.write("pki/master.pem", &Key::nth(1).private_pem);
    other.write("pki/master.pub", pem(1));
    Ran::of(saltgate("import", &state).arg(other.path("pki"))).fails_with("another master key");

    fs::remove_file(obstacle.parent().unwrap()).unwrap();
    import(&state).ok();
    assert_eq!(state.keys().len(), 2102);
    Minion::new("m999").sign_in(Daemon::start(&state).address).grant();
}

#[test]
fn autosign_stubs_keep_their_age_and_are_spent_once() {
    let state = salt_master(&[("minions_autosign/fresh", 0), ("minions_autosign/old", 0)]);
    let old = fs::File::open(state.path("pki/minions_autosign/old")).unwrap();
    old.set_modified(SystemTime::now() - Duration::from_secs(3 * 3600)).unwrap();
    import(&state).ok().says("with their age: 2");
    let daemon = Daemon::start(&state);
    assert_eq!(Minion::new("old").sign_in(daemon.address), Reply::Pending);
    Minion::new("fresh").sign_in(daemon.address).grant();
    key(&state, "-d fresh -y").ok();
    import(&state).ok();
    assert_eq!(Minion::new("fresh").sign_in(daemon.address), Reply::Pending);
}

#[test]
fn the_state_folder_must_be_outside_the_source() {
    let state = state_with(&[]);
    Ran::of(saltgate("import", &state).arg(state.dir())).fails_with("must be outside");
    state.write("master.pem", &Key::master().private_pem);
    Ran::of(saltgate("import", &state).arg(state.path(""))).fails_with("must be outside");
}

#[test]
fn imported_files_belong_to_the_stores_owner() {
    let state = in_every_state();
    state.write("pki/minions_autosign/soon", "");
    fs::create_dir(state.dir()).unwrap();
    let owner = give_away(&state.dir());
    import(&state).ok();
    assert_eq!(state.keys(), EVERY_STATE);
    assert_owned_by(&state.dir(), owner);
}

crate::support::also_on_postgres![
    minions_notice_nothing_and_the_source_is_left_as_it_is,
    a_second_run_changes_nothing_and_undoes_nothing,
    a_later_run_adds_new_minions_beside_a_running_daemon,
    an_id_in_several_folders_gets_one_state,
    a_mended_file_fills_its_reservation,
];
