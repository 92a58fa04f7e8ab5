use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use saltgate::internal::MinionId;
use saltgate::internal::policy::KeyState;
use saltgate::internal::store::{Action, Change, Disk, Folder, Store};
use serde_json::json;

use super::{UNRULY, UNRULY_SHOWN, json, run};
use crate::front::mock::{Rig, Site};
use crate::support::enrolment::{audit, command, offer, token, tokens};
use crate::support::operator::{
    Ran, assert_owned_by, give_away_if_root, key, pem, put_unusable_files, snapshot, start,
    state_with, until_prompt,
};
use crate::support::{Daemon, Key, Minion, Reply, State, Wire, saltgate, wait_until};

#[track_caller]
pub(super) fn backup(state: &State) -> PathBuf {
    let file = state.path(format!("{:x}.tar.gz", rand::random::<u64>()));
    run("backup", state, &[&file]).ok();
    file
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
    run("restore", &state, &[&file, &"-y"]).fails_with("already serving");
    run("restore", &state, &[&file, &"--dry-run"]).ok().says("The backup is sound");

    let other = State::empty();
    fs::create_dir(other.dir()).unwrap();
    let owner = give_away_if_root(&other.dir());
    let ran = run("restore", &other, &[&file]).ok().says("revoke them before you start");
    ran.says("1 live. Any that were spent or revoked since then work again");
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
    let store = Store::new(Disk::create_state(&state.dir(), None).unwrap());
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
fn a_restore_says_what_it_takes_back_revives_no_token_and_keeps_the_old_state() {
    let state = state_with(&[("accepted", UNRULY, 0), ("pending", "bad", 0)]);
    state.write("state/minions_autosign/once", "");
    state.write("state/tls.crt", "the operator's");
    let [spent, revoked, unused] = [(); 3].map(|()| token(&state, ""));
    let (file, names) = (backup(&state), tokens(&state));

    let daemon = Daemon::start(&state);
    assert!(offer("joined", 0, &*spent).send_to(daemon.address).is_accepted());
    assert!(Minion::new("once").sign_in(daemon.address).is_accepted());
    command(&state, &format!("token revoke {}", names[1]["name"].as_str().unwrap())).ok();
    key(&state, "-d a* -y").ok();
    key(&state, "-r bad -y").ok();
    drop(daemon);
    let before = state.keys();

    let asked = start(saltgate("restore", &state).arg(&file));
    Ran::answered(asked, "n\n").fails_with("nothing changed").says(&format!("  {UNRULY_SHOWN}\n"));
    assert_eq!(
        json(run("restore", &state, &[&file, &"--json"]).fails_with("-y"))["restored"],
        false
    );
    assert_eq!(state.keys(), before);

    let report = json(run("restore", &state, &[&file, &"--json", &"-y"]).ok());
    let reversals = json!({
        "accepted_again": [UNRULY], "no_longer_accepted": ["joined", "once"], "no_longer_rejected": ["bad"],
    });
    assert_eq!((&report["reversals"], &report["withheld_tokens"]), (&reversals, &json!(1)));
    assert_eq!(report["live_tokens"], json!([names[2]["name"]]));
    assert_eq!(state.keys(), [&format!("accepted/{UNRULY}"), "pending/bad"]);
    assert!(state.path("state/tls.crt").exists());
    let lines = audit(&state, "operators");
    let moved = |id| {
        lines.iter().rfind(|line| line["id"] == id).map(|line| json!([line["from"], line["to"]]))
    };
    assert_eq!(moved("bad"), Some(json!(["rejected", "pending"])));
    assert_eq!(moved(UNRULY), Some(json!([null, "accepted"])));
    let daemon = Daemon::start(&state);
    let joins = [("x", spent), ("y", revoked), ("z", unused), ("once", "none".into())];
    let joins =
        joins.map(|(id, secret)| offer(id, 1, secret).send_to(daemon.address).is_accepted());
    assert_eq!(joins, [false, false, true, false]);

    let old = State::empty();
    fs::rename(report["kept_at"][0].as_str().unwrap(), old.dir()).unwrap();
    assert_eq!(old.keys(), before);
    assert!(Minion::new("joined").sign_in(Daemon::start(&old).address).grant().token_returned);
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
        let half = marker.join(if is_moving_in { "new" } else { "old" });
        [&half, &marker.join("new")].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        state.put_key("accepted", "since", pem(0));
        fs::rename(state.path("state/keys"), half.join("keys")).unwrap();
        assert!(Daemon::refusal(&state).contains("run `saltgate restore` again"));
        key(&state, "-L").fails_with("unfinished");

        run("restore", &state, &[&file, &"-y"]).ok();
        assert!(Minion::new("web1").sign_in(Daemon::start(&state).address).is_accepted());
        assert!(snapshot(&state.path("state/replaced")).keys().any(|path| path.ends_with("since")));
    }
}

#[test]
fn before_a_master_its_key_folder_is_covered_and_it_must_be_stopped() {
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
    fs::rename(site.path("pki/minions/web1"), site.path("pki/minions/web2")).unwrap();
    let report = json(run("restore", &site.state, &[&file, &"-y", &"--json"]).ok());
    assert_eq!(report["reversals"]["accepted_again"], json!(["web1"]));
    assert!(Path::new(report["kept_at"][0].as_str().unwrap()).join("minions/web2").exists());
    assert!(!site.path("pki/minions/web2").exists() && site.path("pki/minions_pre/web9").exists());

    // As on a new host.
    ["pki", "state"].iter().for_each(|it| fs::remove_dir_all(site.path(it)).unwrap());
    run("restore", &site.state, &[&file]).ok();
    assert!(Minion::new("web1").sign_in(site.run("").address()).grant().token_returned);
}

#[test]
fn a_backup_of_format_1_is_restored() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let state = State::empty();
    run("restore", &state, &[&fixtures.join("backup-1/backup.tar.gz")]).ok();
    let keys =
        ["accepted/reserved", "accepted/web1", "denied/web1", "pending/waiting", "rejected/banned"];
    assert_eq!(state.keys(), keys);
    assert_eq!(tokens(&state).len(), 1);
    assert_eq!(audit(&state, "operators")[0]["event"], "token");
    run("fsck", &state, &[]).ok();
    assert!(state.path("state/history/history.db").exists());
    for name in ["master.pem", "master.pub", "master_sign.pem", "imported"] {
        let [ours, theirs] = [state.dir(), fixtures.join("state-1/state")];
        assert_eq!(fs::read(ours.join(name)).unwrap(), fs::read(theirs.join(name)).unwrap());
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
    if !rustix::process::geteuid().is_root() {
        return eprintln!("only root can do more than the folder's owner, so nothing is checked");
    }
    let with_token = || {
        let state = state_with(&[("accepted", "web1", 0)]);
        token(&state, "");
        give_away_if_root(&state.dir());
        let file = backup(&state);
        (state, file)
    };
    let only_entry = |folder: PathBuf| folder.read_dir().unwrap().next().unwrap().unwrap().path();

    // A restore carries over the files that a token has gained since the backup.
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
