//! What is remembered of the minions whose requests were opened, so that none is opened twice.
//!
//! Whatever is forgotten raises its minion's floor, and no request at or below the floor is
//! opened. So a lack of room can refuse a good request, and can never admit a replay.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, Hash, RandomState};

use parking_lot::Mutex;
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;

/// A minion gives up on a request after this many seconds, so no honest one is further behind.
pub const OVERTAKING_SECONDS: i64 = 60;

/// How many requests are remembered.
#[derive(Clone, Copy, Debug)]
struct Room {
    /// For each minion, whatever the others do.
    assured: usize,
    /// For one minion at most.
    each: usize,
    /// In all, before minions are held to what is assured.
    shared: usize,
}

const ROOM: Room = Room { assured: 64, each: 65_536, shared: 2 << 20 };

/// A hash of a `tok` that was verified, and of the session in which it was.
pub type Proof = [u8; 32];

/// Times are in seconds since 1970.
struct Sent {
    mark: u64,
    /// By the minion's clock.
    stamp: i64,
    /// By ours.
    arrived: i64,
}

struct Sender {
    proof: Proof,
    floor: i64,
    marks: HashSet<u64>,
    in_order: VecDeque<Sent>,
}

#[derive(Default)]
struct Table {
    senders: HashMap<MinionId, Sender>,
    remembered: usize,
}

/// One entry for each accepted minion that has made a request within the allowed age.
pub struct Senders {
    table: Mutex<Table>,
    max_age: i64,
    room: Room,
    hasher: RandomState,
}

impl Senders {
    /// For requests whose time is within `max_age` seconds of ours.
    pub fn new(max_age: i64) -> Self {
        Self { table: Mutex::default(), max_age, room: ROOM, hasher: RandomState::new() }
    }

    /// Whether the last request of `id` came with this proof.
    pub fn knows(&self, id: &MinionId, proof: &Proof) -> bool {
        self.table.lock().senders.get(id).is_some_and(|sender| sender.proof == *proof)
    }

    /// Admits the request that is called `name`, if it is fresh and the first of that name.
    pub fn admit(
        &self,
        id: &MinionId,
        proof: Proof,
        name: impl Hash,
        stamp: i64,
        now: i64,
    ) -> Result<(), Refusal> {
        if stamp.abs_diff(now) > self.max_age.unsigned_abs() {
            return Err(Refusal::Stale);
        }
        let mark = self.hasher.hash_one(name);
        let Table { senders, remembered } = &mut *self.table.lock();
        let sender = senders.entry(id.clone()).or_insert_with(|| Sender {
            proof,
            floor: i64::MIN,
            marks: HashSet::new(),
            in_order: VecDeque::new(),
        });
        if stamp <= sender.floor || !sender.marks.insert(mark) {
            return Err(Refusal::Replayed);
        }
        sender.proof = proof;
        sender.in_order.push_back(Sent { mark, stamp, arrived: now });
        *remembered += 1;
        self.trim(sender, remembered, now);
        Ok(())
    }

    /// Forgets what is too old to matter.
    pub fn sweep(&self, now: i64) {
        let Table { senders, remembered } = &mut *self.table.lock();
        senders.retain(|_, sender| {
            self.trim(sender, remembered, now);
            let needed = 2 * sender.in_order.len();
            sender.marks.shrink_to(needed);
            sender.in_order.shrink_to(needed);
            needed > 0 || !self.is_long_past(sender.floor, now)
        });
    }

    fn trim(&self, sender: &mut Sender, remembered: &mut usize, now: i64) {
        while let Some(oldest) = sender.in_order.front() {
            let count = sender.in_order.len();
            let is_spare = now - oldest.arrived > OVERTAKING_SECONDS
                || count > self.room.each
                || *remembered > self.room.shared;
            if !(is_spare && count > self.room.assured || self.is_long_past(oldest.stamp, now)) {
                return;
            }
            sender.floor = sender.floor.max(oldest.stamp);
            sender.marks.remove(&oldest.mark);
            sender.in_order.pop_front();
            *remembered -= 1;
        }
    }

    /// With a margin, because another thread may have read the clock before this one did.
    fn is_long_past(&self, stamp: i64, now: i64) -> bool {
        now.saturating_sub(stamp) > self.max_age + OVERTAKING_SECONDS
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn id(number: u8) -> MinionId {
        MinionId::offered(&[b'a' + number]).unwrap()
    }

    #[test]
    fn no_request_is_admitted_twice_however_little_room_there_is() {
        let room = Room { assured: 2, each: 6, shared: 10 };
        let senders = Senders { room, ..Senders::new(100) };
        let (mut rng, mut now, mut admitted) = (StdRng::seed_from_u64(1), 0, Vec::new());
        for name in 0..20_000 {
            now += [0, 0, 0, 1, 1, 1, 30, 200][rng.random_range(0..8)];
            if rng.random_ratio(1, 5) {
                senders.sweep(now);
            }
            let (id, stamp) = (id(rng.random_range(0..4)), now + rng.random_range(-110..110));
            if senders.admit(&id, [0; 32], name, stamp, now).is_ok() {
                admitted.push((id, name, stamp));
            }
            for (id, name, stamp) in admitted.iter().rev().take(20) {
                assert!(senders.admit(id, [0; 32], name, *stamp, now).is_err());
            }
            assert!(senders.table.lock().remembered <= room.shared + 4 * room.assured);
        }
        assert!(admitted.len() > 10_000);
        senders.sweep(now + 1000);
        let table = senders.table.lock();
        assert_eq!((table.senders.len(), table.remembered), (0, 0));
    }

    #[test]
    fn a_flood_costs_others_nothing_that_is_assured() {
        let senders = Senders { room: Room { assured: 2, each: 8, shared: 8 }, ..Senders::new(9) };
        let admit = |minion, name: u8, stamp| senders.admit(&id(minion), [0; 32], name, stamp, 0);
        assert_eq!((0..100).filter(|&name| admit(0, name, 9).is_ok()).count(), 9);
        assert_eq!([admit(1, 0, 0), admit(1, 1, 0), admit(1, 2, -5)], [Ok(()); 3]);
    }
}
