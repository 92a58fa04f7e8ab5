//! The order in which waiting sign-ins are served. No threads, and the time is an argument.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

/// Once the oldest request has waited this long, the newest goes first: under overload it is the
/// one whose minion is surest to be still there.
const NEWEST_FIRST_AFTER: Duration = Duration::from_secs(1);
/// Of this many turns, one goes first to minions without an accepted key.
const TURNS: u32 = 10;

/// Which share of the turns a request competes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Its key was accepted before it came.
    Known,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Place {
    class: Class,
    source: u64,
    order: (Instant, u64),
}

/// One source's requests, by arrival.
type Lane<T> = BTreeMap<(Instant, u64), T>;

struct Lanes<T> {
    /// No lane is empty, so there are never more lanes than requests.
    by_source: BTreeMap<u64, Lane<T>>,
    last_served: u64,
    len: usize,
}

/// Requests of two classes, from sources that take turns.
pub struct FairQueue<T> {
    newest_first_after: Duration,
    classes: [Lanes<T>; 2],
    turn: u32,
    serial: u64,
}

impl<T> FairQueue<T> {
    /// For sign-ins.
    pub(crate) fn new() -> Self {
        Self::with_patience(NEWEST_FIRST_AFTER)
    }

    /// Serves each source's oldest request first, unless that has waited this long.
    pub fn with_patience(newest_first_after: Duration) -> Self {
        let lanes = || Lanes { by_source: BTreeMap::new(), last_served: 0, len: 0 };
        Self { newest_first_after, classes: [lanes(), lanes()], turn: 0, serial: 0 }
    }

    pub fn len(&self, class: Class) -> usize {
        self.classes[class as usize].len
    }

    pub fn push(&mut self, class: Class, source: u64, arrived: Instant, item: T) -> Place {
        self.serial += 1;
        let place = Place { class, source, order: (arrived, self.serial) };
        let lanes = &mut self.classes[class as usize];
        lanes.by_source.entry(source).or_default().insert(place.order, item);
        lanes.len += 1;
        place
    }

    pub fn remove(&mut self, place: Place) -> Option<T> {
        let lanes = &mut self.classes[place.class as usize];
        let lane = lanes.by_source.get_mut(&place.source)?;
        let item = lane.remove(&place.order)?;
        if lane.is_empty() {
            lanes.by_source.remove(&place.source);
        }
        lanes.len -= 1;
        Some(item)
    }

    pub fn pop(&mut self, now: Instant) -> Option<T> {
        self.turn = (self.turn + 1) % TURNS;
        let classes = match self.turn {
            0 => [Class::Other, Class::Known],
            _ => [Class::Known, Class::Other],
        };
        let class = classes.into_iter().find(|&class| self.len(class) > 0)?;
        let lanes = &mut self.classes[class as usize];
        let mut later = lanes.by_source.range((Excluded(lanes.last_served), Unbounded));
        let (&source, lane) = later.next().or_else(|| lanes.by_source.first_key_value())?;
        let (&oldest, &newest) = (lane.first_key_value()?.0, lane.last_key_value()?.0);
        let backed_up = now.saturating_duration_since(oldest.0) >= self.newest_first_after;
        lanes.last_served = source;
        self.remove(Place { class, source, order: if backed_up { newest } else { oldest } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain<T>(queue: &mut FairQueue<T>, now: Instant, count: usize) -> Vec<T> {
        (0..count).map_while(|_| queue.pop(now)).collect()
    }

    #[test]
    fn oldest_first_until_the_oldest_has_waited_a_second() {
        let (mut queue, start) = (FairQueue::new(), Instant::now());
        for n in 0..5 {
            queue.push(Class::Known, 1, start + Duration::from_millis(n), n);
        }
        assert_eq!(drain(&mut queue, start + Duration::from_millis(900), 2), [0, 1]);
        assert_eq!(drain(&mut queue, start + Duration::from_millis(1100), 9), [4, 3, 2]);
    }

    #[test]
    fn accepted_keys_get_nine_turns_in_ten() {
        let (mut queue, now) = (FairQueue::new(), Instant::now());
        for class in [Class::Other, Class::Known] {
            (0..100).for_each(|_| _ = queue.push(class, 1, now, class));
        }
        let known = |served: Vec<Class>| served.iter().filter(|&&c| c == Class::Known).count();
        assert_eq!(known(drain(&mut queue, now, 100)), 90);
        assert_eq!(drain(&mut queue, now, 200).len(), 100);
    }

    #[test]
    fn sources_take_turns_however_much_each_sends() {
        let (mut queue, now) = (FairQueue::new(), Instant::now());
        for source in [7; 50].into_iter().chain([3, 9, 3]) {
            queue.push(Class::Known, source, now, source);
        }
        assert_eq!(drain(&mut queue, now, 6), [3, 7, 9, 3, 7, 7]);
    }

    #[test]
    fn a_cancelled_request_leaves_nothing_behind() {
        let (mut queue, now) = (FairQueue::new(), Instant::now());
        let place = queue.push(Class::Other, 1, now, "gone");
        assert_eq!(queue.remove(place), Some("gone"));
        assert_eq!(queue.remove(place), None);
        assert!(queue.classes.iter().all(|lanes| lanes.len == 0 && lanes.by_source.is_empty()));
    }
}
