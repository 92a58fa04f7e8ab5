//! `saltgate fsck`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::lchown;
use std::path::PathBuf;
use std::thread;

use crate::support::operator::{
    Ran, assert_owned_by, give_away, key, pem, put_unusable_files, snapshot, state_with,
};
use crate::support::{Daemon, Key, Minion, Reply, State, saltgate};

fn fsck(state: &State) -> Ran {
    Ran::of(&mut saltgate("fsck", state))
}

fn repair(state: &State) -> Ran {
    Ran::of(saltgate("fsck", state).arg("--repair"))
}

/// The inodes of everything under the state folder.
fn inodes(state: &State) -> Vec<u64> {
    snapshot(&state.dir()).into_values().map(|(_, inode, ..)| inode).collect()
}

/// Checks that a look changes nothing, and that a repair loses nothing and leaves a clean store.
#[track_caller]
fn found_and_repaired(state: &State, problems: usize) -> Ran {
    let (before, kept) = (snapshot(&state.dir()), inodes(state));
    let found = fsck(state).fails_with(&format!("Problems left: {problems}."));
    assert_eq!(found.out.matches("remedy: ").count(), problems);
    assert_eq!(snapshot(&state.dir()), before);
    repair(state).ok().says(&format!("Set aside: {problems}."));
    let after = inodes(state);
    assert!(kept.iter().all(|inode| after.contains(inode)));
    fsck(state).ok();
    found
}

fn quarantined(state: &State, path: &std::path::Path) -> PathBuf {
    let run = state.path("state/quarantine").read_dir().unwrap().next().unwrap().unwrap();
    run.path().join(path.strip_prefix(state.dir()).unwrap())
}

#[test]
fn a_served_store_is_clean() {
    let state = state_with(&[("accepted", "a", 0), ("denied", "a", 1), ("rejected", "b", 0)]);
    state.write("state/keys/.git/HEAD", "kept");
    let daemon = Daemon::start(&state);
    assert_eq!(Minion::new("new").sign_in(daemon.address), Reply::Pending);
    state.write(format!("state/staging/{:032x}", 1), "a write in hand");
    let summary = "Sound keys: 4. Reserved ids: 0. Set aside: 0. Problems left: 0.\n";
    assert_eq!(repair(&state).ok().out, summary);
    state.write("state/server.crt", "");
    repair(&state).ok().says("note: server.crt");
    assert!(!state.path("state/quarantine").exists());
}

#[test]
fn a_damaged_key_is_set_aside_and_its_id_stays_reserved_until_it_is_deleted() {
    for (folder, reply) in
        [("accepted", Reply::Pending), ("pending", Reply::Pending), ("rejected", Reply::Refused)]
    {
        let state = state_with(&[("accepted", "good", 0)]);
        state.configure("auto_accept = true");
        let ids = put_unusable_files(|id| state.key_path(folder, id));
        let daemon = Daemon::start(&state);
        let found = found_and_repaired(&state, ids.len());
        for id in ids {
            assert!(found.out.contains(&format!("/{folder}/{id}: ")), "{id}");
            assert_eq!(Minion::new(id).sign_in(daemon.address), reply, "{folder}/{id}");
        }
        let torn = quarantined(&state, &state.key_path(folder, "torn"));
        assert_eq!(fs::read_to_string(torn).unwrap(), pem(0)[..200]);
        Minion::new("good").sign_in(daemon.address).grant();

        fsck(&state).says("reserved: torn\n").says("`saltgate key --literal -d ID` releases it");
        key(&state, "--literal -d torn -y").ok();
        Minion::new("torn").sign_in(daemon.address).grant();
    }
}

#[test]
fn a_damaged_denied_record_reserves_nothing() {
    let state = state_with(&[]);
    let ids = put_unusable_files(|id| state.key_path("denied", id));
    found_and_repaired(&state, ids.len());
    assert_eq!(state.keys(), [""; 0]);
}

#[test]
fn an_id_in_several_states_keeps_the_one_that_counts() {
    let state = state_with(&[
        ("accepted", "a", 0),
        ("pending", "a", 1),
        ("accepted", "b", 0),
        ("pending", "b", 0),
        ("rejected", "b", 0),
    ]);
    key(&state, "-a a -y").says("the id is also accepted; run `saltgate fsck`");
    found_and_repaired(&state, 3).says("accepted/b: the id is also rejected");
    assert_eq!(state.keys(), ["accepted/a", "rejected/b"]);
    assert_eq!(state.key_text("accepted", "a"), pem(0));
}

#[test]
fn stray_entries_are_set_aside() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let folder = state.key_path("accepted", "web1").parent().unwrap().to_owned();
    state.write(folder.join("elsewhere"), pem(0));
    state.write(folder.join(OsStr::from_bytes(b"\xff\x1b")), pem(0));
    state.write(folder.with_extension("bak").join("web1"), pem(0));
    state.write("state/keys/README", "");
    state.write("state/staging/leftover", "");
    found_and_repaired(&state, 5)
        .says("elsewhere: in the wrong shard")
        .says(r"\xff\u{1b}: an impossible name")
        .says("accepted.bak: not one of")
        .says("keys/README: not a shard")
        .says("staging/leftover: ");
    assert_eq!(state.keys(), ["accepted/elsewhere", "accepted/web1"]);
    fsck(&state).says("reserved: elsewhere");
}

#[test]
fn a_file_in_place_of_a_folder_is_left_to_the_operator() {
    let state = state_with(&[]);
    let blocked = state.write(state.key_path("accepted", "web1").parent().unwrap(), "");
    repair(&state).fails_with("accepted: not a folder");
    assert!(blocked.is_file());
}

#[test]
fn damaged_master_files_are_named_and_never_touched() {
    type Damage = fn(&State);
    let cases: [(Damage, &str); 6] = [
        (|s| drop(s.write("state/master.pem", &Key::master().private_pem[..900])), "damaged"),
        (|s| drop(s.write("state/master.pub", pem(0))), "not the public half"),
        (|s| fs::remove_file(s.path("state/master.pem")).unwrap(), "master.pem: missing"),
        (|s| s.chmod("state/master.pem", 0o644), "chmod it to 640"),
        (|s| drop(s.write("state/master_sign.pem", "junk")), "master_sign.pem"),
        (|s| drop(s.write("state/master_pubkey_signature", "AAAA")), "does not match"),
    ];
    for (damage, problem) in cases {
        let state = state_with(&[("accepted", "web1", 0)]);
        state.write("state/master_sign.pub", pem(1));
        damage(&state);
        let before = snapshot(&state.dir());
        repair(&state).fails_with(problem).says("Problems left: 1.");
        assert_eq!(snapshot(&state.dir()), before);
    }
}

#[test]
fn repairs_are_made_as_the_owner_and_other_owners_are_named() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let ids = put_unusable_files(|id| state.key_path("accepted", id));
    let owner = give_away(&state.dir());
    found_and_repaired(&state, ids.len());
    assert_owned_by(&state.dir(), owner);
    for path in [state.key_path("accepted", "web1"), state.path("state/master.pem")] {
        lchown(path, Some(0), None).unwrap();
    }
    repair(&state).fails_with("web1: belongs to user 0").says("master.pem: belongs to user 0");
    assert_eq!(state.key_text("accepted", "web1"), pem(0));
}

#[test]
fn keys_that_move_meanwhile_are_not_taken_for_damage() {
    let ids: Vec<_> = (0..100).map(|number| format!("m{number}")).collect();
    let state = state_with(&ids.iter().map(|id| ("accepted", &**id, 0)).collect::<Vec<_>>());
    thread::scope(|scope| {
        scope.spawn(|| {
            for flag in ["-R", "-A"].repeat(5) {
                key(&state, &format!("{flag} --include-all -y")).ok();
            }
        });
        (0..20).for_each(|_| drop(repair(&state).ok().says("Set aside: 0.")));
    });
    assert_eq!(key(&state, "-l acc").out.lines().count(), 101);
}
