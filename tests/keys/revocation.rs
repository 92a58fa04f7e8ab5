//! However an accepted key leaves the store, it stays out, and all that should follow does.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;
use saltgate_core::state::Disk;
use serde_json::{Value, json};

use crate::daemon::events::Subscriber;
use crate::history::brief;
use crate::support::enrolment::{command, offer, token};
use crate::support::operator::{key, pem, state_with};
use crate::support::{Daemon, Key, Minion, Reply, State, saltgate, wait_until};

type Route = fn(&State);

fn fleet(ids: &[&str]) -> State {
    let keys = ids.iter().map(|id| ("accepted", *id, 0)).chain([("accepted", "stays", 1)]);
    let state = state_with(&Vec::from_iter(keys));
    state.configure("rotation_merge_seconds = 0");
    state
}

fn publish_key(daemon: &Daemon) -> Vec<u8> {
    Minion::with_key("stays", Key::nth(1)).sign_in(daemon.address).grant().aes
}

/// The audit log's lines about accepted keys that went.
fn revocations(state: &State) -> Vec<String> {
    let lines = command(state, "audit --json").ok().out;
    let lines = lines.lines().map(|line| line.parse::<Value>().unwrap());
    brief(&Vec::from_iter(lines.filter(|line| line["from"] == "accepted")))
}

fn assert_each_removal_by_hand_has_its_effects(state: &State, daemon: &Daemon) {
    let mut events = Subscriber::start(state);
    let routes: [(&str, Route); 3] = [
        ("deleted", |state| state.remove_key("accepted", "deleted")),
        ("replaced", |state| match state.database() {
            Some(_) => drop(state.put_key("accepted", "replaced", pem(1))),
            None => fs::write(state.key_path("accepted", "replaced"), pem(1)).unwrap(),
        }),
        ("rejected", |state| drop(state.put_key("rejected", "rejected", pem(0)))),
    ];
    for (id, remove) in routes {
        assert!(Minion::new(id).sign_in(daemon.address).is_accepted());
        let before = publish_key(daemon);
        remove(state);
        assert_eq!(events.next_of("revocation")["id"], id);
        assert_eq!(events.next_of("rotation")["cause"], "revocation");
        assert_ne!(publish_key(daemon), before, "{id}");
    }
    let lines = revocations(state);
    assert_eq!(
        lines[..2],
        ["key deleted accepted> outside", "key replaced accepted>accepted outside"]
    );
    command(state, "audit rejected").ok().says("to=rejected").says("by=outside");
}

#[test]
fn a_key_that_is_removed_by_hand_brings_a_rotation_an_event_and_a_line() {
    let state = fleet(&["deleted", "replaced", "rejected"]);
    assert_each_removal_by_hand_has_its_effects(&state, &Daemon::start(&state));
}

#[test]
fn so_it_does_without_inotify() {
    let state = fleet(&["deleted", "replaced", "rejected"]);
    let daemon = Daemon::confined(&state, "echo 0 > /proc/sys/user/max_inotify_instances");
    daemon.logged(&["fs.inotify.max_user_instances"]);
    assert_each_removal_by_hand_has_its_effects(&state, &daemon);
}

#[test]
fn so_does_one_that_came_a_moment_ago() {
    let state = fleet(&[]);
    let daemon = Daemon::start(&state);
    for id in ["a", "b", "c"] {
        state.put_key("accepted", id, pem(0));
        let before = Minion::new(id).sign_in(daemon.address).grant().aes;
        state.remove_key("accepted", id);
        wait_until("a rotation", || publish_key(&daemon) != before);
    }
    assert_eq!(
        revocations(&state),
        ["a", "b", "c"].map(|id| format!("key {id} accepted> outside"))
    );
}

#[test]
fn what_saltgate_revokes_is_told_once_and_the_same_key_saved_again_is_no_revocation() {
    let state = fleet(&["a", "b", "saved", "last"]);
    let daemon = Daemon::start(&state);
    let (mut events, before) = (Subscriber::start(&state), publish_key(&daemon));
    key(&state, "-d a,b -y --rotate-aes-key=False").ok();
    assert_eq!([(); 2].map(|()| events.next_of("revocation")["id"].clone()), ["a", "b"]);
    if state.database().is_none() {
        state.put_key("accepted", "saved", pem(0).replace('\n', "\r\n"));
    }
    // A token's sign-in waits until the daemon has looked at the keys.
    let joined = offer("new", 1, token(&state, "")).send_to(daemon.address).grant();
    assert_eq!(joined.aes, before);
    state.remove_key("accepted", "last");
    assert_eq!(events.next_of("revocation"), json!({"event": "revocation", "id": "last"}));
    wait_until("its line", || revocations(&state).len() >= 3);
    let expected = ["key a accepted> user", "key b accepted> user", "key last accepted> outside"];
    assert_eq!(revocations(&state), expected);
}

#[test]
fn a_state_folder_that_is_swapped_for_a_copy_is_followed() {
    let state = fleet(&["web1"]);
    let daemon = Daemon::start(&state);
    let before = Minion::new("web1").sign_in(daemon.address).grant().aes;
    crate::front::swap_for_a_copy(&state.dir());
    state.remove_key("accepted", "web1");
    assert_eq!(Minion::new("web1").sign_in(daemon.address), Reply::Pending);
    wait_until("a rotation", || publish_key(&daemon) != before);
}

#[test]
fn a_reader_that_stops_reading_holds_back_no_rotation() {
    let state = fleet(&["later"]);
    // Their lines are more than a pipe holds, and their list is less.
    (0..2500).for_each(|n| drop(state.put_key("accepted", &format!("old{n}"), pem(0))));
    let daemon = Daemon::start(&state);
    let before = publish_key(&daemon);
    let mut paged = saltgate("key", &state);
    let mut paged = paged.args(["-d", "old*", "-y"]).stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the deletions", || state.keys().len() == 2);
    let disk = Disk::open_state(&state.dir()).unwrap();
    wait_until("the request", || disk.size_of_rotation_requests().unwrap() == 0);
    let between = publish_key(&daemon);
    key(&state, "-d later -y").ok();
    assert!(between != before && publish_key(&daemon) != between);
    assert!(paged.try_wait().unwrap().is_none(), "it is not stuck");
    paged.kill().unwrap();
    paged.wait().unwrap();
}

#[test]
fn nor_does_a_command_that_is_stopped_half_way() {
    let state = fleet(&["a", "b"]);
    let daemon = Daemon::start(&state);
    let _stopped = Disk::open_state(&state.dir()).unwrap().request_rotation().unwrap();
    for id in ["a", "b"] {
        let before = publish_key(&daemon);
        key(&state, &format!("-d {id} -y")).ok();
        wait_until("a rotation", || publish_key(&daemon) != before);
    }
}

#[test]
fn no_token_admits_a_key_that_was_revoked_after_it_was_made() {
    let routes: [Route; 3] = [
        |state| drop(key(state, "-d web1 -y").ok()),
        |state| drop(key(state, "-r web1 --include-accepted -y").ok()),
        |state| state.remove_key("accepted", "web1"),
    ];
    for (revoke, is_stopped) in routes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let state = fleet(&["web1"]);
        let (mut daemon, old) = (Daemon::start(&state), token(&state, "--uses 5"));
        assert!(offer("web1", 0, &*old).send_to(daemon.address).is_accepted());
        // A join waits for the daemon's first look, which dates a removal by the latest change.
        let join = |id, daemon: &Daemon| offer(id, 2, &*old).send_to(daemon.address).is_accepted();
        assert!(join("early", &daemon));
        if is_stopped {
            daemon.signal(Signal::KILL);
            daemon.wait();
        }
        revoke(&state);
        let new = token(&state, "");
        let daemon = if is_stopped { Daemon::start(&state) } else { daemon };
        assert!(join("late", &daemon));
        assert_eq!(offer("alias", 0, &*old).send_to(daemon.address), Reply::Pending);
        daemon.logged(&["alias", "was revoked after join token"]);
        assert!(!offer("web1", 0, &*old).send_to(daemon.address).is_accepted());
        assert!(offer("alias", 0, &*new).send_to(daemon.address).is_accepted());
        key(&state, "-d web1 -y").ok();
        assert!(offer("web1", 1, &*old).send_to(daemon.address).is_accepted());
    }
}

#[test]
fn nor_one_that_went_with_a_swap_or_that_only_the_audit_log_knows() {
    let routes: [fn(&State, Daemon) -> Daemon; 3] = [
        |state, daemon| {
            fs::rename(state.path("state/keys"), state.path("old")).unwrap();
            fs::rename(state.path("copy"), state.path("state/keys")).unwrap();
            daemon
        },
        |state, daemon| {
            drop(daemon);
            state.remove_key("accepted", "web1");
            Daemon::start(state)
        },
        // As an earlier release left it.
        |state, daemon| {
            drop(daemon);
            key(state, "-d web1 -y").ok();
            fs::remove_dir_all(state.path("state/revoked")).unwrap();
            Daemon::start(state)
        },
    ];
    for revoke in routes {
        let state = fleet(&["web1"]);
        state.remove_key("accepted", "web1");
        let (daemon, mut copy) = (Daemon::start(&state), std::process::Command::new("cp"));
        copy.arg("-a").args([state.path("state/keys"), state.path("copy")]).status().unwrap();
        let old = token(&state, "--uses 5");
        assert!(offer("web1", 0, &*old).send_to(daemon.address).is_accepted());
        let daemon = revoke(&state, daemon);
        assert_eq!(offer("alias", 0, &*old).send_to(daemon.address), Reply::Pending);
    }
}

#[test]
fn a_revoked_key_is_remembered_even_if_no_token_is_older() {
    let state = state_with(&[]);
    let disk = Disk::open_state(&state.dir()).unwrap();
    let now = i64::try_from(std::time::UNIX_EPOCH.elapsed().unwrap().as_micros()).unwrap();
    let revoked =
        [([1; 16], 9), ([2; 16], 3)].map(|(key, days)| (key, now - days * 86_400_000_000));
    disk.note_revoked(revoked).unwrap();
    disk.sweep_revoked(Some(revoked[1].1 - 1)).unwrap();
    let mut kept = disk.all_revoked().unwrap();
    kept.sort_unstable();
    assert_eq!(kept, revoked);
    // The stored form.
    assert!(state.path("state/revoked/02020202020202020202020202020202").is_file());
}

#[test]
fn rejecting_an_accepted_key_without_the_flag_says_that_it_stays() {
    let state = fleet(&["web1"]);
    let ran = key(&state, "-r web1 -y -q").ok();
    assert!(ran.out.is_empty() && ran.err.contains("web1 is accepted"), "{ran:?}");
    assert!(ran.err.contains("--include-accepted"), "{ran:?}");
    assert_eq!(key(&state, "-r web1 --include-accepted -y -q").ok().err, "");
}

crate::support::also_on_postgres![
    a_key_that_is_removed_by_hand_brings_a_rotation_an_event_and_a_line,
    what_saltgate_revokes_is_told_once_and_the_same_key_saved_again_is_no_revocation,
    no_token_admits_a_key_that_was_revoked_after_it_was_made,
];
