//! Percentiles, and sign-ins sorted into bins by time and by latency.

use std::time::Duration;

use serde::Serialize;

use crate::units::{milliseconds, seconds};

pub const MAX_TIMELINE_STEPS: u32 = 60;
const MIN_TIMELINE_STEPS: u32 = 12;
const MAX_EVEN_BINS: u32 = 12;
/// Once the maximum is this many medians, even bins would put nearly everyone in the first.
const LONG_TAIL: u32 = 8;

#[derive(Debug, PartialEq, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

impl Latency {
    pub fn of(sorted: &[Duration]) -> Option<Self> {
        let at = |percent| percentile(sorted, percent).map(milliseconds);
        Some(Self { p50: at(50)?, p99: at(99)?, max: at(100)? })
    }
}

/// By nearest rank, so it is always a latency that some minion had.
fn percentile(sorted: &[Duration], percent: usize) -> Option<Duration> {
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

#[derive(Debug, Serialize)]
pub struct Timeline {
    pub step_seconds: f64,
    pub signed_in: Vec<usize>,
}

impl Timeline {
    /// No time is later than `length`.
    pub fn of(times: impl ExactSizeIterator<Item = Duration>, length: Duration) -> Self {
        // With only a few sign-ins in each step, the chart would show noise.
        let steps = u32::try_from(times.len() / 8).unwrap_or(u32::MAX);
        let step = step_for(length, steps.clamp(MIN_TIMELINE_STEPS, MAX_TIMELINE_STEPS));
        let index =
            |time: Duration| usize::try_from(time.as_nanos() / step.as_nanos()).unwrap_or(0);
        let mut signed_in = vec![0; index(length) + 1];
        times.for_each(|time| signed_in[index(time)] += 1);
        Self { step_seconds: seconds(step), signed_in }
    }
}

/// The sign-ins that took longer than the bin before, and at most `up_to_ms`.
#[derive(Debug, PartialEq, Serialize)]
pub struct Bin {
    pub up_to_ms: f64,
    pub signed_in: usize,
}

/// From the first bin that holds anyone to the last.
pub fn histogram(sorted: &[Duration]) -> Vec<Bin> {
    let Some((median, &max)) = percentile(sorted, 50).zip(sorted.last()) else {
        return Vec::new();
    };
    let edges: Box<dyn Iterator<Item = Duration>> = if max > median * LONG_TAIL {
        Box::new(round_times())
    } else {
        let step = step_for(max, MAX_EVEN_BINS);
        Box::new((1..).map(move |bin| step * bin))
    };
    let (mut bins, mut counted) = (Vec::new(), 0);
    for edge in edges {
        let within = sorted.partition_point(|&latency| latency <= edge);
        if within > 0 {
            bins.push(Bin { up_to_ms: milliseconds(edge), signed_in: within - counted });
        }
        counted = within;
        if counted == sorted.len() {
            break;
        }
    }
    bins
}

/// The least round step of which `most` reach past `length`.
fn step_for(length: Duration, most: u32) -> Duration {
    round_times().find(|&step| step * most > length).unwrap_or(length)
}

/// 0.1 ms, 0.2 ms, 0.5 ms, 1 ms and so on, to beyond the longest run.
fn round_times() -> impl Iterator<Item = Duration> {
    (2..14).flat_map(|power| [1, 2, 5].map(|lead| Duration::from_micros(lead * 10_u64.pow(power))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(milliseconds: impl IntoIterator<Item = u64>) -> Vec<Duration> {
        milliseconds.into_iter().map(Duration::from_millis).collect()
    }

    fn bins(milliseconds: impl IntoIterator<Item = u64>) -> Vec<(f64, usize)> {
        histogram(&times(milliseconds)).iter().map(|bin| (bin.up_to_ms, bin.signed_in)).collect()
    }

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let of = |latencies| Latency::of(&times(latencies));
        assert_eq!(of(1..201), Some(Latency { p50: 100.0, p99: 198.0, max: 200.0 }));
        assert_eq!(of(7..8), Some(Latency { p50: 7.0, p99: 7.0, max: 7.0 }));
        assert_eq!(of(0..0), None);
    }

    #[test]
    fn bins_are_even_unless_the_tail_is_long() {
        assert_eq!(bins([65, 70, 71, 95]), [(70.0, 2), (80.0, 1), (90.0, 0), (100.0, 1)]);
        assert_eq!(bins([2, 2, 3, 40]), [(2.0, 2), (5.0, 1), (10.0, 0), (20.0, 0), (50.0, 1)]);
        assert_eq!(bins([0]), [(0.1, 1)]);
    }

    #[test]
    fn the_timeline_holds_every_sign_in_up_to_the_last_moment() {
        let timeline = Timeline::of(times([0, 99, 3000]).into_iter(), Duration::from_secs(3));
        assert_eq!((timeline.step_seconds, timeline.signed_in.len()), (0.5, 7));
        assert_eq!((timeline.signed_in[0], timeline.signed_in[6]), (2, 1));
    }
}
