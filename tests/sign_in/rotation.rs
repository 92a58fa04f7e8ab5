//! When the publish key and the session keys change, and who gets the new ones.

use std::sync::{Arc, Barrier};

use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Disk;
use saltgate_core::store::{Action, Change};
use saltgate_proto::id::MinionId;

use crate::support::{
    Client, Daemon, Embedded, Key, Minion, Reply, State, Wire, saltgate, wait_until,
};

fn fleet(settings: &str, ids: &[&str]) -> State {
    let state = State::new(settings);
    ids.iter().for_each(|id| drop(state.put_key("accepted", id, &Key::nth(0).public_pem)));
    state
}

fn key_command(state: &State, arguments: &[&str]) {
    let output = saltgate("key", state).args(arguments).arg("-y").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    state.settle();
}

fn publish_key(daemon: &Daemon) -> Vec<u8> {
    Minion::new("stays").sign_in(daemon.address).grant().aes
}

#[test]
fn deleting_or_rejecting_rotates_before_the_next_sign_in_and_accepting_does_not() {
    let state = fleet("rotation_merge_seconds = 0", &["stays", "a", "b", "c"]);
    state.put_key("pending", "new", &Key::nth(0).public_pem);
    let daemon = Daemon::start(&state);
    let commands: [(&[&str], bool); 4] = [
        (&["-a", "new"], false),
        (&["-d", "a"], true),
        (&["-r", "b", "--include-accepted"], true),
        (&["-d", "c", "--rotate-aes-key=False"], false),
    ];
    for (arguments, rotates) in commands {
        let before = publish_key(&daemon);
        key_command(&state, arguments);
        assert_eq!(publish_key(&daemon) != before, rotates, "{arguments:?}");
    }
}

#[test]
fn each_deletion_revokes_at_once_while_their_rotations_are_merged() {
    let state = fleet("rotation_merge_seconds = 3600", &["stays", "a", "b", "c"]);
    let daemon = Daemon::start(&state);
    let mut keys = vec![publish_key(&daemon)];
    for id in ["a", "b", "c"] {
        assert!(Minion::new(id).sign_in(daemon.address).is_accepted());
        key_command(&state, &["-d", id]);
        assert_eq!(Minion::new(id).sign_in(daemon.address), Reply::Pending);
        keys.push(publish_key(&daemon));
    }
    keys.dedup();
    assert_eq!(keys.len(), 2);
    // The rotation that is owed comes when the window ends, with no further deletion.
    state.configure("rotation_merge_seconds = 1");
    daemon.signal(rustix::process::Signal::HUP);
    wait_until("the merged rotation", || daemon.log().matches("publish key rotated").count() == 2);
    assert!(!keys.contains(&publish_key(&daemon)));
}

#[test]
fn rotation_after_revocation_can_be_turned_off() {
    let state = fleet("rotate_aes_key = false", &["stays", "a"]);
    let daemon = Daemon::start(&state);
    let before = publish_key(&daemon);
    key_command(&state, &["-d", "a"]);
    assert_eq!(publish_key(&daemon), before);
}

#[test]
fn the_timer_rotates_with_nobody_signing_in() {
    let state = fleet("publish_session = 1", &["stays"]);
    let daemon = Daemon::start(&state);
    let before = Minion::new("stays").sign_in(daemon.address).grant();
    let rotations = || daemon.log().matches("cause=\"timer\"").count();
    let so_far = rotations();
    wait_until("two rotations", || rotations() >= so_far + 2);
    let after = Minion::new("stays").sign_in(daemon.address).grant();
    assert!(after.aes != before.aes && after.session != before.session);
}

#[test]
fn a_rotation_waits_for_the_command_that_asked_for_it() {
    let state = fleet("", &["stays"]);
    let daemon = Daemon::start(&state);
    let before = publish_key(&daemon);
    let request = Disk::open_state(&state.dir()).unwrap().request_rotation().unwrap();
    assert_eq!(publish_key(&daemon), before);
    drop(request);
    // Another test's child process may hold a copy of the descriptor for a moment.
    wait_until("the rotation", || publish_key(&daemon) != before);
}

#[test]
fn a_minion_revoked_while_it_waits_gets_no_key() {
    let state = fleet("", &["web1"]);
    let pause = Arc::new(Barrier::new(2));
    let worker = Arc::clone(&pause);
    let hook = move |_: Option<&MinionId>| (0..2).for_each(|_| _ = worker.wait());
    let server =
        Embedded::start(&state, TestHooks { work: Some(Arc::new(hook)), ..TestHooks::default() });
    let (request, mut client) =
        (Minion::new("web1").request(), Client::connect(server.address, Wire::Tcp));
    client.send(&request.bytes()).unwrap();

    pause.wait();
    let (store, id) = (server.server.auth().unwrap().store(), MinionId::stored(b"web1").unwrap());
    let action = Action::Delete(store.current(&id).unwrap().unwrap());
    assert!(store.apply(&[Change { id, action }])[0].is_ok());
    state.settle();
    pause.wait();
    assert_eq!(request.read(&client.receive().unwrap()), Reply::Pending);
}

#[test]
fn an_id_accepted_again_with_a_new_key_gets_a_new_session_key() {
    let state = fleet("auto_accept = true", &["web1"]);
    let daemon = Daemon::start(&state);
    let old = Minion::new("web1").sign_in(daemon.address).grant();
    key_command(&state, &["-d", "web1"]);
    let new = Minion::with_key("web1", Key::nth(1)).sign_in(daemon.address).grant();
    assert_ne!(new.session, old.session);
}

crate::support::also_on_postgres![
    deleting_or_rejecting_rotates_before_the_next_sign_in_and_accepting_does_not,
    rotation_after_revocation_can_be_turned_off,
    the_timer_rotates_with_nobody_signing_in,
    a_minion_revoked_while_it_waits_gets_no_key,
    an_id_accepted_again_with_a_new_key_gets_a_new_session_key,
];
