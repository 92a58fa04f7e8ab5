//! What the spool has yet to hear of the returns in the relay. No files, and the time is an argument.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

/// Names a return in the spool. It stays the same when a resend takes the return's place.
pub(super) type Serial = u64;

/// A return that the master has not answered.
#[derive(Clone)]
pub(super) struct Kept {
    /// How often the master was sent it and gave no reply.
    pub tries: u8,
    pub body: Arc<Vec<u8>>,
}

/// What became of returns. `None` is for one that waits no longer.
pub(super) type Changes = BTreeMap<Serial, Option<Kept>>;

#[derive(Default)]
pub(super) struct Backlog {
    next: Serial,
    /// Returns that the spool does not know, with their arrival. Most are answered before it does.
    fresh: BTreeMap<Serial, (Instant, Kept)>,
    /// Only of returns that the spool knows.
    changes: Changes,
}

impl Backlog {
    /// Keeps new returns off a serial that the spool has from an earlier run.
    pub(super) fn reserve(&mut self, serial: Serial) {
        self.next = self.next.max(serial.saturating_add(1));
    }

    pub(super) fn add(&mut self, kept: Kept, now: Instant) -> Serial {
        let serial = self.next;
        self.next = serial.wrapping_add(1);
        self.fresh.insert(serial, (now, kept));
        serial
    }

    pub(super) fn update(&mut self, serial: Serial, kept: Kept) {
        match self.fresh.get_mut(&serial) {
            Some((_, fresh)) => *fresh = kept,
            None => _ = self.changes.insert(serial, Some(kept)),
        }
    }

    pub(super) fn remove(&mut self, serial: Serial) {
        if self.fresh.remove(&serial).is_none() {
            self.changes.insert(serial, None);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.changes.is_empty()
    }

    /// Whether [`Backlog::take`] would give anything.
    pub(super) fn is_due(&self, arrived_by: Instant) -> bool {
        let oldest = self.fresh.first_key_value();
        !self.changes.is_empty() || oldest.is_some_and(|(_, (arrived, _))| *arrived <= arrived_by)
    }

    /// The changes, with the new returns that have been here since `arrived_by`.
    pub(super) fn take(&mut self, arrived_by: Instant) -> Changes {
        while let Some(oldest) = self.fresh.first_entry().filter(|it| it.get().0 <= arrived_by) {
            let (serial, (_, kept)) = oldest.remove_entry();
            self.changes.insert(serial, Some(kept));
        }
        std::mem::take(&mut self.changes)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_return_that_is_answered_in_time_never_reaches_the_spool() {
        let (mut backlog, start) = (Backlog::default(), Instant::now());
        let (kept, later) =
            (Kept { tries: 0, body: Arc::default() }, start + Duration::from_secs(1));
        let [slow, quick] = [start, later].map(|now| backlog.add(kept.clone(), now));
        assert_eq!(Vec::from_iter(backlog.take(start).into_keys()), [slow]);
        backlog.remove(quick);
        assert!(backlog.is_empty() && !backlog.is_due(later));
        backlog.remove(slow);
        assert!(backlog.take(later)[&slow].is_none());
    }
}
