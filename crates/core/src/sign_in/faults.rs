//! What keeps minions from signing in or enrolling now.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::MinionId;

use super::pending_room::PendingRoom;
use super::{Auth, Policy};
use crate::state::Folder;
use crate::store::NodeStore;

/// A pending minion tries again every ten seconds, so a fault that lasts is met again in this time.
const LATELY: Duration = Duration::from_secs(60);

/// A fault that only sign-ins meet.
#[derive(Default)]
pub(super) struct RecentFault {
    latest: Mutex<Option<(Instant, MinionId, String)>>,
    /// Whether `latest` is set, so that a sign-in can skip the lock.
    is_set: AtomicBool,
}

impl RecentFault {
    pub(super) fn failed(&self, id: &MinionId, failure: impl ToString) {
        let mut latest = self.latest.lock();
        *latest = Some((Instant::now(), id.clone(), failure.to_string()));
        self.is_set.store(true, Relaxed);
    }

    /// Forgets the failure: whichever it is, or `only` that of one id.
    pub(super) fn succeeded(&self, only: Option<&MinionId>) {
        if self.is_set.load(Relaxed) {
            let mut latest = self.latest.lock();
            latest.take_if(|(at, id, _)| {
                only.is_none_or(|only| only == id) || at.elapsed() >= LATELY
            });
            self.is_set.store(latest.is_some(), Relaxed);
        }
    }

    fn failure(&self) -> Option<String> {
        let latest = self.latest.lock().clone().filter(|(at, ..)| at.elapsed() < LATELY);
        latest.map(|(_, id, failure)| format!("for {id}: {failure}"))
    }
}

impl Auth {
    /// The faults that last now. In front of a master, the state folder is not checked. It blocks.
    pub fn faults(&self) -> Vec<Fault> {
        let (policy, keys) = (self.policy(), &self.replier.keys);
        if let Some(obstacle) = keys.obstacle() {
            return vec![Cause::Store.because(obstacle)];
        }
        let mut faults = policy.faults(&**keys, &self.pending_room);
        let failed = |cause: Cause, what, failure: Option<String>| {
            failure.map(|failure| cause.because(format_args!("{what} {failure}")))
        };
        faults.extend(failed(Cause::Store, "a new key was not stored", self.writes.failure()));
        faults.extend(failed(Cause::Store, "the store failed", self.reads.failure()));
        let hook = self.hook_calls.failure().filter(|_| policy.host_rule.is_some());
        faults.extend(failed(Cause::Hook, "new keys are held, since the policy hook fails", hook));
        faults
    }
}

impl Policy {
    /// The faults that do not depend on who answers sign-ins.
    pub(super) fn faults(&self, keys: &dyn NodeStore, pending_room: &PendingRoom) -> Vec<Fault> {
        let mut faults = Vec::from_iter(keys.store().disk().check_writable().err().map(unwritable));
        faults.extend(self.autosign.faults().into_iter().map(|it| Cause::Rules.because(it)));
        faults.extend(self.rules.joins.faults().into_iter().map(|it| Cause::Join.because(it)));
        faults.extend(self.disagreement(keys).map(|why| Cause::Policy.because(why)));
        let caps = self.rules.caps;
        let full = |why| Cause::Full.because(why);
        if caps.accepted.is_some_and(|cap| pending_room.count(Folder::Accepted) >= cap) {
            faults.push(full("max_accepted_keys is reached, so no new minion gets in"));
        }
        if pending_room.count(Folder::Pending) >= caps.waiting
            && !pending_room.has_flood(caps.waiting)
        {
            faults.push(full("max_pending_keys is reached, so no new key is listed"));
        }
        faults
    }
}

/// The fault of a folder that takes no new file.
pub fn unwritable(error: impl std::fmt::Display) -> Fault {
    Cause::Disk.because(format_args!("cannot write to {error}"))
}
