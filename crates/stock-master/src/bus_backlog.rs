//! The order in which waiting events go to the bus. Those that reactors act on overtake a storm's,
//! but the events about one id keep their order.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use crate::bus::BusEvent;

/// Of this many turns, one goes first to a routine event, so that a flood of new keys stops none.
const TURNS: u32 = 4;

#[derive(Default)]
pub(super) struct Backlog {
    /// Both by serial number.
    urgent: BTreeMap<u64, BusEvent>,
    routine: BTreeMap<u64, BusEvent>,
    /// Each event's id, hashed, and its serial number.
    by_id: BTreeSet<(u64, u64)>,
    hasher: RandomState,
    serial: u64,
    turn: u32,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn push(&mut self, event: BusEvent) {
        self.serial += 1;
        self.by_id.insert((self.hasher.hash_one(&event.id), self.serial));
        let lane = if event.is_routine { &mut self.routine } else { &mut self.urgent };
        lane.insert(self.serial, event);
    }

    pub(super) fn pop(&mut self) -> Option<BusEvent> {
        self.turn = (self.turn + 1) % TURNS;
        let mut lanes = [&self.urgent, &self.routine];
        lanes.rotate_left((self.turn == 0).into());
        let id = self.hasher.hash_one(&lanes.iter().find_map(|lane| lane.values().next())?.id);
        let &(_, oldest) = self.by_id.range((id, 0)..).next()?;
        self.remove(oldest)
    }

    /// Drops the oldest routine event, and says whether there was one.
    pub(super) fn drop_routine(&mut self) -> bool {
        self.routine.keys().next().copied().and_then(|oldest| self.remove(oldest)).is_some()
    }

    fn remove(&mut self, serial: u64) -> Option<BusEvent> {
        let event = self.urgent.remove(&serial).or_else(|| self.routine.remove(&serial))?;
        self.by_id.remove(&(self.hasher.hash_one(&event.id), serial));
        Some(event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use saltgate_proto::id::MinionId;
    use saltgate_proto::outcome::Outcome;

    fn push(backlog: &mut Backlog, id: &str, outcome: Outcome) {
        let id = MinionId::offered(id.as_bytes()).unwrap();
        backlog.push(BusEvent::sign_in(&id, b"key", outcome, false, false).unwrap());
    }

    fn pop(backlog: &mut Backlog, count: usize) -> String {
        let name =
            |it: BusEvent| format!("{}{}", it.id.as_str(), ["!", ""][it.is_routine as usize]);
        Vec::from_iter((0..count).map_while(|_| backlog.pop()).map(name)).join(" ")
    }

    #[test]
    fn a_new_key_overtakes_a_storm_and_one_ids_events_keep_their_order() {
        let mut backlog = Backlog::default();
        (0..20_000).for_each(|n| push(&mut backlog, &format!("m{n}"), Outcome::Accepted));
        push(&mut backlog, "new", Outcome::Pending);
        push(&mut backlog, "m500", Outcome::Denied);
        assert_eq!(pop(&mut backlog, 5), "new! m500 m500! m0 m1");
        assert!(backlog.drop_routine());
        assert_eq!((pop(&mut backlog, 1), backlog.len()), ("m3".into(), 19_995));
    }

    #[test]
    fn a_routine_event_has_its_turn_but_never_overtakes_its_own_ids() {
        let mut backlog = Backlog::default();
        "abcde".chars().for_each(|id| push(&mut backlog, &id.to_string(), Outcome::Pending));
        push(&mut backlog, "e", Outcome::Accepted);
        assert_eq!(pop(&mut backlog, 9), "a! b! c! e! d! e");
    }
}
