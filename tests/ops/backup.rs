use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::{Pid, Signal, kill_process};
use saltgate_core::state::{Disk, Folder};
use saltgate_core::store::{Action, Change, Store};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;
use serde_json::json;

use super::{UNRULY, json, run};
use crate::front::mock::{Rig, Site};
use crate::support::enrolment::{audit, command, offer, token, tokens};
use crate::support::operator::{
    Ran, assert_owned_by, give_away, key, pem, put_unusable_files, snapshot, start, state_with,
    until_prompt,
};
use crate::support::{
    Daemon, Key, Minion, Reply, State, Wire, saltgate, saved_forms, wait_for, wait_until,
};

#[track_caller]
pub(super) fn backup(state: &State) -> PathBuf {
    let file = state.path(format!("{:x}.tar.gz", rand::random::<u64>()));
    run("backup", state, &[&file]).ok();
    file
}

/// The fingerprint of the key that signs this state's backups.
#[track_caller]
pub fn signer(state: &State) -> String {
    let file = state.path(format!("{:x}.tar.gz", rand::random::<u64>()));
    json(run("backup", state, &[&file, &"--json"]).ok())["signed_by"].as_str().unwrap().into()
}

/// The names in a backup, as the system's tar reads them.
fn members(file: &Path) -> Vec<String> {
    Ran::of(Command::new("tar").arg("-tzf").arg(file)).ok().out.lines().map(Into::into).collect()
}

#[test]
fn a_backup_of_a_serving_daemon_brings_all_of_it_up_elsewhere() {
    let long = "é".repeat(127);
    let state =
        state_with(&[("accepted", UNRULY, 0), ("accepted", &long, 0), ("rejected", "r", 0)]);
    let made = UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    File::create(state.path("state/minions_autosign/soon")).unwrap().set_modified(made).unwrap();
    state.write("state/imported", [7; 32]);
    state.write("state/notes", "the operator's");
    let (daemon, secret) = (Daemon::start(&state), token(&state, "--uses 2"));
    assert!(offer("web1", 0, &*secret).send_to(daemon.address).is_accepted());
    assert_eq!(Minion::with_key("web1", Key::nth(1)).sign_in(daemon.address), Reply::Refused);
    assert_eq!(Minion::new("web9").sign_in(daemon.address), Reply::Pending);

    let file = state.path("all.tar.gz");
    run("backup", &state, &[&file]).ok().says("notes: not a file of saltgate's; left out");
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    run("backup", &state, &[&file]).fails_with("exists");
    let refusal = run("restore", &state, &[&file, &"-y"]).fails_with("already serving");
    assert!(!refusal.says("stop it, and run this command again").err.contains("--state-dir"));
    run("restore", &state, &[&file, &"--dry-run"]).ok().says("The backup is sound");

    let other = State::empty();
    fs::create_dir(other.dir()).unwrap();
    let owner = give_away(&other.dir());
    let log = state.path("state/audit");
    let ran =
        run("restore", &other, &[&file, &"--signed-by", &signer(&state), &"--audit-log", &log]);
    ran.ok().says("Join tokens: 1 live.");
    assert_owned_by(&other.dir(), owner);
    assert!(!run("fsck", &other, &[]).ok().out.contains("note"));
    assert_eq!((other.keys(), tokens(&other)), (state.keys(), tokens(&state)));
    assert_eq!(audit(&other, "admissions"), audit(&state, "admissions"));
    assert_eq!(audit(&other, "operators").last().unwrap()["event"], "restore");
    assert_eq!(fs::read(other.path("state/imported")).unwrap(), [7; 32]);
    assert_eq!(
        other.path("state/minions_autosign/soon").metadata().unwrap().modified().unwrap(),
        made
    );
    run("why", &other, &[&"web9"]).says("127.0.0.1");

    let daemon = Daemon::start(&other);
    assert!(Minion::new(&long).sign_in(daemon.address).grant().token_returned);
    let joins =
        ["web2", "web3"].map(|id| offer(id, 0, &*secret).send_to(daemon.address).is_accepted());
    assert_eq!(joins, [true, false]);
}

#[test]
fn no_key_is_lost_or_doubled_while_keys_change_state() {
    let state = State::in_memory("");
    let store = Store::in_files(Disk::create_state(&state.dir(), None).unwrap());
    // All in one shard, so that the backup and the writer meet.
    let ids = (0..).map(|number| format!("web{number}"));
    let ids = ids.filter(|id| state.key_path("", id).starts_with(state.path("state/keys/00")));
    let ids: Vec<_> = ids.take(60).map(|id| MinionId::stored(id.as_bytes()).unwrap()).collect();
    ids.iter().for_each(|id| drop(state.put_key("pending", id.as_str(), pem(0))));
    let (done, moves) = (AtomicBool::new(false), AtomicUsize::new(0));
    let shuffle = |id: &MinionId| {
        let seen = store.current(id).unwrap().unwrap();
        let to =
            if seen.folder == Folder::Pending { KeyState::Accepted } else { KeyState::Pending };
        store
            .apply(&[Change { id: id.clone(), action: Action::Move(seen, to) }])
            .remove(0)
            .unwrap();
        moves.fetch_add(1, Relaxed);
    };
    let taken: Vec<_> = std::thread::scope(|scope| {
        let turns = ids.iter().cycle().take(2_000_000).take_while(|_| !done.load(Relaxed));
        scope.spawn(|| turns.for_each(shuffle));
        wait_until("the first moves", || moves.load(Relaxed) > 60);
        let take = |number| {
            // The log of all those moves would only slow the test.
            let _ = fs::remove_file(state.path("state/audit/operators.jsonl"));
            let file = state.path(format!("{number}.tar.gz"));
            (Ran::of(saltgate("backup", &state).arg(&file)), file)
        };
        let taken = (0..30).map(take).collect();
        done.store(true, Relaxed);
        taken
    });
    for (ran, file) in taken {
        assert_eq!(ran.ok().err, "");
        assert_eq!(members(&file).iter().filter(|name| name.contains("/keys/")).count(), 60);
    }
}

#[test]
fn damage_is_named_and_its_ids_stay_reserved_but_a_bad_master_key_stops_a_backup() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let unusable = put_unusable_files(|id| state.key_path("accepted", id));
    state.write("state/history/history.db", "no database, though long enough to be taken for one");
    let file = state.path("damaged.tar.gz");
    run("backup", &state, &[&file])
        .ok()
        .says("fifo: not a regular")
        .says("the history is left out");

    state.write("state/master.pem", &Key::master().private_pem[..300]);
    let before = snapshot(&state.path(""));
    run("backup", &state, &[&state.path("none")]).fails_with("master.pem");
    assert_eq!(snapshot(&state.path("")), before);

    fs::remove_dir_all(state.path("state/keys")).unwrap();
    run("restore", &state, &[&file, &"-y"]).ok();
    let ran = run("fsck", &state, &[]).ok().says("Sound keys: 1.");
    ran.says(&format!("Reserved ids: {}.", unusable.len()));
}

#[test]
fn a_restore_that_was_cut_short_stops_the_daemon_until_it_is_run_again() {
    for is_moving_in in [false, true] {
        let state = state_with(&[("accepted", "web1", 0)]);
        let file = backup(&state);
        let marker = state.path("state/unfinished-restore");
        state.put_key("accepted", "since", pem(0));
        // As format 1 leaves it, before and after its first file has moved in.
        let half = marker.join(if is_moving_in { "new" } else { "old" });
        [&half, &marker.join("new")].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        if !is_moving_in {
            state.write("state/unfinished-restore/new/keys/c0/accepted/reserved", pem(0));
        }
        fs::rename(state.path("state/keys"), half.join("keys")).unwrap();
        assert!(Daemon::refusal(&state).contains("run `saltgate restore` again"));
        key(&state, "-L").fails_with("unfinished");

        run("restore", &state, &[&file, &"-y"]).ok();
        assert!(Minion::new("web1").sign_in(Daemon::start(&state).address).is_accepted());
        assert_eq!(state.keys(), ["accepted/since", "accepted/web1"]);
    }
}

#[test]
fn an_unfinished_restore_of_format_2_is_finished() {
    let state = state_with(&[("pending", "web1", 1), ("accepted", "since", 0)]);
    let (file, fixture) = (backup(&state), fixture("restore-2"));
    for path in snapshot(&fixture.join("unfinished-restore")).keys().filter(|it| it.is_file()) {
        state
            .write(state.dir().join(path.strip_prefix(&fixture).unwrap()), fs::read(path).unwrap());
    }
    fs::create_dir(state.path("state/unfinished-restore/aside")).unwrap();
    assert!(Daemon::refusal(&state).contains("run `saltgate restore` again"));
    let report = json(run("restore", &state, &[&file, &"-y", &"--json"]).ok());
    assert_eq!(state.keys(), ["accepted/since", "accepted/web1"]);
    assert!(
        Path::new(report["kept_at"][0].as_str().unwrap()).join("keys/65/pending/web1").exists()
    );
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

#[test]
fn in_front_of_a_master_its_key_folder_is_covered_and_it_must_be_stopped() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    fs::remove_file(site.path("pki/master.pem")).unwrap();
    symlink(site.path("pki/salt.pem"), site.path("pki/master.pem")).unwrap();
    let mut rig: Rig = site.run("");
    assert_eq!(Minion::new("web9").sign_in(rig.address()), Reply::Pending);
    let file = backup(&rig.site.state);
    rig.stop_daemon();
    run("restore", &rig.site.state, &[&file, &"-y"]).fails_with("the master is running");
    rig.engine = None;
    run("restore", &rig.site.state, &[&file, &"-y"]).fails_with("the master is running");
    rig.site.master.stop();

    let (site, alone) = (rig.site, state_with(&[]));
    run("restore", &alone, &[&file, &"-y"]).fails_with("give --salt-config");
    run("restore", &site.state, &[&backup(&alone), &"-y"]).fails_with("without --salt-config");

    // As on a new host, where the master's package has started it once.
    let signer = signer(&site.state);
    ["pki", "state"].iter().for_each(|it| fs::remove_dir_all(site.path(it)).unwrap());
    site.state.write("pki/master.pem", &Key::nth(1).private_pem);
    site.state.write("pki/master.pub", pem(1));
    site.state.write("pki/minions_pre/web1", pem(0));
    fs::create_dir(site.path("pki/minions")).unwrap();
    let ran = run("restore", &site.state, &[&file, &"--signed-by", &signer, &"-y"]);
    ran.ok().says("The master key changes").says("may have been deleted or rejected since");
    assert!(
        site.path("pki/minions_pre/web9").exists() && !site.path("pki/minions_pre/web1").exists()
    );
    site.state.configure("");
    key(&site.state, "-l accepted").ok().says("web1");
    assert!(Minion::new("web1").sign_in(site.run("").address()).grant().token_returned);
}

#[track_caller]
fn assert_holds_the_fixture(state: &State) {
    let keys =
        ["accepted/reserved", "accepted/web1", "denied/web1", "pending/waiting", "rejected/banned"];
    assert_eq!(state.keys(), keys);
    assert_eq!(tokens(state).len(), 1);
    assert_eq!(audit(state, "operators")[0]["event"], "token");
    run("fsck", state, &[]).ok();
    assert!(state.path("state/history/history.db").exists());
    for name in ["master.pem", "master.pub", "master_sign.pem", "imported"] {
        let [ours, theirs] = [state.dir(), fixture("state-1/state")];
        assert_eq!(fs::read(ours.join(name)).unwrap(), fs::read(theirs.join(name)).unwrap());
    }
}

#[test]
fn a_backup_of_format_1_is_restored_after_a_question_that_calls_it_unsigned() {
    let (state, file) = (State::empty(), fixture("backup-1/backup.tar.gz"));
    let ran = run("restore", &state, &[&file, &"--dry-run"]).ok().says("The backup is sound.");
    ran.says("Keys: 2 accepted, 1 pending, 1 rejected, 1 denied.");
    run("restore", &state, &[&file]).fails_with("nothing changed");
    assert!(!state.dir().exists());
    Ran::answered(start(saltgate("restore", &state).arg(&file)), "y\n").ok().says("is unsigned");
    assert_holds_the_fixture(&state);
    run("restore", &State::empty(), &[&file, &"-y", &"--json"]).ok().says("is unsigned");
}

#[test]
fn a_backup_of_format_2_is_restored_and_its_key_still_signs() {
    let read = |name: &str| fs::read_to_string(fixture("backup-2").join(name)).unwrap();
    let (file, finger) = (fixture("backup-2/backup.tar.gz"), read("signed-by.txt"));
    let state = State::empty();
    run("restore", &state, &[&file, &"--signed-by", &finger, &"-y"]).ok();
    assert_holds_the_fixture(&state);
    for (name, form) in saved_forms(&read("backup.key")) {
        state.write("state/backup.key", form);
        assert_eq!(signer(&state), finger.trim(), "{name}");
    }
    run("restore", &state, &[&file, &"--dry-run"]).ok();
}

#[test]
fn the_signing_key_is_private_and_in_no_backup_and_a_bad_one_stops_none() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (file, finger) = (state.path("first.tar.gz"), signer(&state));
    assert_eq!(run("backup", &state, &[&file]).ok().says(&finger).err, "");
    assert_eq!(state.path("state/backup.key").metadata().unwrap().mode() & 0o777, 0o600);
    assert!(!members(&file).iter().any(|name| name.contains("backup.key")));
    assert!(!run("fsck", &state, &[]).ok().out.contains("backup.key"));

    state.write("state/backup.key", "torn");
    let second = state.path("second.tar.gz");
    let report =
        json(run("backup", &state, &[&second, &"--json"]).ok().says("a key that is not kept"));
    run("restore", &state, &[&second, &"-y"]).fails_with("backup.key is damaged");
    run(
        "restore",
        &state,
        &[&second, &"-y", &"--signed-by", &report["signed_by"].as_str().unwrap()],
    )
    .ok();
}

/// The `age` program wrote the key, and encrypted `backup-2/backup.tar.gz` to it.
#[test]
fn a_backup_is_encrypted_to_age_recipients_by_flag_or_setting() {
    let (identity, state) =
        (fixture("backup-2/age-key.txt"), state_with(&[("accepted", "web1", 0)]));
    let text = fs::read_to_string(&identity).unwrap();
    let word = |start| text.split_whitespace().find(|word| word.starts_with(start)).unwrap();
    let (public, secret) = (word("age1"), word("AGE-SECRET"));
    let stranger = "age1csj0esnv9c37k9xf3aeza5gkx95xhueh9jhasrch5azeesrxlqxszdnkt3";
    let [by_flag, by_setting, not_ours] = ["a", "b", "c"].map(|name| state.path(name));
    run("backup", &state, &[&by_flag, &"--recipient", &stranger, &"--recipient", &public]).ok();
    run("backup", &state, &[&not_ours, &"--recipient", &stranger]).ok();
    let ran = run("backup", &state, &[&by_setting, &"--recipient", &secret]).fails_with("age1");
    assert!(!ran.err.contains(secret) && !by_setting.exists());
    state.configure(&format!("backup_recipients = ['{public}x']"));
    run("backup", &state, &[&by_setting]).fails_with("line 1: backup_recipients");
    state.configure(&format!("backup_recipients = ['{public}']"));
    run("backup", &state, &[&by_setting]).ok().says("encrypted");

    let check = |file: &Path, key: &Path| {
        run("restore", &state, &[&file, &"--dry-run", &"--identity", &key])
    };
    for file in [&by_flag, &by_setting] {
        assert!(fs::read(file).unwrap().starts_with(b"age-encryption.org/v1\n"));
        run("restore", &state, &[file, &"--dry-run"]).fails_with("give --identity");
        check(file, &identity).ok().says("1 accepted");
    }
    for (_, form) in saved_forms(&text) {
        check(&by_flag, &state.write("key", form)).ok();
    }
    check(&not_ours, &identity).fails_with("opens it");
    check(&by_flag, &state.write("key", public)).fails_with("line 1 is no age secret key");
    let whole = fs::read(&by_flag).unwrap();
    for length in [40, whole.len() / 2, whole.len() - 1] {
        check(&state.write("cut", &whole[..length]), &identity).fails_with("is not restored");
    }

    let (other, file) = (State::empty(), fixture("backup-2/backup.tar.gz.age"));
    let finger = fs::read_to_string(fixture("backup-2/signed-by.txt")).unwrap();
    run("restore", &other, &[&file, &"-y", &"--identity", &identity, &"--signed-by", &finger]).ok();
    assert_holds_the_fixture(&other);
}

/// The files under `root` that hold a private key, or that are a backup or a part of one.
fn secrets_under(root: &Path) -> Vec<PathBuf> {
    let is_secret = |bytes: Vec<u8>| {
        bytes.starts_with(b"\x1f\x8b") || String::from_utf8_lossy(&bytes).contains("PRIVATE KEY")
    };
    snapshot(root).into_keys().filter(|path| fs::read(path).is_ok_and(is_secret)).collect()
}

#[test]
fn what_a_killed_backup_or_export_leaves_is_swept_but_not_the_draft_of_a_running_one() {
    for (command, next) in [("backup", "export"), ("export", "backup")] {
        let (state, out) = (state_with(&[("accepted", "web1", 0)]), tempfile::tempdir().unwrap());
        let (site, other) = (Site::new(Wire::ZeroMq, json!({})), out.path().join("other"));
        let drafts = || {
            let names = out.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
            Vec::from_iter(names.filter(|path| path.join("lock").exists()))
        };
        // It waits for this lock half-way. If it gives up before it is stopped, it is run again.
        let shard = File::open(site.path("pki")).unwrap();
        shard.lock().unwrap();
        fs::create_dir(site.state.dir()).unwrap();
        let mut stopped = wait_for("a command that is stopped half-way", || {
            let mut child = start(saltgate(command, &site.state).arg(out.path().join("first")));
            wait_until("a draft", || !drafts().is_empty() || child.try_wait().unwrap().is_some());
            if child.try_wait().unwrap().is_none() {
                kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
                if !drafts().is_empty() {
                    return Some(child);
                }
                child.kill().unwrap();
            }
            child.wait().map(|_| None).unwrap()
        });
        let running = drafts();
        let ran = run(next, &state, &[&out.path().join("second")]);
        let after = drafts();
        stopped.kill().and_then(|()| stopped.wait()).unwrap();
        assert_eq!((ran.code, after), (0, running));

        // An earlier release locked nothing, so its drafts go by their age.
        let [old, young] =
            ["abc123", "def456"].map(|it| out.path().join(format!(".saltgate-backup-{it}")));
        for file in [&old, &young, &other] {
            let time = if *file == young { SystemTime::now() } else { UNIX_EPOCH };
            File::create(file).unwrap().set_modified(time).unwrap();
        }
        run(next, &state, &[&out.path().join("third")]).ok();
        assert_eq!(
            (drafts(), [old, young, other].map(|it| it.exists())),
            (vec![], [false, true, true])
        );
    }
}

#[test]
fn what_a_killed_restore_leaves_is_swept_but_not_the_files_of_a_running_one() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (file, staging) = (backup(&state), state.path("state/staging"));
    let sweepers: [&dyn Fn(); 3] = [
        &|| drop(backup(&state)),
        &|| drop(run("restore", &state, &[&file, &"--dry-run"]).ok()),
        &|| drop(Daemon::start(&state)),
    ];
    for sweep in sweepers {
        let mut asked = until_prompt(saltgate("restore", &state).arg(&file));
        sweepers[..2].iter().for_each(|sweep| sweep());
        asked.kill().and_then(|()| asked.wait()).unwrap();
        assert_eq!(secrets_under(&staging).len(), 1);
        sweep();
        assert_eq!(secrets_under(&staging), Vec::<PathBuf>::new());
    }
}

#[test]
fn what_is_revoked_while_the_question_is_open_stays_so() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (secret, file) = (token(&state, ""), backup(&state));
    let asked = until_prompt(saltgate("restore", &state).arg(&file));
    command(&state, &format!("token revoke {secret}")).ok();
    Ran::answered(asked, "y\n").ok();
    assert!(tokens(&state).is_empty());

    let asked = until_prompt(saltgate("restore", &state).arg(&file));
    key(&state, "-d web1 -y").ok();
    Ran::answered(asked, "y\n").fails_with("the keys changed meanwhile");
    assert!(state.keys().is_empty());
}

/// Moves a folder of the state to where only root can go, and leaves a link in its place.
fn swap_for_a_link(state: &State, folder: &Path) -> PathBuf {
    let private = state.path("private");
    fs::rename(folder, &private).unwrap();
    snapshot(&private).keys().for_each(|path| lchown(path, Some(0), Some(0)).unwrap());
    state.chmod(&private, 0o700);
    symlink(&private, folder).unwrap();
    private
}

#[test]
fn root_neither_reads_nor_writes_through_a_link_of_the_folders_owner() {
    let with_token = || {
        let state = state_with(&[("accepted", "web1", 0)]);
        token(&state, "");
        give_away(&state.dir());
        let file = backup(&state);
        (state, file)
    };
    let only_entry = |folder: PathBuf| folder.read_dir().unwrap().next().unwrap().unwrap().path();

    // Nothing behind the link is copied to where the owner can read it.
    let (state, file) = with_token();
    let secret = state.write(only_entry(state.path("state/tokens")).join("secret"), "root's");
    swap_for_a_link(&state, &state.path("state/tokens"));
    run("restore", &state, &[&file, &"-y"]).ok();
    assert!(!secret.exists());

    let (state, file) = with_token();
    let asked = until_prompt(saltgate("restore", &state).arg(&file));
    let private = swap_for_a_link(&state, &only_entry(state.path("state/staging")).join("new"));
    let before = snapshot(&private);
    Ran::answered(asked, "y\n").fails_with("has another owner");
    assert_eq!((snapshot(&private), state.keys()), (before, vec!["accepted/web1".into()]));
}
