//! What sign-ins leave for the history to write. Adding to it never waits for a disk.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use tokio::sync::oneshot;

use crate::limits::source;
use crate::os::clock::{Time, now};

/// The outcome of a request that is no sign-in, and that only an accepted minion could make.
pub const REQUEST: &str = "request";
/// The reason of a sign-in that was passed to the master, and got no reply from it.
pub const MASTER_SILENT: &str = "the master did not answer";
/// How many different sightings may wait: of minions that got in, and of all others.
const MOST_ADMITTED: usize = 65_536;
const MOST_OTHERS: usize = 16_384;
/// What each source may still add once half the room for others is taken.
const SOURCE_SHARE: u32 = 16;
const MAX_REASON_BYTES: usize = 200;

/// What makes two sightings the same but for their time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sighting {
    pub id: MinionId,
    pub address: IpAddr,
    /// The name of an [`Outcome`], or [`REQUEST`].
    pub outcome: &'static str,
    pub fingerprint: Option<Fingerprint>,
}

/// How often and when a sighting was made, and the details of the latest.
#[derive(Clone, Debug)]
pub struct Tally {
    pub first: Time,
    pub last: Time,
    pub count: u32,
    pub transport: &'static str,
    pub version: Option<u8>,
    pub reason: Option<String>,
}

/// Whether a sighting with this outcome takes an accepted key.
pub fn is_admitted(outcome: &str) -> bool {
    outcome == Outcome::Accepted.name() || outcome == REQUEST
}

/// Hears whether all sightings so far have been written, or else why not.
pub type Barrier = oneshot::Sender<Result<(), String>>;

/// All that has come in since the last batch.
#[derive(Default)]
pub struct Batch {
    /// Repeats are merged, so a minion in a loop takes one place.
    pub sightings: HashMap<Sighting, Tally>,
    pub dropped: u64,
    /// Whether one of those was of a minion that got in.
    pub dropped_admitted: bool,
    /// Whether at some moment a living minion could not have been seen.
    pub was_blind: bool,
    /// Who waits for this batch. The control socket's cap on clients bounds them.
    pub barriers: Vec<Barrier>,
    /// No batch follows.
    pub is_last: bool,
    /// When it left the queue. All that was added before then is in it, or in an earlier one.
    pub taken: Option<Instant>,
    is_blind: bool,
    others: usize,
    by_source: HashMap<IpAddr, u32>,
}

impl Batch {
    /// Whether its time must not count as watched.
    pub fn has_gap(&self) -> bool {
        self.dropped_admitted || self.was_blind
    }
}

/// The queue between sign-ins and the writer.
#[derive(Default)]
pub struct Sightings {
    batch: Mutex<Batch>,
    urgent: Condvar,
}

impl Sightings {
    /// Notes one request, if there is room.
    pub fn add(
        &self,
        what: Sighting,
        transport: &'static str,
        version: Option<u8>,
        mut reason: Option<String>,
    ) {
        if let Some(reason) = &mut reason {
            let end = (0..=MAX_REASON_BYTES).rfind(|&end| reason.is_char_boundary(end));
            reason.truncate(end.unwrap_or_default());
        }
        let (admitted, address, time) = (is_admitted(what.outcome), what.address, now());
        let latest = Tally { first: time, last: time, count: 1, transport, version, reason };
        let batch = &mut *self.batch.lock();
        let waiting_admitted = batch.sightings.len() - batch.others;
        let place = match batch.sightings.entry(what) {
            Entry::Vacant(place) => place,
            Entry::Occupied(mut earlier) => {
                let Tally { first, count, .. } = *earlier.get();
                earlier.insert(Tally { first, count: count.saturating_add(1), ..latest });
                return;
            }
        };
        let has_room = if admitted {
            waiting_admitted < MOST_ADMITTED
        } else if batch.others < MOST_OTHERS {
            let taken = batch.by_source.entry(source(address)).or_default();
            *taken = taken.saturating_add(1);
            batch.others < MOST_OTHERS / 2 || *taken <= SOURCE_SHARE
        } else {
            false
        };
        if has_room {
            place.insert(latest);
            batch.others += usize::from(!admitted);
        } else {
            batch.dropped += 1;
            batch.dropped_admitted |= admitted;
        }
    }

    /// Waits until all that was added before this call is written.
    pub async fn barrier(&self) -> Result<(), String> {
        let (barrier, passed) = oneshot::channel();
        {
            let barriers = &mut self.batch.lock().barriers;
            barriers.retain(|barrier| !barrier.is_closed());
            barriers.push(barrier);
        }
        self.urgent.notify_one();
        passed.await.unwrap_or_else(|_| Err("the history writer failed".into()))
    }

    /// Says whether, from now on, a living minion may not show itself here.
    pub fn set_blind(&self, is_blind: bool) {
        let mut batch = self.batch.lock();
        batch.is_blind = is_blind;
        batch.was_blind |= is_blind;
    }

    pub fn close(&self) {
        self.batch.lock().is_last = true;
        self.urgent.notify_one();
    }

    /// The next batch: after `interval`, or as soon as someone waits for it.
    pub fn next(&self, interval: Duration) -> Batch {
        let mut batch = self.batch.lock();
        let can_wait = |batch: &mut Batch| batch.barriers.is_empty() && !batch.is_last;
        self.urgent.wait_while_for(&mut batch, can_wait, interval);
        let next =
            Batch { is_blind: batch.is_blind, was_blind: batch.is_blind, ..Batch::default() };
        Batch { taken: Some(Instant::now()), ..std::mem::replace(&mut batch, next) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_leaves_room_for_other_sources_and_accepted_minions() {
        let queue = Sightings::default();
        let add = |name: &str, source: u32, outcome| {
            let (id, address) = (MinionId::stored(name.as_bytes()).unwrap(), source.to_be_bytes());
            let what = Sighting { id, address: address.into(), outcome, fingerprint: None };
            queue.add(what, "tcp", None, Some("é".repeat(150)));
        };
        (0..20_000).for_each(|number| add(&format!("made-up-{number}"), 1, "shed"));
        (0..3).for_each(|_| add("neighbour", 2, "pending"));
        (0..20_000).for_each(|source| add("spread", 3 + source, "shed"));
        add("known", 1, "accepted");

        let batch = queue.next(Duration::ZERO);
        let tally = |name| batch.sightings.iter().find(|(what, _)| what.id.as_str() == name);
        assert_eq!(batch.sightings.len(), MOST_OTHERS + 1);
        assert_eq!((batch.dropped, batch.dropped_admitted), (40_001 - MOST_OTHERS as u64, false));
        assert_eq!(tally("neighbour").unwrap().1.count, 3);
        assert_eq!(tally("known").unwrap().1.reason.as_ref().unwrap().len(), MAX_REASON_BYTES);
    }
}
