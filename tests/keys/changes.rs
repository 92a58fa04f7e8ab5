//! What `saltgate key` does to the store and to a running daemon.

use std::io;
use std::process::Child;
use std::sync::Arc;

use saltgate_core::state::{Disk, Folder, Step};
use saltgate_core::store::{OperatorPlan, Selection, Store, Verb};

use crate::support::operator::{
    Ran, assert_owned_by, fingerprint, give_away, key, pem, state_with, until_prompt,
};
use crate::support::{Daemon, Key, Minion, Reply, State, saltgate, wait_until};

/// `web1` was re-imaged: its old key is accepted, and its new one denied.
fn re_imaged() -> State {
    state_with(&[("accepted", "web1", 0), ("denied", "web1", 1)])
}

fn rotation_was_asked(state: &State) -> bool {
    Disk::open_state(&state.dir())
        .unwrap()
        .take_rotation_request()
        .unwrap()
        .is_some_and(|told| told.rotate)
}

fn at_prompt(state: &State, flags: &[&str]) -> Child {
    until_prompt(saltgate("key", state).args(flags))
}

#[test]
fn a_change_holds_as_soon_as_the_command_returns() {
    let state = State::new("");
    let (daemon, minion) = (Daemon::start(&state), Minion::new("web1"));
    assert_eq!(minion.sign_in(daemon.address), Reply::Pending);
    key(&state, "-a web1 -y").ok();
    minion.sign_in(daemon.address).grant();
    key(&state, "-r web1 --include-accepted -y").ok();
    assert_eq!(minion.sign_in(daemon.address), Reply::Refused);
    key(&state, "-d web1 -y").ok();
    assert_eq!(minion.sign_in(daemon.address), Reply::Pending);
}

#[test]
fn a_denied_key_replaces_the_accepted_one_and_the_publish_key_changes() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let daemon = Daemon::start(&state);
    let (old, new) = (Minion::new("web1"), Minion::with_key("web1", Key::nth(1)));
    let aes = old.sign_in(daemon.address).grant().aes;
    assert_eq!(new.sign_in(daemon.address), Reply::Refused);
    let flags = format!("-a web1 --include-denied -y --with-finger {}", fingerprint(pem(1)));
    key(&state, &flags).ok().says("takes the place of its accepted key");
    assert_eq!(state.keys(), ["accepted/web1"]);
    wait_until("a rotation", || new.sign_in(daemon.address).grant().aes != aes);
    assert_eq!(old.sign_in(daemon.address), Reply::Refused);
}

#[test]
fn a_fingerprint_alone_gives_its_holder_no_other_id() {
    let keys = [
        ("accepted", "db1", 0),
        ("denied", "db1", 1),
        ("pending", "db2", 1),
        ("pending", "web9", 1),
    ];
    let (state, finger) = (state_with(&keys), fingerprint(pem(1)));
    let before = state.keys();
    key(&state, &format!("-yA --with-finger {finger}")).fails_with("2 ids offer the key");
    key(&state, &format!("-ya db1* --include-denied --with-finger {finger}")).says("left alone");
    assert_eq!(state.keys(), before);
    key(&state, &format!("-ya web* --with-finger {finger}")).ok().says("web9 accepted");
}

#[test]
fn a_fingerprint_picks_one_of_an_ids_keys() {
    let state = re_imaged();
    for flags in ["-d web1", "-a web1 --include-denied"] {
        let flags = format!("{flags} -y --with-finger {}", fingerprint(pem(2)));
        key(&state, &flags).ok().says("does not match");
    }
    key(&state, &format!("-d web1 -y --with-finger {}", fingerprint(pem(1)).to_uppercase())).ok();
    assert_eq!(state.keys(), ["accepted/web1"]);
    assert!(!rotation_was_asked(&state));
}

#[test]
fn a_denied_key_displaces_another_only_when_the_flags_ask_for_it() {
    // The id's state, the flags, then its state, its key, and whether the denied record stays.
    for (before, flags, after, index, record_stays) in [
        ("accepted", "-A", "accepted", 0, true),
        ("accepted", "-a web*", "accepted", 0, true),
        ("accepted", "-a web1", "accepted", 1, false),
        ("accepted", "-r web1", "accepted", 0, true),
        ("accepted", "-r web1 --include-accepted", "rejected", 0, false),
        ("pending", "-A", "accepted", 0, true),
        ("pending", "-a web1", "accepted", 1, false),
        ("pending", "-R", "rejected", 0, false),
        ("rejected", "-a web1", "rejected", 0, true),
        ("rejected", "-a web1 --include-rejected", "accepted", 1, false),
        ("rejected", "-R", "rejected", 0, false),
        ("denied", "-A", "accepted", 1, false),
        ("denied", "-R", "rejected", 1, false),
    ] {
        let state = state_with(&[(before, "web1", 0), ("denied", "web1", 1)]);
        let ran = key(&state, &format!("{flags} --include-denied -y")).ok();
        assert!(state.key_text(after, "web1") == pem(index), "{before} {flags}");
        assert_eq!(state.keys().len(), 1 + usize::from(record_stays), "{before} {flags}");
        assert_eq!(ran.err.contains("left alone"), record_stays, "{before} {flags}");
    }
}

#[test]
fn only_a_revocation_asks_for_a_rotation() {
    for (flags, expected) in [
        ("-a new1", false),
        ("-d nobody", false),
        ("-d web1", true),
        ("-r new1", true),
        ("-a web1 --include-denied", true),
        ("-d web1 --rotate-aes-key=False", false),
        ("-d web1 --rotate-aes-key false", false),
        ("-d web1 --rotate-aes-key=True", true),
    ] {
        let state = re_imaged();
        state.put_key("pending", "new1", pem(0));
        key(&state, &format!("{flags} -y")).ok();
        assert_eq!(rotation_was_asked(&state), expected, "{flags}");
    }
}

#[test]
fn an_open_prompt_does_not_hold_up_a_rotation() {
    let state = state_with(&[("accepted", "a", 0), ("accepted", "b", 0)]);
    let waiting = at_prompt(&state, &["-d", "a"]);
    key(&state, "-d b -y").ok();
    assert!(rotation_was_asked(&state));
    Ran::answered(waiting, "n\n").ok();
    assert!(!rotation_was_asked(&state));
}

#[test]
fn a_key_swapped_during_the_prompt_is_not_accepted() {
    let state = state_with(&[("pending", "a", 0), ("pending", "b", 0)]);
    let waiting = at_prompt(&state, &["-A"]);
    state.put_key("pending", "a", pem(1));
    state.put_key("pending", "late", pem(1));
    Ran::answered(waiting, "y\n").fails_with("a not accepted: the key changed meanwhile");
    assert_eq!(state.keys(), ["accepted/b", "pending/a", "pending/late"]);

    let state = re_imaged();
    let waiting = at_prompt(&state, &["-a", "web1", "--include-denied"]);
    state.put_key("denied", "web1", pem(2));
    Ran::answered(waiting, "y\n").ok();
    assert_eq!(state.key_text("accepted", "web1"), pem(1));
}

#[test]
fn a_store_fault_is_an_error() {
    let state = state_with(&[("pending", "web1", 0)]);
    state.write(state.key_path("accepted", "web1").parent().unwrap(), "not a folder");
    key(&state, "-a web1 -y").fails_with("Not a directory");
    key(&state, "-L").fails_with("Not a directory");
    assert_eq!(state.keys(), ["pending/web1"]);
}

#[test]
fn revocations_need_no_room_on_the_disk() {
    let state = state_with(&[("pending", "a", 0), ("pending", "b", 0)]);
    key(&state, "-A -y").ok();
    let full = |step: Step<'_>| match step {
        Step::Create(..) | Step::MakeFolder(_) | Step::Link(..) => {
            Err(io::ErrorKind::StorageFull.into())
        }
        _ => Ok(()),
    };
    let store = Store::in_files(Disk::create_state(&state.dir(), Some(Arc::new(full))).unwrap());
    for (verb, id) in [(Verb::Reject, "a"), (Verb::Delete, "b")] {
        let plan =
            OperatorPlan::new(&store, verb, &Selection::literal(id), &[Folder::Accepted]).unwrap();
        plan.carry_out(&store, |_, result| result.unwrap());
    }
    assert_eq!(state.keys(), ["rejected/a"]);
}

#[test]
fn new_files_belong_to_the_stores_owner() {
    let state = re_imaged();
    state.put_key("pending", "new1", pem(0));
    state.put_key("pending", "new2", pem(0));
    let owner = give_away(&state.dir());
    for flags in ["-a web1 --include-denied", "-r new1", "-d new2", "--gen-signature --auto-create"]
    {
        key(&state, &format!("{flags} -y")).ok();
    }
    assert_eq!(state.keys(), ["accepted/web1", "rejected/new1"]);
    assert_owned_by(&state.dir(), owner);
}

crate::support::also_on_postgres![
    a_change_holds_as_soon_as_the_command_returns,
    a_denied_key_replaces_the_accepted_one_and_the_publish_key_changes,
    a_fingerprint_alone_gives_its_holder_no_other_id,
    a_fingerprint_picks_one_of_an_ids_keys,
    a_denied_key_displaces_another_only_when_the_flags_ask_for_it,
    a_key_swapped_during_the_prompt_is_not_accepted,
];
