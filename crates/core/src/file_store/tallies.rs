//! Holds sign-ins to the caps on key files.

use std::time::{Duration, Instant};

use crate::state::{Folder, StoreError};
use crate::store::{Action, Caps, Change, ChangeError, CommitError, KeyCount, Store};

/// How long a count of pending or rejected keys may overlook what other processes add.
const COUNT_LIFETIME: Duration = Duration::from_secs(1);

/// A running count of one folder, so that no sign-in needs a scan.
struct Tally {
    key_count: KeyCount,
    count: usize,
    counted_at: Option<Instant>,
    counted_in_group: bool,
    /// Admitted in this group, and so not on disk yet.
    promised: usize,
}

impl Tally {
    /// Whether the folder is below `cap`. A refusal always rests on this group's count.
    fn has_room(
        &mut self,
        store: &Store,
        cap: usize,
        lifetime: Duration,
    ) -> Result<bool, StoreError> {
        let stale = self.counted_at.is_none_or(|at| at.elapsed() >= lifetime);
        if !self.counted_in_group && (stale || self.count >= cap) {
            self.count = self.key_count.count(store)? + self.promised;
            (self.counted_at, self.counted_in_group) = (Some(Instant::now()), true);
        }
        Ok(self.count < cap)
    }
}

pub(super) struct Tallies([Tally; 4]);

impl Tallies {
    pub(super) fn new() -> Self {
        Self(Folder::ALL.map(|folder| Tally {
            key_count: KeyCount::new(folder),
            count: 0,
            counted_at: None,
            counted_in_group: false,
            promised: 0,
        }))
    }

    pub(super) fn next_group(&mut self) {
        self.0.iter_mut().for_each(|tally| (tally.counted_in_group, tally.promised) = (false, 0));
    }

    pub(super) fn admit(
        &mut self,
        store: &Store,
        change: &Change,
        caps: Caps,
    ) -> Result<(), CommitError> {
        let admitted = caps.admit(&change.action, |folder, cap| {
            let lifetime = if folder == Folder::Accepted { Duration::ZERO } else { COUNT_LIFETIME };
            self.0[folder as usize].has_room(store, cap, lifetime)
        });
        admitted.map_err(|refusal| self.unless_taken(store, change, refusal))?;
        if let Some(target) = change.action.grows() {
            self.0[target as usize].count += 1;
            self.0[target as usize].promised += 1;
        }
        Ok(())
    }

    /// A resend must not be refused for want of the very place that its first copy took.
    fn unless_taken(&self, store: &Store, change: &Change, refusal: CommitError) -> CommitError {
        let taken = matches!(change.action, Action::Create(..) | Action::Move(..))
            && store.current(&change.id).is_ok_and(|now| now != change.action.source());
        if taken { ChangeError::Conflict.into() } else { refusal }
    }
}
