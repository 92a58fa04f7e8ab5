//! `saltgate store`, and backups of a database.

use std::fs::{self, File};
use std::time::{Duration, Instant, UNIX_EPOCH};

use saltgate_core::state::Placeholder;

use crate::support::enrolment::{command, offer, token};
use crate::support::operator::{
    Ran, assert_owned_by, give_away, key, start, state_with, until_prompt,
};
use crate::support::{Daemon, Database, Key, Minion, Reply, State, saltgate};

const ODD: &str = "it's \"é\" {a,b}";

/// A file store that has served, and a token with one of its two uses spent on a deleted key.
fn fleet() -> (State, String) {
    let state = state_with(&[("accepted", ODD, 0), ("rejected", "banned", 1)]);
    state.put_key("accepted", "reserved", Placeholder::Import.text());
    state.write("state/imported", [7; 64]);
    let (daemon, secret) = (Daemon::start(&state), token(&state, "--uses 2"));
    assert!(offer("gone", 0, &*secret).send_to(daemon.address).is_accepted());
    assert!(offer("web1", 0, token(&state, "")).send_to(daemon.address).is_accepted());
    assert_eq!(Minion::with_key("web1", Key::nth(1)).sign_in(daemon.address), Reply::Refused);
    assert_eq!(Minion::new("waiting").sign_in(daemon.address), Reply::Pending);
    key(&state, "-d gone -y").ok();
    command(&state, "minions").ok().says("127.0.0.1");
    (state, secret)
}

/// All that an operator can see.
fn everything(state: &State) -> [String; 4] {
    ["key -F", "token list --json", "audit --json", "minions --json"]
        .map(|words| command(state, words).ok().out)
}

fn store(state: &State, way: &str, database: &Database) -> Ran {
    command(state, &format!("store move-{way} --store {}", database.url()))
}

/// Neither the files nor the database is served from this folder.
#[track_caller]
fn assert_unserved(state: &State, database: &Database) {
    assert!(Daemon::refusal(state).contains("name that with --store"));
    state.name_store(database);
    assert!(Daemon::refusal(state).contains("saltgate store move-"));
    state.configure("");
}

#[test]
fn a_round_trip_loses_nothing() {
    let ((state, secret), database) = (fleet(), Database::fresh());
    let written = UNIX_EPOCH + Duration::from_micros(1_700_000_000_123_456);
    File::open(state.key_path("accepted", ODD)).unwrap().set_modified(written).unwrap();
    let (before, files, owner) = (everything(&state), state.keys(), give_away(&state.dir()));
    let counts = "Keys: 3 accepted, 1 pending, 1 rejected, 1 denied. Join tokens: 2.";
    store(&state, "in", &database).ok().says(counts);
    store(&state, "in", &database).ok().says("An earlier run");
    let kept = state.path("state/replaced").read_dir().unwrap().next().unwrap().unwrap().path();
    assert!(["keys", "tokens", "audit", "history"].iter().all(|name| kept.join(name).is_dir()));
    assert_eq!(state.keys(), [""; 0]);
    for words in ["key -L", "token list", "audit", "backup /dev/null/x"] {
        command(&state, words).fails_with("name that with --store");
    }
    state.name_store(&database);
    assert_eq!(everything(&state), before);
    command(&state, "policy test web1 --from ::1").ok();
    assert!(!command(&state, "fsck").out.contains("not one of saltgate's"));

    let (other, dump) = (State::new(""), database.sql("TABLE saltgate.keys; TABLE saltgate.fleet"));
    other.write("state/master.pub", &Key::master().public_pem);
    state.configure("");
    for state in [&state, &other] {
        store(state, "out", &database).ok().says(counts).says("its other nodes");
        assert_eq!((everything(state), state.keys()), (before.clone(), files.clone()));
        assert_eq!(
            state.key_path("accepted", ODD).metadata().unwrap().modified().unwrap(),
            written
        );
        assert_eq!(fs::read(state.path("state/imported")).unwrap(), [7; 64]);
        store(state, "out", &database).fails_with("keys of its own");
    }
    assert_eq!(database.sql("TABLE saltgate.keys; TABLE saltgate.fleet"), dump);
    assert_owned_by(&state.dir(), owner);
    command(&state, "fsck").ok();

    let (node, late) = (State::node(&database.url(), ""), State::node(&database.url(), ""));
    let serving = Daemon::start(&node);
    store(&late, "out", &database).fails_with("stop them first");
    drop(serving);
    for daemon in [&other, &node].map(Daemon::start) {
        let gets_in = |(id, key)| offer(id, key, &*secret).send_to(daemon.address).is_accepted();
        let ids = [(ODD, 0), ("reserved", 1), ("gone", 0), ("alias", 0), ("web2", 1), ("web3", 1)];
        assert_eq!(ids.map(gets_in), [true, false, false, false, true, false]);
    }
}

#[test]
fn a_use_that_a_crash_left_unspent_is_good_for_one_acceptance() {
    let (state, database) = (state_with(&[]), Database::fresh());
    let (daemon, secret) = (Daemon::start(&state), token(&state, "--uses 3"));
    let ids = ["accepted", "by-token", "by-hand"];
    assert!(ids.iter().all(|id| offer(id, 0, &*secret).send_to(daemon.address).is_accepted()));
    drop(daemon);
    let folder = state.path("state/tokens").read_dir().unwrap().next().unwrap().unwrap().path();
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some()).for_each(|path| fs::remove_file(path).unwrap());
    // As if the crash had come before they were accepted.
    key(&state, "-d by-* -y").ok();
    fs::remove_dir_all(state.path("state/revoked")).unwrap();
    store(&state, "in", &database).ok();

    state.name_store(&database);
    let daemon = Daemon::start(&state);
    let gets_in = |id| offer(id, 0, &*secret).send_to(daemon.address).is_accepted();
    assert_eq!(["by-token", "stranger"].map(gets_in), [true, false]);
    Minion::new("by-hand").sign_in(daemon.address);
    key(&state, "-a by-hand -y").ok();
    key(&state, "-D -y").ok();
    drop(daemon);
    let daemon = Daemon::start(&state);
    assert_eq!(
        ids.map(|id| offer(id, 0, &*secret).send_to(daemon.address).is_accepted()),
        [false; 3]
    );
}

#[test]
fn a_move_that_is_refused_leaves_both_stores_as_they_were() {
    let (state, database) = (state_with(&[("accepted", "web1", 0)]), Database::fresh());
    command(&state, "store move-in").fails_with("--store");
    store(&State::empty(), "in", &database).fails_with("is no state folder");
    store(&State::new(""), "out", &database).fails_with("holds no fleet");
    let daemon = Daemon::start(&state);
    for way in ["in", "out"] {
        store(&state, way, &database).fails_with("already serving");
    }
    drop(daemon);
    let twin = state.put_key("rejected", "web1", "no key");
    store(&state, "in", &database).fails_with("web1 is in two states");
    assert!(Daemon::refusal(&State::node(&database.url(), "")).contains("move into"));
    fs::remove_file(twin).unwrap();

    let stranger = state_with(&[]);
    stranger.write("state/master.pem", &Key::nth(1).private_pem);
    stranger.write("state/master.pub", &Key::nth(1).public_pem);
    store(&stranger, "in", &database).ok();
    store(&state, "in", &database).fails_with("another master key");
    store(&State::new(""), "out", &database).fails_with("another master key");

    let database = Database::fresh();
    store(&state_with(&[("pending", "db1", 0)]), "in", &database).ok();
    store(&state, "in", &database).fails_with("holds keys or tokens already");
    store(&state, "out", &database).fails_with("keys of its own");
    assert_eq!(state.listed_keys(), ["accepted/web1"]);
    assert_eq!(database.sql("SELECT id FROM saltgate.keys"), "db1");
}

#[test]
fn a_move_that_is_cut_short_is_not_served_and_is_finished_by_the_next() {
    let (state, database) = (fleet().0, Database::fresh());
    let before = everything(&state);
    command(&state, &format!("token list --store {}", database.url())).ok();
    database.sql(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON saltgate.keys
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()",
    );
    store(&state, "in", &database).fails_with("run it again");
    assert_unserved(&state, &database);
    store(&state, "out", &database).fails_with("keys of its own");
    database.sql("DROP FUNCTION fail CASCADE");

    // As after a kill between the commit and the last rename.
    let out = command(&state, &format!("store move-in --json --store {}", database.url())).ok().out;
    let kept = out.parse::<serde_json::Value>().unwrap()["kept_at"].as_str().unwrap().to_owned();
    let shard = state.key_path("accepted", "web1").ancestors().nth(2).unwrap().to_owned();
    fs::rename(format!("{kept}/keys/{}", shard.file_name().unwrap().display()), shard).unwrap();
    assert_unserved(&state, &database);
    store(&state, "in", &database).ok().says(&kept);
    assert_eq!(state.keys(), [""; 0]);

    database.sql("ALTER TABLE saltgate.audit RENAME TO away");
    store(&state, "out", &database).fails_with("run it again");
    assert_unserved(&state, &database);
    store(&state, "in", &database).fails_with("move-out` again");
    database.sql("ALTER TABLE saltgate.away RENAME TO audit");
    store(&state, "out", &database).ok();
    assert_eq!(everything(&state), before);
}

#[test]
#[ignore = "slow: run it with tests/run --full"]
fn a_move_may_be_killed_at_any_moment() {
    let state = fleet().0;
    (0..300)
        .for_each(|n| drop(state.put_key("accepted", &format!("m{n}"), &Key::nth(0).public_pem)));
    let (before, keys) = (everything(&state), state.listed_keys());
    let (mut lasts, mut unserved) = ([Duration::ZERO; 2], [0; 2]);
    for round in 0..=30 {
        let database = Database::fresh();
        command(&state, &format!("token list --store {}", database.url())).ok();
        for (n, way) in ["in", "out"].into_iter().enumerate() {
            let mut command = saltgate_store(&state, way, &database);
            let (started, mut moving) = (Instant::now(), start(&mut command));
            if round > 0 {
                std::thread::sleep(lasts[n] * round / 30);
                moving.kill().unwrap();
            }
            moving.wait().unwrap();
            lasts[n] = if round == 0 { started.elapsed() } else { lasts[n] };

            let is_marked = state.path("state/database").exists();
            if is_marked {
                state.name_store(&database);
            }
            match Daemon::try_start(&state, |_| {}).map(drop) {
                Ok(()) => assert_eq!(state.listed_keys(), keys),
                Err(_) => unserved[n] += 1,
            }
            state.configure("");
            if way == "in" || is_marked {
                store(&state, way, &database).ok();
            }
        }
        let after = everything(&state);
        assert_eq!([0, 1, 3].map(|n| &after[n]), [0, 1, 3].map(|n| &before[n]));
        // Each start has added a line.
        assert!(after[2].starts_with(&before[2]));
    }
    assert!(unserved[0] > 0 && unserved[1] > 0, "no kill came in mid-move: {unserved:?}");
}

fn saltgate_store(state: &State, way: &str, database: &Database) -> std::process::Command {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_saltgate"));
    command.args(["store", &format!("move-{way}"), "--store", &database.url(), "--state-dir"]);
    command.arg(state.dir()).arg("--config").arg(state.config_file());
    command
}

#[test]
fn a_backup_of_a_serving_node_restores_into_files_and_into_no_other_database() {
    let (state, database) = (fleet().0, Database::fresh());
    store(&state, "in", &database).ok();
    state.name_store(&database);
    let (daemon, file) = (Daemon::start(&state), state.path("all.tar.gz"));
    assert!(Minion::new(ODD).sign_in(daemon.address).is_accepted());
    let ran = Ran::of(saltgate("backup", &state).arg(&file)).ok().says("Join tokens: 2.");
    assert_eq!(ran.err, "");
    let before = everything(&state);
    drop(daemon);

    let log = state.write("audit.jsonl", command(&state, "audit --json").ok().out);
    let signer = crate::ops::backup::signer(&state);
    let restore = |state: &State| {
        let mut restore = saltgate("restore", state);
        Ran::of(restore.arg(&file).args(["-y", "--signed-by", &signer, "--audit-log"]).arg(&log))
    };
    let empty = Database::fresh();
    restore(&State::node(&empty.url(), "")).fails_with("restore the backup into a new folder");
    state.configure("");
    restore(&state).fails_with("name that with --store");
    let other = State::empty();
    restore(&other).ok();
    let after = everything(&other);
    assert_eq!([0, 1, 3].map(|n| &after[n]), [0, 1, 3].map(|n| &before[n]));
    assert!(after[2].starts_with(&before[2]));
    assert!(Minion::new(ODD).sign_in(Daemon::start(&other).address).is_accepted());
}

#[test]
fn a_mark_of_format_1_ties_a_folder_to_its_database() {
    let (state, database) = (state_with(&[]), Database::fresh());
    let mark = include_str!("../fixtures/database-1/database");
    for text in [mark.into(), format!("\u{feff}{}\r\n", mark.replace('\n', "\r\n"))] {
        state.write("state/database", text);
        key(&state, "-L").fails_with("are in postgres://saltgate@db.example:5432/saltgate;");
    }
    state.name_store(&database);
    key(&State::node(&database.url(), ""), "-L").ok();
    key(&state, "-L").fails_with("is not the database that this state folder joined");
    database
        .sql(&format!("UPDATE saltgate.fleet SET identity = '{}'", mark.lines().nth(1).unwrap()));
    key(&state, "-L").ok();
    state.write("state/database", mark.replace("database 1", "database 2"));
    key(&state, "-L").fails_with("from a newer saltgate");
}

#[test]
fn a_command_that_waited_at_its_prompt_through_a_move_says_that_it_failed() {
    let (state, database) = (state_with(&[("accepted", "web1", 0)]), Database::fresh());
    let waiting = until_prompt(saltgate("key", &state).args(["-d", "web1"]));
    // As a move leaves it that is killed just after its commit.
    state.write("state/database", format!("saltgate database 1\nany\n{}\n", database.name));
    Ran::answered(waiting, "y\n").fails_with("the keys have moved");
}

#[test]
fn a_database_that_is_emptied_and_used_again_gets_a_new_publish_key() {
    let (state, database) = (state_with(&[("accepted", "web1", 0)]), Database::fresh());
    let mut keys = Vec::new();
    for _ in 0..2 {
        store(&state, "in", &database).ok();
        let node = State::node(&database.url(), "");
        keys.push(Minion::new("web1").sign_in(Daemon::start(&node).address).grant().aes);
        store(&state, "out", &database).ok();
        database.sql("DELETE FROM saltgate.keys");
    }
    assert_ne!(keys[0], keys[1]);
}
