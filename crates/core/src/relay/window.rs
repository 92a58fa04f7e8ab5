//! How many requests the master has. No sockets, and the time is an argument.
//!
//! Salt deals requests to its workers in turn, busy or not. Those that land behind a slow one would
//! soon take every place, and the idle workers would get nothing. So they are set aside: they still
//! wait for their replies, but they no longer count.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Class;

/// The most requests of one class that are set aside. ZeroMQ holds as many for one worker.
const MOST_ASIDE: usize = 1000;
/// A request is late after so many of its class's usual round trips.
const LATE_AFTER_TRIPS: u32 = 8;
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(250);
/// After this long with no reply at all, one more request tries whether any worker is free.
const SILENCE: Duration = Duration::from_secs(2);

/// Requests are numbered from 1, in the order in which they are sent.
pub(super) type Number = u64;

/// How many requests of one class count as being with the master, at most.
#[derive(Clone, Copy, Debug)]
pub(super) enum Size {
    /// The operator's own limit. A late request keeps its place.
    Fixed(usize),
    /// The master's number of workers.
    Workers(usize),
}

struct Lane {
    /// With when each was sent, and a way to tell its carrier that it is set aside.
    counted: BTreeMap<Number, (Instant, oneshot::Sender<()>)>,
    aside: BTreeMap<Number, Instant>,
    latest_answered: Number,
    /// Of the latest request that no other of its class overtook.
    round_trip: Duration,
}

pub(super) struct Window {
    size: Size,
    lanes: [Lane; 5],
    latest_sent: Number,
    latest_answered: Number,
}

impl Size {
    pub(super) fn places(self) -> usize {
        let (Self::Fixed(places) | Self::Workers(places)) = self;
        places
    }
}

impl Window {
    pub(super) fn new(size: Size) -> Self {
        let lanes = Class::ALL.map(|_| {
            let (counted, aside) = Default::default();
            Lane { counted, aside, latest_answered: 0, round_trip: FIRST_ROUND_TRIP }
        });
        Self { size, lanes, latest_sent: 0, latest_answered: 0 }
    }

    pub(super) fn has_room(&self, class: Class) -> bool {
        self.lanes[class as usize].counted.len() < self.size.places()
    }

    /// Takes a place. The receiver resolves when the request has given that up.
    pub(super) fn enter(&mut self, class: Class, now: Instant) -> (Number, oneshot::Receiver<()>) {
        let (sender, receiver) = oneshot::channel();
        self.latest_sent += 1;
        self.lanes[class as usize].counted.insert(self.latest_sent, (now, sender));
        (self.latest_sent, receiver)
    }

    pub(super) fn leave(&mut self, class: Class, number: Number, is_answered: bool, now: Instant) {
        let lane = &mut self.lanes[class as usize];
        let counted = lane.counted.remove(&number).map(|(sent, _)| sent);
        let Some(sent) = counted.or_else(|| lane.aside.remove(&number)) else { return };
        if is_answered && number > lane.latest_answered {
            (lane.latest_answered, lane.round_trip) = (number, now.duration_since(sent));
            self.latest_answered = self.latest_answered.max(number);
            self.review(now);
        }
    }

    /// Frees a request's place, unless too many are set aside. Says whether it did.
    pub(super) fn set_aside(&mut self, class: Class, number: Number) -> bool {
        self.lanes[class as usize].set_aside(number)
    }

    pub(super) fn review(&mut self, now: Instant) {
        let Size::Workers(places) = self.size else { return };
        for (lane, class) in self.lanes.iter_mut().zip(Class::ALL) {
            let patience = (lane.round_trip * LATE_AFTER_TRIPS).max(least_patience(class));
            let is_late = |sent: &Instant| now.duration_since(*sent) > patience;
            let newest = lane.counted.values().next_back();
            let mut is_silent = lane.counted.len() >= places
                && lane.aside.len() < places
                && newest.is_some_and(|(sent, _)| is_late(sent) && now > *sent + SILENCE);
            while let Some((&number, (sent, _))) = lane.counted.first_key_value() {
                // While a worker is known to be held up, there is no need to wait and see.
                let is_held_up = lane.aside.values().next().is_some_and(is_late);
                let is_stuck = std::mem::take(&mut is_silent)
                    || (number < self.latest_answered && is_late(sent))
                    || (number < lane.latest_answered && is_held_up);
                if !(is_stuck && lane.set_aside(number)) {
                    break;
                }
            }
        }
    }
}

impl Lane {
    fn set_aside(&mut self, number: Number) -> bool {
        let found = (self.aside.len() < MOST_ASIDE).then(|| self.counted.remove(&number));
        found.flatten().map(|(sent, _)| self.aside.insert(number, sent)).is_some()
    }
}

/// Pillar and sign-ins come in storms, in which the window protects the master.
fn least_patience(class: Class) -> Duration {
    match class {
        Class::Return | Class::Ordinary => Duration::from_millis(100),
        Class::SignIn | Class::Pillar | Class::Unproven => Duration::from_secs(1),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Deals requests in turn to workers that each need so many milliseconds for one. After five
    /// seconds, gives how many were answered, and the most that the master had at once.
    fn deal(size: Size, class: Class, workers: [u64; 3], requests: usize) -> (usize, usize) {
        let (mut window, start) = (Window::new(size), Instant::now());
        let mut queues = workers.map(|_| VecDeque::<(Number, u64)>::new());
        let (mut sent, mut answered, mut most) = (0, 0, 0);
        for tick in 0..5000 {
            let now = start + Duration::from_millis(tick);
            for queue in &mut queues {
                if let Some(&(number, _)) = queue.front().filter(|(_, done)| *done <= tick) {
                    queue.pop_front();
                    window.leave(class, number, true, now);
                    answered += 1;
                }
            }
            window.review(now);
            while sent < requests && window.has_room(class) {
                let queue = &mut queues[sent % 3];
                let done = queue.back().map_or(tick, |last| last.1) + workers[sent % 3];
                queue.push_back((window.enter(class, now).0, done));
                sent += 1;
            }
            most = most.max(sent - answered);
        }
        (answered, most)
    }

    #[test]
    fn idle_workers_get_their_whole_share_while_others_are_held() {
        let answered = |size, workers| deal(size, Class::Return, workers, 600).0;
        assert_eq!(answered(Size::Workers(3), [20_000, 10, 10]), 400);
        assert_eq!(answered(Size::Workers(3), [20_000, 20_000, 10]), 200);
        assert_eq!(answered(Size::Fixed(3), [20_000, 10, 10]), 4);
    }

    #[test]
    fn a_master_that_is_only_busy_or_silent_is_not_flooded() {
        assert_eq!(deal(Size::Workers(3), Class::Pillar, [100, 150, 250], 1000).1, 3);
        assert_eq!(deal(Size::Workers(3), Class::Return, [60_000; 3], 1000), (0, 5));
    }

    #[test]
    fn only_so_many_are_set_aside() {
        assert_eq!(deal(Size::Workers(3), Class::Return, [60_000, 1, 1], 9000).1, MOST_ASIDE + 3);
    }
}
