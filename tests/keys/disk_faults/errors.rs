//! A full disk or an I/O error at each step: the minion is told to retry, and the old state stands.

use std::fs;

use rsa::pkcs1::DecodeRsaPrivateKey;
use rustix::io::Errno;
use saltgate::internal::Server;
use saltgate_core::state::Folder;
use saltgate_core::store::ChangeError;
use saltgate_proto::outcome::Outcome;

use super::rig::{Fault, Kind, LARGE_GROUP, TestDisk, ids, minion, stored};
use crate::support::{Embedded, Minion, Reply, State};

/// Signs in once with `fault` at each step in turn, and once more when the disk has recovered.
fn fail_each_step_of_a_sign_in(fault: Fault) {
    let id = &ids(1)[0];
    for kind in Kind::ALL {
        for at in 0.. {
            let (state, disk) = kind.prepare(&ids(1));
            let server = Embedded::start(&state, disk.hooks());
            disk.arm(Some((at, fault)));
            let reply = minion(id).sign_in(server.address);
            let steps = disk.arm(None);
            let Some(step) = steps.get(at) else {
                assert!(at >= 4 && kind.is_answered_by(&reply), "{kind:?}: {steps:?}");
                break;
            };
            let context = format!("{kind:?}: {fault:?} at {step}");
            // A denial does not depend on its record.
            let (told, outcome) = match kind.after {
                Folder::Denied => (Reply::Refused, Outcome::Denied),
                _ => (Reply::Pending, Outcome::Retry),
            };
            assert_eq!((reply, server.counted(outcome)), (told, 1), "{context}");
            if let Fault::Once(_) = fault {
                assert_eq!(stored(&state, id), kind.old_state(), "{context}");
                assert_eq!(state.dir().join("staging").read_dir().unwrap().count(), 0, "{context}");
            } else {
                // A dead disk cannot take a change back, but it must not be left with a mixture
                // that loses the id or accepts the wrong key.
                let left = stored(&state, id);
                let half_way = kind.before.map(|(before, _)| vec![(before.into(), 0)]);
                let allowed = [Some(kind.old_state()), Some(kind.new_state()), half_way];
                assert!(allowed.contains(&Some(left.clone())), "{context}: {left:?}");
            }
            assert!(kind.is_answered_by(&minion(id).sign_in(server.address)), "{context}");
            assert_eq!(stored(&state, id), kind.new_state(), "{context}");
            disk.assert_no_hazard(&context);
        }
    }
}

#[test]
fn a_full_disk_at_any_step_gives_a_retry_and_the_old_state_stands() {
    fail_each_step_of_a_sign_in(Fault::Once(Errno::NOSPC));
}

#[test]
fn an_io_error_at_any_step_gives_a_retry_and_the_old_state_stands() {
    fail_each_step_of_a_sign_in(Fault::Once(Errno::IO));
}

#[test]
fn a_disk_that_dies_at_any_step_gives_a_retry_and_the_key_is_synced_before_it_is_accepted() {
    fail_each_step_of_a_sign_in(Fault::Lasting(Errno::IO));
}

/// Makes `size` changes at once, with a fault at every `stride`th step and at each shared sync.
fn fail_steps_of_a_group(size: usize, stride: usize) {
    let ids = ids(size);
    for kind in Kind::ALL {
        let attempt = |fault: Option<(usize, Fault)>| {
            let (state, disk) = kind.prepare(&ids);
            let store = disk.store(&state);
            let changes = Vec::from_iter(ids.iter().map(|id| kind.change(&store, id)));
            disk.arm(fault);
            let results = store.apply(&changes);
            let steps = disk.arm(None);
            let context = format!("{kind:?}: {fault:?} at {:?}", fault.map(|(at, _)| &steps[at]));
            assert_eq!(results.iter().any(Result::is_err), fault.is_some(), "{context}");
            for (id, result) in ids.iter().zip(results) {
                assert!(!matches!(result, Err(ChangeError::Conflict)), "{context}");
                let expected = if result.is_ok() { kind.new_state() } else { kind.old_state() };
                assert_eq!(stored(&state, id), expected, "{context}");
            }
            assert_eq!(state.dir().join("staging").read_dir().unwrap().count(), 0, "{context}");
            disk.assert_no_hazard(&context);
            steps
        };
        let steps = attempt(None);
        assert_eq!(steps.contains(&"SyncAll".into()), size == LARGE_GROUP);
        for at in (0..steps.len()).filter(|&at| at % stride == 0 || steps[at] == "SyncAll") {
            let errno = [Errno::NOSPC, Errno::IO][at % 2];
            attempt(Some((at, Fault::Once(errno))));
        }
    }
}

#[test]
fn each_change_in_a_small_group_is_made_or_fails_cleanly() {
    fail_steps_of_a_group(3, 1);
}

#[test]
fn each_change_in_a_large_group_is_made_or_fails_cleanly() {
    fail_steps_of_a_group(LARGE_GROUP, 97);
}

#[test]
#[ignore = "slow"]
fn each_change_in_a_large_group_is_made_or_fails_cleanly_at_every_step() {
    fail_steps_of_a_group(LARGE_GROUP, 1);
}

#[test]
fn a_first_start_that_fails_at_any_step_is_finished_by_the_next() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for errno in [Errno::NOSPC, Errno::IO] {
        let (fault, mut survived) = (Fault::Lasting(errno), 0);
        for at in 0.. {
            // A fault in the history's files stops no start.
            let state = State::in_memory("auto_accept = true\nhistory = false");
            let disk = TestDisk::new();
            fs::remove_dir_all(state.dir()).unwrap();
            disk.arm(Some((at, fault)));
            let config = Embedded::config(&state).unwrap();
            let started = runtime.block_on(async { Server::start(config, disk.hooks()) });
            let steps = disk.arm(None);
            let Err(error) = started else {
                // Only the four steps that note the key's fingerprint for a warning may fail.
                if at < steps.len() {
                    survived += 1;
                    continue;
                }
                assert!(at >= 16 && survived == 4, "{survived}: {steps:?}");
                assert!(steps[at - 2].contains("last-master-key.json"), "{steps:?}");
                break;
            };
            let context = format!("{fault:?} at {}", steps[at]);
            assert!(format!("{error:#}").contains(&errno.to_string()), "{error:#}");
            let first_key = fs::read(state.dir().join("master.pem")).ok();

            let server = Embedded::start(&state, disk.hooks());
            let key = fs::read_to_string(state.dir().join("master.pem")).unwrap();
            assert!(first_key.is_none_or(|first| first == key.as_bytes()), "{context}");
            assert!(disk.0.lock().model.is_durable("master.pem"), "{context}");
            let master = rsa::PrivateKey::from_pkcs1_pem(&key).unwrap().to_public_key();
            let minion = Minion { master, ..Minion::new("web1") };
            assert!(minion.sign_in(server.address).is_accepted(), "{context}");
            disk.assert_no_hazard(&context);
        }
    }
}
