//! When each minion is planned to start.

use std::time::Duration;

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
