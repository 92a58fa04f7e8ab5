//! Whatever befalls the history's database, sign-ins go on.

use std::fs;

use rustix::fs::{CWD, FileType, Mode};
use saltgate::internal::history::{check_copy, copy_to};
use saltgate_core::state::Disk;

use super::{database, diagnoses, ids, json_of, run, why};
use crate::support::operator::{assert_owned_by, give_away, state_with};
use crate::support::{Daemon, Minion, Monitor, State};

const DATABASE: &str = "state/history/history.db";
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/history-1");

fn serving(state: &State) -> Daemon {
    let daemon = Daemon::start(state);
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
    daemon
}

#[test]
fn a_damaged_database_is_set_aside_and_a_deleted_one_is_made_again() {
    let state = state_with(&[("accepted", "web1", 0)]);
    state.write(DATABASE, "junk".repeat(2000));
    run("why", &state, &["web1"]).ok().says("warning: cannot read").says("is accepted");
    run("prune", &state, &["--unseen", "1s"]).fails_with("nothing is pruned");
    let daemon = serving(&state);
    assert_eq!(diagnoses(&why(&state, "web1")), ["signed_in"]);
    assert_eq!(state.path(format!("{DATABASE}.damaged")).metadata().unwrap().len(), 8000);

    fs::remove_dir_all(state.path("state/history")).unwrap();
    Minion::new("web2").sign_in(daemon.address);
    assert_eq!(why(&state, "web2")["sign_ins"][0]["outcome"], "pending");
}

#[test]
fn a_database_that_cannot_be_written_costs_only_history_and_is_left_alone() {
    type Spoil = fn(&State);
    let cases: [(&str, Spoil); 3] = [
        ("use a newer saltgate", |state| {
            database(state).pragma_update(None, "user_version", 2).unwrap()
        }),
        ("disk is full", |state| {
            let fail = "SELECT RAISE(ABORT, 'the disk is full')";
            let trigger =
                format!("CREATE TRIGGER full BEFORE UPDATE ON sightings BEGIN {fail}; END");
            database(state).execute_batch(&trigger).unwrap();
        }),
        ("not a regular file", |state| {
            fs::remove_file(state.path(DATABASE)).unwrap();
            rustix::fs::mknodat(CWD, state.path(DATABASE), FileType::Fifo, Mode::RWXU, 0).unwrap();
        }),
    ];
    for (cause, spoil) in cases {
        let state = state_with(&[("accepted", "web1", 0)]);
        state.configure(Monitor::SETTING);
        let first = serving(&state);
        why(&state, "web1");
        drop(first);
        spoil(&state);
        let daemon = serving(&state);
        run("why", &state, &["web1"]).ok();
        daemon.logged(&["cannot write the history", cause]);
        assert_eq!(daemon.monitor().scrape()["saltgate_history_dropped_total"], 1.0);
        assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
        assert!(!state.path(format!("{DATABASE}.damaged")).exists());
    }
}

#[test]
fn a_copy_made_while_serving_is_whole_and_a_torn_one_is_refused() {
    let (state, restored) = (state_with(&[("accepted", "web1", 0)]), state_with(&[]));
    let (disk, copy) = (Disk::open_state(&state.dir()).unwrap(), state.path("copy"));
    assert!(!copy_to(&disk, &copy).unwrap());
    let _daemon = serving(&state);
    why(&state, "web1");
    assert!(copy_to(&disk, &copy).unwrap());
    assert!(copy_to(&disk, &copy).is_err());
    check_copy(&copy).unwrap();
    let bytes = fs::read(&copy).unwrap();
    restored.write(DATABASE, &bytes);
    assert_eq!(why(&restored, "web1")["sign_ins"][0]["outcome"], "accepted");
    let scrambled = [&bytes[..4096], &vec![0xff; bytes.len() - 4096]].concat();
    for damaged in [&bytes[..bytes.len() / 2], &scrambled, b""] {
        assert!(check_copy(&state.write("damaged", damaged)).is_err());
    }
}

#[test]
fn root_leaves_every_file_to_the_folders_owner_and_fsck_knows_them() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let owner = give_away(&state.dir());
    let daemon = serving(&state);
    why(&state, "web1");
    assert_owned_by(&state.dir(), owner);
    drop(daemon);
    why(&state, "web1");
    assert_owned_by(&state.dir(), owner);
    assert!(!run("fsck", &state, &[]).ok().out.contains("history"));
}

#[test]
fn a_history_and_an_audit_log_of_format_1_open() {
    let state = state_with(&[]);
    for name in ["history/history.db", "audit/operators.jsonl", "audit/attempts.jsonl"] {
        state.write(format!("state/{name}"), fs::read(format!("{FIXTURE}/{name}")).unwrap());
    }
    state.put_key("accepted", "web1", fs::read(format!("{FIXTURE}/web1.pub")).unwrap());
    assert_eq!(
        ids(&json_of("minions", &state, &["--address", "127.0.0.1", "--transport", "tcp"])),
        ["web1"]
    );
    let _daemon = Daemon::start(&state);
    let answer = why(&state, "web1");
    assert_eq!([0, 1].map(|row| &answer["sign_ins"][row]["outcome"]), ["denied", "pending"]);
    let log = run("audit", &state, &["web1"]).ok().says("from=pending to=accepted");
    assert_eq!(log.out.lines().count(), 3);
}
