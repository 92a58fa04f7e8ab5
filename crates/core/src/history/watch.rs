//! The time in which every minion that got in was recorded. Only that counts towards pruning.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::os::clock::{self, Time};

/// If the wall clock strays this far from the steady one, it was set, or the machine slept.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// The start and the end of each such stretch of time, in order.
#[derive(Default, Serialize, Deserialize)]
pub struct Watch(pub Vec<(Time, Time)>);

impl Watch {
    /// How much of the time since `moment` was watched.
    pub fn since(&self, moment: Time) -> Duration {
        let later = &self.0[self.0.partition_point(|&(_, end)| end <= moment)..];
        let length = |&(start, end): &(Time, Time)| end.saturating_sub(start.max(moment)).max(0);
        Duration::from_micros(later.iter().map(length).fold(0, Time::saturating_add).unsigned_abs())
    }

    /// The time that both watches cover.
    pub fn shared_with(&self, Self(other): &Self) -> Self {
        let overlaps = |&(start, end): &(Time, Time)| {
            let later = &other[other.partition_point(|&(_, until)| until <= start)..];
            let meeting = later.iter().take_while(move |&&(from, _)| from < end);
            meeting.map(move |&(from, until)| (start.max(from), end.min(until)))
        };
        Self(self.0.iter().flat_map(overlaps).collect())
    }

    pub fn start(&self) -> Option<Time> {
        self.0.first().map(|&(start, _)| start.min(clock::now()))
    }
}

/// When a batch was taken, by the wall clock and by the steady clock.
#[derive(Clone, Copy)]
pub struct Moment {
    pub time: Time,
    pub instant: Instant,
}

impl Moment {
    pub fn at(time: Time) -> Self {
        Self { time, instant: Instant::now() }
    }

    /// Whether the writer ran from this moment to `next`, and nobody set the clock.
    pub fn leads_to(self, next: Self, longest_silence: Duration) -> bool {
        let passed = next.instant.duration_since(self.instant);
        let strayed = (next.time - self.time).abs_diff(clock::micros(passed));
        passed < longest_silence && Duration::from_micros(strayed) < CLOCK_SLACK
    }
}
