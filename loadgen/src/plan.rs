//! What the minions of one pass do.

use std::time::Duration;

use rand::RngExt;
use saltgate_proto::crypto::Hash;
use saltgate_proto::wire::framing::Transport;

use crate::backoff::Retry;
use crate::seed::{Purpose, Seed};

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub minions: u32,
    pub schedule: Schedule,
    pub in_flight: usize,
    /// Whether minions come `in_flight` at a time, each lot when the one before has hung up.
    /// Otherwise each takes the first slot that is free.
    pub in_waves: bool,
    pub transport: Transport,
    pub retry: Retry,
    pub hash: Hash,
    /// The share of minions that decrypt their replies.
    pub verify: f64,
    pub seed: Seed,
    pub fetches_pillar: bool,
    /// Whether to say when the clock starts.
    pub announces: bool,
}

impl Plan {
    /// Has the fleet arrive in `waves` of one size.
    pub fn divide(&mut self, waves: usize) {
        (self.in_flight, self.in_waves) = ((self.minions as usize).div_ceil(waves), true);
    }

    /// Keeps to `connections` at once. A fleet that would have come all at once comes in waves.
    pub fn fit(&mut self, connections: usize) {
        let minions = self.minions as usize;
        let is_uncapped = self.schedule == Schedule::AllAtOnce && self.in_flight == minions;
        if self.in_flight > connections && (is_uncapped || self.in_waves) {
            self.divide(minions.div_ceil(connections));
        }
        self.in_flight = self.in_flight.min(connections);
    }

    pub fn waves(self) -> usize {
        if self.in_waves { (self.minions as usize).div_ceil(self.in_flight) } else { 1 }
    }

    /// For each minion, whether it verifies: the share rounded up, drawn evenly from the fleet.
    pub fn sample(self) -> impl Iterator<Item = bool> {
        let mut rng = self.seed.stream(Purpose::Sample, 0);
        // The nudge keeps 0.07 of 100 from rounding up to 8.
        let mut wanted = (f64::from(self.minions) * self.verify * (1.0 - 1e-12)).ceil();
        (1..=self.minions).rev().map(move |left| {
            let chosen = f64::from(rng.random_range(0..left)) < wanted;
            wanted -= f64::from(chosen);
            chosen
        })
    }
}

/// When each minion is planned to start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Schedule {
    AllAtOnce,
    /// Evenly spaced over this long.
    Steady(Duration),
    /// At a rate that climbs in a straight line from zero, for this long.
    Ramp(Duration),
}

impl Schedule {
    /// The time from the start of a pass. It never falls as `minion` grows.
    pub fn start_of(self, minion: u32, minions: u32) -> Duration {
        let share = f64::from(minion) / f64::from(minions);
        match self {
            Self::AllAtOnce => Duration::ZERO,
            Self::Steady(length) => length.mul_f64(share),
            Self::Ramp(length) => length.mul_f64(share.sqrt()),
        }
    }

    pub fn length(self) -> Duration {
        self.start_of(1, 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arrivals_per_second(schedule: Schedule) -> [u32; 4] {
        let mut arrivals = [0; 4];
        for minion in 0..160 {
            arrivals[usize::try_from(schedule.start_of(minion, 160).as_secs()).unwrap()] += 1;
        }
        arrivals
    }

    #[test]
    fn each_schedule_has_its_shape() {
        let length = Duration::from_secs(4);
        assert_eq!(arrivals_per_second(Schedule::AllAtOnce), [160, 0, 0, 0]);
        assert_eq!(arrivals_per_second(Schedule::Steady(length)), [40; 4]);
        assert_eq!(arrivals_per_second(Schedule::Ramp(length)), [10, 30, 50, 70]);
    }
}
