//! No accept is sent while a power cut could still undo it. The disk checks that at every step.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::io::Errno;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::{Folder, Shard, Step};
use saltgate_core::store::{Action, Change, Store};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;

use super::model::Remains;
use super::rig::{Fault, Kind, LARGE_GROUP, ids, minion, pem, stored};
use crate::support::{Client, Embedded, Key, Wire};

fn accepting_kinds() -> impl Iterator<Item = Kind> {
    Kind::ALL.into_iter().filter(|kind| kind.after == Folder::Accepted)
}

fn accept(store: &Store, id: &MinionId) {
    let create = Change { id: id.clone(), action: Action::Create(KeyState::Accepted, pem(0)) };
    store.apply(&[create]).remove(0).unwrap();
}

/// Makes `size` changes in one group, and gives the steps and the first hazard.
fn commit_group(kind: Kind, size: usize, skip: Option<usize>) -> (Vec<String>, Option<String>) {
    let ids = ids(size);
    let (state, disk) = kind.prepare(&ids);
    let store = disk.store(&state);
    let changes = Vec::from_iter(ids.iter().map(|id| kind.change(&store, id)));
    disk.arm(skip.map(|at| (at, Fault::Skipped)));
    assert!(store.apply(&changes).iter().all(Result::is_ok));
    let mut recorder = disk.0.lock();
    for id in &ids {
        recorder.promise(id);
        let offered = Remains::Text(Key::nth(0).public_pem.trim().into());
        let remains = recorder.model.remains(&Shard::of(id).file(Folder::Accepted, id));
        assert!(skip.is_some() || remains == [offered].into(), "{kind:?}: {remains:?}");
    }
    (recorder.steps.clone(), recorder.hazards.first().cloned())
}

#[test]
fn a_group_of_any_size_is_durable_when_it_is_reported_as_made() {
    for kind in accepting_kinds() {
        for size in [1, 3, LARGE_GROUP] {
            assert_eq!(commit_group(kind, size, None).1, None, "{kind:?}, {size}");
        }
    }
}

#[test]
fn leaving_out_any_sync_of_a_first_contact_is_caught() {
    // The key, its folder, its shard and `keys`; or everything, before and after the renames.
    for (size, syncs) in [(1, 4), (LARGE_GROUP, 2)] {
        let (steps, hazard) = commit_group(Kind::FIRST_CONTACT, size, None);
        assert_eq!(hazard, None);
        // The rejected folder's sync is for what other processes left, and has a test of its own.
        let is_ours = |step: &str| step.starts_with("Sync") && !step.contains("rejected");
        let places = Vec::from_iter((0..steps.len()).filter(|&at| is_ours(&steps[at])));
        assert_eq!(places.len(), syncs, "{steps:?}");
        for at in places {
            assert!(commit_group(Kind::FIRST_CONTACT, size, Some(at)).1.is_some(), "{}", steps[at]);
        }
    }
}

#[test]
fn a_second_request_at_any_step_of_a_change_waits_for_the_sync() {
    let [id, known] = &ids(2).try_into().unwrap();
    for kind in accepting_kinds() {
        let (state, disk) = kind.prepare(&ids(1));
        accept(&disk.store(&state), known);

        let (address, rivals) = (Arc::new(OnceLock::new()), Arc::new(Mutex::new(Vec::new())));
        let (request, barrier) = (minion(id).request().bytes(), minion(known).request().bytes());
        let (to, sent, watcher) = (Arc::clone(&address), Arc::clone(&rivals), disk.watcher());
        let with_rival = move |step: Step<'_>| {
            // Each rival causes further steps, so their number has a bound.
            if let Some(&address) = to.get()
                && matches!(step, Step::Sync(_) | Step::Rename(..))
                && sent.lock().len() < 8
            {
                let mut rival = Client::connect(address, Wire::WebSocket);
                rival.send(&request).unwrap();
                sent.lock().push(rival);
                // By the time that this is answered, the rival has gone as far as it can.
                Client::connect(address, Wire::WebSocket).exchange(&barrier);
            }
            watcher(step)
        };
        let hooks = TestHooks { disk: Some(Arc::new(with_rival)), ..disk.hooks() };
        let server = Embedded::start(&state, hooks);
        assert!(minion(known).sign_in(server.address).is_accepted());
        address.set(server.address).unwrap();

        assert!(minion(id).sign_in(server.address).is_accepted(), "{kind:?}");
        let mut waiting = std::mem::take(&mut *rivals.lock());
        assert!(waiting.len() >= 4);
        assert!(waiting.iter_mut().all(|rival| rival.receive().is_ok()));
        disk.assert_no_hazard(&format!("{kind:?}"));
    }
}

#[test]
fn a_key_accepted_by_a_process_that_was_killed_at_any_step_is_synced_before_the_reply() {
    let (id, many) = (&ids(1)[0], ids(2000));
    let neighbour = many[1..].iter().find(|other| Shard::of(other) == Shard::of(id)).unwrap();
    for kind in accepting_kinds() {
        let mut left_unsynced = 0;
        for at in 0.. {
            // The daemon itself accepts nobody here.
            let (state, disk) = Kind { settings: "", ..kind }.prepare(&ids(1));
            let server = Embedded::start(&state, disk.hooks());
            let other = disk.store(&state);
            // The daemon has just synced this shard, which says nothing of what comes after.
            accept(&other, neighbour);
            assert!(minion(neighbour).sign_in(server.address).is_accepted());
            let change = kind.change(&other, id);
            disk.arm(Some((at, Fault::Lasting(Errno::IO))));
            let finished = other.apply(&[change])[0].is_ok();
            let steps = disk.arm(None);
            if finished {
                break;
            }
            let visible = stored(&state, id) == kind.new_state();
            left_unsynced += usize::from(visible);
            assert_eq!(minion(id).sign_in(server.address).is_accepted(), visible);
            disk.assert_no_hazard(&format!("{kind:?}: killed at {}", steps[at]));
        }
        assert!(left_unsynced > 0, "{kind:?}");
    }
}

#[test]
fn a_rejection_whose_deletion_was_never_synced_cannot_return_to_outrank_a_new_key() {
    let id = &ids(1)[0];
    let kind = Kind { before: Some((KeyState::Rejected, 1)), ..Kind::FIRST_CONTACT };
    let (state, disk) = kind.prepare(&ids(1));
    let server = Embedded::start(&state, disk.hooks());
    let other = disk.store(&state);
    let delete = Action::Delete(other.current(id).unwrap().unwrap());
    disk.arm(Some((0, Fault::Lasting(Errno::IO))));
    assert!(other.apply(&[Change { id: id.clone(), action: delete }])[0].is_err());
    disk.arm(None);
    assert!(minion(id).sign_in(server.address).is_accepted());
    disk.assert_no_hazard("");
}
