//! One use of a token admits exactly one minion, whichever step of the disk fails.

use std::sync::Arc;

use rustix::io::Errno;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::{Folder, Step};
use saltgate_proto::policy::KeyState;

use super::rig::{Fault, Kind, ids, stored};
use crate::support::enrolment::{offer, token};
use crate::support::operator::key;
use crate::support::{Embedded, Reply};

const CASES: [(Option<(KeyState, usize)>, &str); 3] = [
    (None, ""),
    (Some((KeyState::Pending, 0)), ""),
    (Some((KeyState::Accepted, 1)), "--replace web0"),
];

#[test]
fn after_a_fault_or_a_kill_at_any_step_exactly_one_minion_gets_in_and_only_once() {
    for (before, flags) in CASES {
        // A lasting fault stands for a killed process, and so is followed by a new one.
        for fault in [Fault::Once(Errno::NOSPC), Fault::Lasting(Errno::IO)] {
            for at in 0.. {
                let (state, disk) =
                    Kind { settings: "", before, after: Folder::Accepted }.prepare(&ids(1));
                let token = token(&state, flags);
                let mut server = Embedded::start(&state, TestHooks { work: None, ..disk.hooks() });
                disk.arm(Some((at, fault)));
                let first = offer("web0", 0, &*token).send_to(server.address);
                let steps = disk.arm(None);
                let Some(step) = steps.get(at) else {
                    assert!(first.is_accepted() && at > 8);
                    break;
                };
                assert_ne!(first, Reply::Refused, "{step}");
                if matches!(fault, Fault::Lasting(_)) {
                    drop(server);
                    server = Embedded::start(&state, TestHooks::default());
                }
                let rival = if flags.is_empty() { ("web1", 0) } else { ("web0", 2) };
                let gets_in =
                    |(id, key)| offer(id, key, &*token).send_to(server.address).is_accepted();
                let [second, again] = [rival, ("web0", 0)].map(gets_in);
                assert!(second != again && (again || !first.is_accepted()), "{flags} {step}");
                key(&state, "-D -y").ok();
                assert_eq!([rival, ("web0", 0)].map(gets_in), [false; 2], "{flags} {step}");
            }
        }
    }
}

#[test]
fn a_use_is_on_disk_before_its_key_is_accepted_and_spent_before_the_reply() {
    for (before, flags) in CASES {
        let (state, disk) = Kind { settings: "", before, after: Folder::Accepted }.prepare(&ids(1));
        let (token, watcher, seen) = (token(&state, flags), disk.watcher(), disk.clone());
        let folder = state.dir().join("tokens").read_dir().unwrap().next().unwrap().unwrap();
        // The model has not seen the command's own steps.
        for path in ["tokens".to_owned(), format!("tokens/{}", folder.file_name().display())] {
            disk.0.lock().model.take(Step::MakeFolder(&path));
        }
        disk.0.lock().model.take(Step::SyncAll);
        let durable = move |ending: &str| {
            let mut names =
                folder.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
            let name = names.find(|name| name.len() == 64).unwrap_or_default();
            let path =
                format!("tokens/{}/{}{ending}", folder.file_name().display(), name.display());
            !name.is_empty() && seen.0.lock().model.is_durable(&path)
        };
        let (durable, hooks) = (Arc::new(durable), disk.hooks());
        let check = Arc::clone(&durable);
        let guard = move |step: Step<'_>| {
            assert!(!matches!(step, Step::Rename(_, to) if to.contains("/accepted/")) || check(""));
            watcher(step)
        };
        let server = Embedded::start(&state, TestHooks { disk: Some(Arc::new(guard)), ..hooks });
        assert!(offer("web0", 0, token).send_to(server.address).is_accepted() && durable(".spent"));
        assert_eq!(stored(&state, &ids(1)[0]), [(Folder::Accepted, 0)]);
        disk.assert_no_hazard(flags);
    }
}
