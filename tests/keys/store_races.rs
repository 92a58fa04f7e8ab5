//! Changes to the store that meet a failing disk, each other, or a minion that has left.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Waker};

use saltgate_core::answering::Received;
use saltgate_core::audit::{Actor, By};
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::{Disk, Folder, Step};
use saltgate_core::store::{Action, Change, ChangeError, Store, Verb};
use saltgate_core::telemetry::events::Event;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState::{self, Accepted, Rejected};
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;

use crate::support::{Embedded, Key, Minion, State, wait_until};

type Answering<'a> = std::pin::Pin<Box<dyn Future<Output = Option<Vec<u8>>> + Send + 'a>>;

/// Replaces the key `old` with `new` on a disk whose steps fail where `faults` has a bit set.
/// Gives whether that was reported as done, and each file that is left with its content.
fn replace_with_faults(
    from: KeyState,
    to: KeyState,
    faults: u32,
) -> (bool, Vec<(Folder, Vec<u8>)>) {
    let (state, id) = (State::empty(), MinionId::offered(b"web1").unwrap());
    state.put_key(Folder::from(from).name(), "web1", "old");
    let sound = Store::in_files(Disk::create_state(&state.dir(), None).unwrap());
    let steps = AtomicUsize::new(0);
    let watcher = move |_: Step<'_>| {
        let fails = faults >> steps.fetch_add(1, SeqCst).min(31) & 1 == 1;
        if fails { Err(io::Error::other("injected fault")) } else { Ok(()) }
    };
    let failing =
        Store::in_files(Disk::create_state(&state.dir(), Some(Arc::new(watcher))).unwrap());
    let action = Action::Replace(sound.current(&id).unwrap().unwrap(), to, "new".into());
    let done = failing.apply(&[Change { id: id.clone(), action }])[0].is_ok();
    let read = |folder| Some((folder, sound.read(folder, &id).unwrap()?.1));
    (done, Folder::ALL.into_iter().filter_map(read).collect())
}

#[test]
fn a_second_fault_while_a_replacement_is_taken_back_frees_no_id_and_accepts_no_wrong_key() {
    for (from, to) in [(Rejected, Accepted), (Accepted, Rejected), (Accepted, Accepted)] {
        let (old, new) = ((from.into(), b"old".to_vec()), (to.into(), b"new".to_vec()));
        for (first, gap) in (2..14).flat_map(|first| (0..3).map(move |gap| (first, gap))) {
            let (done, files) = replace_with_faults(from, to, 1 << first | 1 << (first + gap));
            let case = format!("{from:?} to {to:?}, faults at {first} and {gap} later: {files:?}");
            let [file] = &files[..] else { panic!("{case}") };
            assert!(file.0 != Folder::Accepted || [&old, &new].contains(&file), "{case}");
            assert!(if done { *file == new } else { gap > 0 || *file == old }, "{case}");
        }
    }
}

/// A daemon whose key writer can be stopped in the middle of a group of changes.
struct Stoppable {
    daemon: Embedded,
    stop: Arc<AtomicBool>,
    stopped: Arc<AtomicBool>,
}

impl Stoppable {
    fn start(state: &State) -> Self {
        let [stop, stopped] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let flags = (Arc::clone(&stop), Arc::clone(&stopped));
        let watcher = move |step: Step<'_>| {
            if matches!(step, Step::Create(..)) && flags.0.load(SeqCst) {
                flags.1.store(true, SeqCst);
                wait_until("the test to let the key writer go", || !flags.0.load(SeqCst));
            }
            Ok(())
        };
        let hooks = TestHooks { disk: Some(Arc::new(watcher)), ..TestHooks::default() };
        Self { daemon: Embedded::start(state, hooks), stop, stopped }
    }

    /// Takes a sign-in as far as the key writer's queue.
    fn begin(&self, id: &str) -> Answering<'_> {
        let _runtime = self.daemon.runtime.enter();
        let peer = Peer { address: self.daemon.address.ip(), transport: Transport::ZeroMq };
        let request = Minion::new(id).request().bytes();
        let Received::SignIn(mut answering) = self.daemon.server.node().take(request.clone(), peer)
        else {
            panic!("not taken for a sign-in")
        };
        assert!(answering.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        answering
    }

    /// Stops the key writer on the key of `id`.
    fn stop_at(&self, id: &str) -> Answering<'_> {
        self.stop.store(true, SeqCst);
        let answering = self.begin(id);
        wait_until("the key writer to stop", || self.stopped.load(SeqCst));
        answering
    }

    fn resume(&self) {
        self.stop.store(false, SeqCst);
    }
}

#[test]
fn sign_ins_that_share_a_sync_do_not_pass_the_cap_on_pending_keys() {
    let state = State::new("max_pending_keys = 2");
    let gate = Stoppable::start(&state);
    let first = gate.stop_at("a");
    let group = ["b", "c", "d", "e", "f"].map(|id| gate.begin(id));
    gate.resume();
    for answering in [first].into_iter().chain(group) {
        gate.daemon.runtime.block_on(answering);
    }
    drop(gate);
    assert_eq!(state.keys(), ["pending/a", "pending/b"]);
}

#[test]
fn a_stub_is_spent_even_if_its_minion_hangs_up_while_the_key_is_written() {
    let state = State::new("");
    let gate = Stoppable::start(&state);
    let stub = state.write("state/minions_autosign/web1", "");
    drop(gate.stop_at("web1"));
    gate.resume();
    // The writer takes changes in order, so it is done with the first once it has made this one.
    Minion::new("web2").sign_in(gate.daemon.address);
    assert_eq!(state.keys(), ["accepted/web1", "pending/web2"]);
    assert!(!stub.exists(), "it would admit any key once web1 is deleted");
}

/// A daemon with the accepted key `web1`. Once it has started, `at_sync` sees each sync of a folder
/// of rejected keys.
fn watching_rejections(
    state: &State,
    at_sync: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) -> Embedded {
    state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    let hook = move |step: Step<'_>| match step {
        Step::Sync(path) if path.ends_with("rejected") => at_sync(),
        _ => Ok(()),
    };
    Embedded::start(state, TestHooks { disk: Some(Arc::new(hook)), ..TestHooks::default() })
}

fn reject_web1(daemon: &Embedded) -> bool {
    let (auth, id) = (daemon.server.auth().unwrap(), MinionId::offered(b"web1").unwrap());
    auth.change_key(Actor::this_user("test"), Verb::Reject, &id, None, &[Folder::Accepted]).is_ok()
}

#[test]
fn jobs_that_are_published_during_a_revocation_share_its_one_rotation() {
    let (state, is_syncing) = (State::new(""), Arc::new(AtomicBool::new(false)));
    let flag = Arc::clone(&is_syncing);
    let daemon = watching_rejections(&state, move || {
        flag.store(true, SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(100));
        Ok(())
    });
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(reject_web1(&daemon)));
        wait_until("the sync", || is_syncing.load(SeqCst));
        (0..5).for_each(|_| drop(daemon.server.auth().unwrap().key_for_publication().unwrap()));
    });
    // A disk that takes over two seconds costs one more.
    assert!((1..=2).contains(&daemon.metrics().rotations.get()));
}

#[test]
fn a_rejection_that_is_taken_back_is_no_revocation() {
    let state = State::new("");
    let daemon = watching_rejections(&state, || Err(io::Error::other("injected fault")));
    let events = &daemon.server.node().telemetry().events;
    let mut heard = events.subscribe();
    assert!(!reject_web1(&daemon));
    events.publish(|| Event::Subscribed);
    while let Some(stamped) = pollster::block_on(heard.next()) {
        match &stamped.event {
            Event::Subscribed => break,
            event => assert!(!matches!(event, Event::Revocation { .. })),
        }
    }
    assert!(state.key_path("accepted", "web1").exists());
}

#[test]
fn a_join_that_was_judged_before_its_key_was_revoked_is_not_stored() {
    let (state, id) = (State::empty(), MinionId::offered(b"web1").unwrap());
    let store = Store::in_files(Disk::create_state(&state.dir(), None).unwrap());
    let apply = |action, by| {
        let actor = Actor::new(by);
        store.apply_by(&[Change { id: id.clone(), action }], |_| &actor).remove(0)
    };
    let create = || Action::Create(Accepted, Key::nth(0).public_pem.clone().into());
    let stored = apply(create(), By::Join).unwrap().unwrap();
    apply(Action::Delete(stored), By::User).unwrap();
    assert!(matches!(apply(create(), By::Join), Err(ChangeError::Conflict)));
    apply(create(), By::User).unwrap();
}
