//! What a restore does with all that was decided since the backup.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::backup::{backup, signer};
use super::{UNRULY, UNRULY_SHOWN, json, run};
use crate::front::mock::Site;
use crate::support::enrolment::{command, offer, token, tokens};
use crate::support::operator::{Ran, key, pem, start, state_with};
use crate::support::{Daemon, Key, Minion, State, Wire, saltgate, saved_forms, wait_until};

#[track_caller]
fn restore(state: &State, file: &Path, flags: &str) -> Value {
    let mut command = saltgate("restore", state);
    let ran = Ran::of(command.arg(file).args(["-y", "--json"]).args(flags.split_whitespace()));
    state.settle();
    json(ran.ok())
}

/// Each key that stays out, as `id why`.
fn kept_out(report: &Value) -> Vec<String> {
    let words = |key: &Value| [&key["id"], &key["why"]].map(|it| it.as_str().unwrap()).join(" ");
    report["kept_out"].as_array().unwrap().iter().map(words).collect()
}

fn audit(state: &State) -> Vec<Value> {
    command(state, "audit --json").ok().out.lines().map(|line| line.parse().unwrap()).collect()
}

fn revoke_token(state: &State, secret: &str) {
    command(state, &format!("token revoke {secret}")).ok();
}

#[test]
fn later_decisions_stand_and_only_damage_is_mended() {
    let accepted = [UNRULY, "by-hand", "rejected", "replaced", "torn", "untouched"];
    let state = state_with(&accepted.map(|id| ("accepted", id, 0)));
    state.put_key("pending", "waiting", pem(0));
    state.put_key("rejected", "pardoned", pem(0));
    drop(Daemon::start(&state));
    let file = backup(&state);
    key(&state, "-d a* -y").ok();
    key(&state, "-r rejected --include-accepted -y").ok();
    key(&state, "-a waiting,pardoned --include-rejected -y").ok();
    state.remove_key("accepted", "by-hand");
    for (id, text) in [("replaced", pem(1)), ("since", pem(1)), ("torn", &pem(0)[..200])] {
        if id != "since" {
            state.remove_key("accepted", id);
        }
        state.put_key("accepted", id, text);
    }
    // The deleted minion is back, and waits.
    state.put_key("pending", UNRULY, pem(0));
    let before = state.keys();

    let ran = Ran::answered(start(saltgate("restore", &state).arg(&file)), "n\n");
    ran.fails_with("nothing changed")
        .says(&format!("  {UNRULY_SHOWN} (accepted then, deleted at 20"));
    assert_eq!(
        json(run("restore", &state, &[&file, &"--json"]).fails_with("-y"))["restored"],
        false
    );
    assert_eq!(state.key_text("accepted", "torn").trim(), pem(0)[..200].trim());

    let report = restore(&state, &file, "");
    let out =
        [&format!("{UNRULY} deleted"), "by-hand deleted", "rejected rejected", "replaced replaced"];
    assert_eq!(kept_out(&report), out);
    assert_eq!(report["reversals"]["accepted_again"], json!(["torn"]));
    assert_eq!(state.keys(), before);
    let daemon = Daemon::start(&state);
    let gets_in = |id| Minion::new(id).sign_in(daemon.address).is_accepted();
    assert_eq!(accepted.map(gets_in), [false, false, false, false, true, true]);
}

#[test]
fn the_command_that_it_prints_undoes_a_deletion_of_all_keys() {
    let keys = [
        ("accepted", "db1", 0),
        ("accepted", "web1", 0),
        ("accepted", "web2", 0),
        ("rejected", "bad", 0),
    ];
    let state = state_with(&keys);
    drop(Daemon::start(&state));
    let (file, before) = (backup(&state), state.keys());
    key(&state, "-D -y").ok();
    state.put_key("pending", "web1", pem(1));
    state.put_key("accepted", "web2", pem(1));

    assert_eq!(restore(&state, &file, "--bring-back db*")["brought_back"], json!(["db1"]));
    assert_eq!(state.keys(), ["accepted/db1", "accepted/web2", "pending/web1"]);
    let ran = run("restore", &state, &[&file, &"-y"]).ok().says("stay out: 3");
    let printed = ran.out.lines().find_map(|line| line.trim().strip_prefix("saltgate ")).unwrap();
    let pasted = format!("{} {printed} -y", env!("CARGO_BIN_EXE_saltgate"));
    Ran::of(Command::new("sh").args(["-c", &pasted])).ok().says("name it in full");
    assert_eq!(state.keys(), before);
    let texts =
        || ["web1", "web2"].map(|id| state.key_text("accepted", id).trim() == pem(0).trim());
    assert_eq!(texts(), [true, false]);
    let line = audit(&state).into_iter().rfind(|line| line["id"] == "web1").unwrap();
    let told = json!([line["from"], line["to"], line["via"]]);
    assert_eq!(told, json!(["pending", "accepted", "saltgate restore --bring-back"]));

    // The key that gives way must not be able to read later jobs.
    let publish_key = |daemon: &Daemon| Minion::new("db1").sign_in(daemon.address).grant().aes;
    // Or the rotation for the deletions above would pass for it.
    state
        .database()
        .map(|database| database.sql("UPDATE saltgate.fleet SET rotation_owed = false"));
    let daemon = Daemon::start(&state);
    let (old, node) = (publish_key(&daemon), Some(daemon).filter(|_| state.database().is_some()));
    let report = restore(&state, &file, "--bring-back web2");
    assert_eq!(report["reversals"]["no_longer_accepted"], json!(["web2"]));
    assert_eq!(texts(), [true, true]);
    let daemon = node.unwrap_or_else(|| Daemon::start(&state));
    wait_until("a rotation", || publish_key(&daemon) != old);
}

#[test]
fn a_node_whose_folder_is_lost_gets_the_master_key_back() {
    let database = crate::support::Database::fresh();
    let state = State::node(&database.url(), "");
    drop(Daemon::start(&state));
    database.put_key("accepted", "web1", pem(0));
    let (file, signer) = (backup(&state), signer(&state));
    fs::remove_dir_all(state.dir()).unwrap();
    restore(&state, &file, &format!("--signed-by {signer}"));
    assert!(Minion::new("web1").sign_in(Daemon::start(&state).address).grant().token_returned);
}

crate::support::also_on_postgres![
    later_decisions_stand_and_only_damage_is_mended,
    the_command_that_it_prints_undoes_a_deletion_of_all_keys,
];

#[test]
fn a_key_folder_that_is_gone_is_mended_but_not_against_the_audit_log() {
    let ids = ["deleted", "kept", "rejected", "replaced"];
    let state = state_with(&ids.map(|id| ("accepted", id, 0)));
    let file = backup(&state);
    key(&state, "-d deleted,replaced -y").ok();
    key(&state, "-r rejected --include-accepted -y").ok();
    for id in ["replaced", "since", "unwanted"] {
        state.put_key("pending", id, pem(1));
    }
    key(&state, "-a replaced,since -y").ok();
    key(&state, "-r unwanted -y").ok();
    fs::remove_dir_all(state.path("state/keys")).unwrap();
    state.write(state.key_path("accepted", "kept").parent().unwrap(), "no folder");

    let report = restore(&state, &file, "");
    assert_eq!(kept_out(&report), ["deleted deleted", "rejected rejected", "replaced replaced"]);
    assert_eq!(report["lost"], json!(["replaced", "since"]));
    assert_eq!(state.keys(), ["accepted/kept", "rejected/rejected", "rejected/unwanted"]);
    run("fsck", &state, &[]).ok();

    // A damaged file may have been another key's.
    state.put_key("accepted", "replaced", "torn");
    restore(&state, &file, "");
    assert_eq!(state.key_text("accepted", "replaced"), "torn");
}

#[test]
fn so_is_one_whose_loss_the_daemon_has_logged() {
    let state = state_with(&[("accepted", "web1", 0), ("accepted", "by-hand", 1)]);
    let (file, daemon) = (backup(&state), Daemon::start(&state));
    state.remove_key("accepted", "by-hand");
    let folder = state.key_path("accepted", "web1").parent().unwrap().to_owned();
    fs::rename(folder, state.path("lost")).unwrap();
    let lines = || crate::history::key_lines(&state, "operators");
    crate::support::wait_until("the lines", || lines().len() == 2);
    drop(daemon);
    assert_eq!(kept_out(&restore(&state, &file, "")), ["by-hand deleted"]);
    assert_eq!(state.keys(), ["accepted/web1"]);
}

#[test]
fn over_the_same_folder_no_token_or_stub_is_revived_and_none_is_lost() {
    for loses_tokens in [false, true] {
        let state = state_with(&[]);
        state.write("state/minions_autosign/once", "");
        let [spent, revoked, unused] = [(); 3].map(|()| token(&state, ""));
        let (file, daemon) = (backup(&state), Daemon::start(&state));
        assert!(offer("joined", 0, &*spent).send_to(daemon.address).is_accepted());
        assert!(Minion::new("once").sign_in(daemon.address).is_accepted());
        drop(daemon);
        revoke_token(&state, &revoked);
        let newer = token(&state, "");
        if loses_tokens {
            for folder in ["state/tokens", "state/minions_autosign"] {
                fs::remove_dir_all(state.path(folder)).unwrap();
            }
        }

        restore(&state, &file, "--bring-back *");
        assert!(!state.path("state/minions_autosign/once").exists());
        let daemon = Daemon::start(&state);
        let joins = [("a", spent), ("b", revoked), ("c", unused), ("d", newer)];
        let joins =
            joins.map(|(id, secret)| offer(id, 1, secret).send_to(daemon.address).is_accepted());
        assert_eq!(joins, [false, false, true, !loses_tokens]);
    }
}

#[test]
fn the_rest_of_the_folder_stays_and_the_later_revocation_holds() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let mark = |digit: &str| state.path(format!("state/revoked/{}", digit.repeat(32)));
    let time = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
    let stamp =
        |digit, time| File::open(state.write(mark(digit), "")).unwrap().set_modified(time).unwrap();
    ["1", "2", "3"]
        .into_iter()
        .for_each(|digit| stamp(digit, time(199) + Duration::from_millis(5)));
    state.write("state/accepted.keys", "then");
    state.write("state/history/notes", "");
    let file = backup(&state);
    fs::remove_file(mark("1")).unwrap();
    [("2", 100), ("3", 300), ("4", 400)].into_iter().for_each(|(digit, at)| stamp(digit, time(at)));
    let names = [
        "accepted.keys",
        "returns.spool",
        "upstream.spool",
        "rule-files",
        "tls.crt",
        "keys/65/accepted/.keep",
    ];
    let paths = names.map(|name| state.write(state.dir().join(name), "now"));
    state.write("state/format", "");

    restore(&state, &file, "");
    assert_eq!(paths.map(|path| fs::read_to_string(path).unwrap()), ["now"; 6]);
    let times =
        ["1", "2", "3", "4"].map(|digit| mark(digit).metadata().unwrap().modified().unwrap());
    assert_eq!(times, [200, 200, 300, 400].map(time));
    key(&state, "-L").ok();
    state.write("state/format", "saltgate state 2\n");
    run("restore", &state, &[&file, &"-y"]).fails_with("a newer saltgate");
}

#[test]
fn a_damaged_master_key_is_mended_and_one_that_was_changed_stays() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (file, read) = (backup(&state), |name| fs::read_to_string(state.dir().join(name)).unwrap());
    let pair = || ["master.pem", "master.pub"].map(read);
    let original = pair();
    for name in ["master.pem", "master.pub"] {
        state.write(state.dir().join(name), "torn");
        let report = restore(&state, &file, "");
        assert_eq!((&report["master_files"], pair()), (&json!([name]), original.clone()));
        let kept = Path::new(report["kept_at"][0].as_str().unwrap()).join(name);
        assert_eq!(fs::read_to_string(kept).unwrap(), "torn");
    }
    state.write("state/master.pem", &Key::nth(1).private_pem);
    state.write("state/master.pub", pem(1));
    run("restore", &state, &[&file, &"-y"]).ok().says("--bring-back-master-key");
    assert_eq!(read("master.pub"), pem(1));
    assert_eq!(restore(&state, &file, "--bring-back-master-key")["changes_master_key"], true);
    assert_eq!(pair(), original);
}

#[test]
fn in_front_of_a_master_what_salt_key_did_stands_and_other_tools_files_stay() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    ["deleted", "folder", "rejected", "torn"].into_iter().for_each(|id| site.enrol(id));
    site.state.write("pki/minions_rejected/bad", pem(0));
    let mut rig = site.run("");
    rig.stop_daemon();
    rig.engine = None;
    rig.site.master.stop();
    let (site, state) = (&rig.site, &rig.site.state);
    let file = backup(state);
    let records =
        || ["salt-config", "accepted.keys"].map(|it| fs::read(state.dir().join(it)).unwrap());
    let before = records();

    // As salt-key does it while saltgate is stopped, so that no log tells of it.
    for id in ["deleted", "folder"] {
        fs::remove_file(site.path("pki/minions").join(id)).unwrap();
    }
    fs::remove_dir_all(site.path("pki/minions_rejected")).unwrap();
    let report = restore(state, &file, "");
    assert_eq!(kept_out(&report), ["deleted deleted", "folder deleted"]);
    fs::rename(site.path("pki/minions/rejected"), site.path("pki/minions_rejected/rejected"))
        .unwrap();
    state.write("pki/minions/torn", "");
    site.enrol("since");
    let foreign = [".git/HEAD", ".key_cache", "folder/notes"];
    let foreign = foreign.map(|name| state.write(site.path("pki/minions").join(name), "theirs"));

    state.configure("");
    let report = restore(state, &file, "");
    assert_eq!(kept_out(&report), ["deleted deleted", "folder deleted", "rejected rejected"]);
    let listing = || json(key(state, "-L --out=json").ok());
    assert_eq!(listing()["minions"], json!(["since", "torn", "web1"]));
    assert_eq!(listing()["minions_rejected"], json!(["bad", "rejected"]));
    assert_eq!(fs::read_to_string(site.path("pki/minions/torn")).unwrap(), pem(0));

    assert_eq!(kept_out(&restore(state, &file, "--bring-back *")), ["folder blocked"]);
    assert_eq!(listing()["minions"], json!(["deleted", "rejected", "since", "torn", "web1"]));
    assert_eq!(listing()["minions_rejected"], json!(["bad"]));
    assert_eq!(audit(state).last().unwrap()["via"], "saltgate restore --bring-back");
    assert!(foreign.iter().all(|path| path.exists()) && records() == before);
}

/// A store after its backup, in which keys and tokens were revoked.
struct Lost {
    state: State,
    file: std::path::PathBuf,
    signed_by: String,
    /// Spent, revoked and unused.
    tokens: [String; 3],
}

impl Lost {
    fn new() -> Self {
        let state = state_with(&[
            ("accepted", "deleted", 2),
            ("accepted", "kept", 0),
            ("accepted", "rejected", 0),
        ]);
        state.write("state/minions_autosign/once", "");
        state.write("state/minions_autosign/soon", "");
        let tokens = [(); 3].map(|()| token(&state, ""));
        let (file, daemon) = (backup(&state), Daemon::start(&state));
        assert!(offer("joined", 0, &*tokens[0]).send_to(daemon.address).is_accepted());
        assert!(Minion::new("once").sign_in(daemon.address).is_accepted());
        drop(daemon);
        revoke_token(&state, &tokens[1]);
        key(&state, "-d deleted -y").ok();
        key(&state, "-r rejected --include-accepted -y").ok();
        Self { signed_by: signer(&state), state, file, tokens }
    }

    fn restore(&self, state: &State, flags: &str) -> Ran {
        let mut command = saltgate("restore", state);
        Ran::of(
            command
                .arg(&self.file)
                .args(["--signed-by", &self.signed_by])
                .args(flags.split_whitespace()),
        )
    }

    fn with_log(&self, log: impl AsRef<[u8]>) -> String {
        format!("--audit-log {}", self.state.write("copy.jsonl", log).display())
    }

    fn log(&self) -> String {
        command(&self.state, "audit --json").ok().out
    }

    /// Whether each token, and then each stub, admits a new minion.
    fn admits(&self, state: &State) -> Vec<bool> {
        let daemon = Daemon::start(state);
        let secrets = self.tokens.iter().map(String::as_str).chain(["none"; 2]);
        let joins = |(id, secret)| offer(id, 1, secret).send_to(daemon.address).is_accepted();
        ["a", "b", "c", "once", "soon"].into_iter().zip(secrets).map(joins).collect()
    }
}

#[test]
fn a_new_folder_follows_the_later_audit_log() {
    let (lost, new) = (Lost::new(), State::empty());
    let log = lost.log();
    for (name, form) in saved_forms(&log) {
        let report =
            json(lost.restore(&new, &format!("--dry-run --json {}", lost.with_log(form))).ok());
        assert_eq!(kept_out(&report), ["deleted deleted", "rejected rejected"], "{name}");
        assert_eq!(report["audit_gap"], Value::Null, "{name}");
    }
    lost.restore(&new, &lost.with_log(&log)).ok().says("are lost, so their minions are new: 2");
    assert_eq!(new.keys(), ["accepted/kept", "rejected/rejected"]);
    assert!(command(&new, "audit --json").ok().out.starts_with(&log));
    assert_eq!(new.path("state/revoked").read_dir().unwrap().count(), 2);
    assert_eq!(lost.admits(&new), [false, false, true, false, true]);

    // The backup lacks this key, so nothing could keep the unused token from admitting it again.
    lost.state.put_key("accepted", "since", pem(3));
    key(&lost.state, "-d since -y").ok();
    let new = State::empty();
    lost.restore(&new, &lost.with_log(lost.log())).ok();
    assert_eq!(lost.admits(&new), [false; 5]);
}

#[test]
fn without_the_whole_later_log_a_new_folder_needs_a_yes_and_gets_no_token() {
    let (lost, new) = (Lost::new(), State::empty());
    let log = lost.log();
    lost.restore(&new, "").fails_with("nothing changed").says("give it with --audit-log");
    lost.restore(&new, &lost.with_log("")).fails_with("holds no line of an audit log");
    let end = log.lines().last().unwrap();
    lost.restore(&new, &lost.with_log(end)).fails_with("does not reach back to the backup");
    lost.restore(&new, &lost.with_log(&log[..log.len() - 9])).fails_with("is no audit line");
    assert!(!new.dir().exists());

    lost.restore(&new, "-y").ok().says("3 of the backup's stay out");
    assert_eq!(new.keys(), ["accepted/deleted", "accepted/kept", "accepted/rejected"]);
    fs::remove_dir_all(new.path("state/tokens")).unwrap();
    lost.restore(&new, "-y").ok();
    assert!(tokens(&new).is_empty());

    // The log turns up later.
    lost.restore(&new, &format!("-y {}", lost.with_log(&log))).ok();
    assert_eq!(new.keys(), ["accepted/kept", "rejected/rejected"]);
    assert_eq!(lost.admits(&new), [false; 5]);
}

#[test]
fn a_store_that_was_started_by_mistake_on_the_new_host_gives_way() {
    let lost = Lost::new();
    let new =
        state_with(&[("accepted", "kept", 1), ("accepted", "squatter", 1), ("rejected", "bad", 1)]);
    new.write("state/master.pem", &Key::nth(1).private_pem);
    new.write("state/master.pub", pem(1));
    let theirs = token(&new, "");
    let log = lost.with_log(lost.log());
    lost.restore(&new, &log).fails_with("nothing changed").says("The master key changes");
    lost.restore(&new, &format!("-y {log}")).ok().says("  squatter\n");
    assert_eq!(new.keys(), ["accepted/kept", "rejected/bad", "rejected/rejected"]);
    let daemon = Daemon::start(&new);
    assert!(Minion::new("kept").sign_in(daemon.address).grant().token_returned);
    assert!(!offer("x", 1, theirs).send_to(daemon.address).is_accepted());
}

#[test]
fn an_older_backup_revives_no_key_in_a_folder_that_started_from_a_newer_one() {
    let (state, new) = (state_with(&[("accepted", "web1", 0)]), State::empty());
    let older = backup(&state);
    state.remove_key("accepted", "web1");
    let flags = format!("--signed-by {}", signer(&state));
    restore(&new, &backup(&state), &flags);
    assert_eq!(kept_out(&restore(&new, &older, &flags)), ["web1 deleted"]);
}

/// Another state folder with the same content, as after a snapshot.
fn copy_of(state: &State) -> State {
    let copy = State::empty();
    assert!(
        Command::new("cp").arg("-a").args([state.dir(), copy.dir()]).status().unwrap().success()
    );
    copy
}

#[test]
fn a_store_that_is_older_than_the_backup_is_refused() {
    for (change, sign) in [
        ("key -d m0 -y", "still accepts the key of m0"),
        ("key -r m0 --include-accepted -y", "still accepts the key of m0"),
        ("key -a n0 -y", "does not know that n0 was accepted"),
        ("token revoke", "was used or revoked"),
    ] {
        let state = state_with(&[("accepted", "m0", 0), ("pending", "n0", 1)]);
        // Without its folder, the key would count as lost, and come back.
        fs::create_dir_all(state.key_path("accepted", "n0").parent().unwrap()).unwrap();
        let secret = token(&state, "");
        let (monday, snapshot, new) = (backup(&state), copy_of(&state), State::empty());
        let signer = signer(&state);
        restore(
            &new,
            &monday,
            &format!("--signed-by {signer} --audit-log {}", state.path("state/audit").display()),
        );
        command(&state, &change.replace("revoke", &format!("revoke {secret}"))).ok();
        let tuesday = backup(&state);
        for older in [snapshot, new] {
            run("restore", &older, &[&tuesday, &"-y", &"--signed-by", &signer])
                .fails_with("the store is older than the backup")
                .says(sign);
        }
        // A store that has only lost its log is fixed.
        fs::remove_dir_all(state.path("state/audit")).unwrap();
        assert!(kept_out(&restore(&state, &tuesday, "")).is_empty());
    }
}

#[test]
fn the_later_log_revokes_a_key_that_the_backup_lacks() {
    let state = state_with(&[("pending", "again", 0)]);
    let file = backup(&state);
    state.put_key("pending", "n0", pem(1));
    key(&state, "-A -y").ok();
    let copy = copy_of(&state);
    key(&state, "-D -y").ok();
    state.put_key("pending", "again", pem(0));
    key(&state, "-A -y").ok();
    let log = format!("--audit-log {}", state.path("state/audit").display());
    assert_eq!(restore(&copy, &file, &log)["reversals"]["no_longer_accepted"], json!(["n0"]));
    assert_eq!(copy.keys(), ["accepted/again"]);
}

/// How many audit lines tell of a change from outside.
fn outside_lines(state: &State) -> usize {
    audit(state).iter().filter(|line| line["by"] == "outside").count()
}

#[test]
fn a_key_that_is_damaged_inside_its_pem_while_the_daemon_runs_is_mended() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (file, daemon) = (backup(&state), Daemon::start(&state));
    let mut lines = Vec::from_iter(pem(0).lines());
    lines.remove(2);
    let torn = state.write("torn", lines.join("\n"));
    fs::rename(torn, state.key_path("accepted", "web1")).unwrap();
    wait_until("the line", || outside_lines(&state) == 1);
    drop(daemon);
    assert!(kept_out(&restore(&state, &file, "")).is_empty());
    assert_eq!(state.key_text("accepted", "web1").trim(), pem(0).trim());
}

#[test]
fn keys_that_went_with_their_folders_come_back_though_the_folders_were_made_again() {
    let keys = [("accepted", "web1", 0), ("accepted", "web2", 0), ("rejected", "bad", 1)];
    for is_running in [true, false] {
        let state = state_with(&keys);
        // Revoked keys are put on record only while there is a token.
        token(&state, "");
        let (before, files) =
            (state.keys(), keys.map(|(folder, id, _)| state.key_path(folder, id)));
        let (file, running) = (backup(&state), Some(Daemon::start(&state)).filter(|_| is_running));
        // As `rm -r` does it. The record of the revoked key shows that a look fell in between.
        files.iter().for_each(|file| fs::remove_file(file).unwrap());
        let has_looked = || state.path("state/revoked").read_dir().is_ok_and(|it| it.count() > 0);
        wait_until("a look", || !is_running || has_looked());
        for folder in files.iter().map(|file| file.parent().unwrap()) {
            fs::rename(folder, state.path("lost")).and_then(|()| fs::create_dir(folder)).unwrap();
        }
        let daemon = running.unwrap_or_else(|| Daemon::start(&state));
        assert!(!Minion::new("web1").sign_in(daemon.address).is_accepted());
        wait_until("the lines", || outside_lines(&state) == 3);
        drop(daemon);
        assert!(kept_out(&restore(&state, &file, "")).is_empty(), "{is_running}");
        assert_eq!(state.keys(), before);

        // Once it is fixed, a key that goes was deleted.
        state.remove_key("accepted", "web2");
        assert_eq!(kept_out(&restore(&state, &file, "")), ["web2 deleted"]);
    }
}

#[test]
fn in_front_of_a_master_a_lost_folder_comes_back_but_not_a_key_that_a_copy_leaves_out() {
    for is_copy in [false, true] {
        let site = Site::new(Wire::ZeroMq, json!({}));
        site.enrol("db1");
        let mut rig = site.run("");
        let (file, folder) = (backup(&rig.site.state), rig.site.path("pki/minions"));
        let new = rig.site.path("new");
        fs::create_dir(&new).unwrap();
        if is_copy {
            fs::copy(folder.join("web1"), new.join("web1")).unwrap();
        }
        let (here, swap) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
        rustix::fs::renameat_with(here, &new, here, &folder, swap).unwrap();
        wait_until("the lines", || outside_lines(&rig.site.state) > 0);
        rig.stop_daemon();
        rig.engine = None;
        rig.site.master.stop();
        let out = kept_out(&restore(&rig.site.state, &file, ""));
        assert_eq!(out, Vec::from_iter(is_copy.then_some("db1 deleted")));
        assert_eq!(folder.join("db1").exists(), !is_copy);
    }
}
