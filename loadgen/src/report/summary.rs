//! The figures of a tally, for the report.

use std::time::Duration;

use serde::Serialize;

use super::series::{Latency, Timeline};
use crate::failure::{Failure, Kind};
use crate::tally::Tally;
use crate::units;

/// A kind of failure that occurred: its name, its number and the first one.
pub type Example = (&'static str, usize, Failure);

pub struct Summary {
    /// To the last success, or to the end of the pass if some minion had none.
    pub length: Duration,
    pub per_second: f64,
    /// Sorted.
    pub latencies: Vec<Duration>,
    pub timeline: Timeline,
    pub failures: serde_json::Map<String, serde_json::Value>,
    /// Commonest first.
    pub examples: Vec<Example>,
}

impl Summary {
    pub fn of(tally: &Tally, minions: u32, elapsed: Duration) -> Self {
        let times = || tally.successes.iter().map(|success| success.at);
        let last = times().max().unwrap_or_default();
        let length = if times().len() == minions as usize { last } else { elapsed.max(last) };
        let mut latencies: Vec<_> = tally.successes.iter().map(|success| success.latency).collect();
        latencies.sort_unstable();
        let per_second = latencies.len() as f64 / length.as_secs_f64().max(1e-6);

        let totals = Kind::ALL.map(|(kind, name, _)| (name.into(), tally.failures_of(kind).into()));
        let occurred = Kind::ALL.iter().filter_map(|(kind, name, _)| {
            tally.failures.get(kind).map(|(number, first)| (*name, *number, first.clone()))
        });
        let mut examples: Vec<_> = occurred.collect();
        examples.sort_by_key(|(_, number, _)| std::cmp::Reverse(*number));
        Self {
            length,
            per_second: (per_second * 10.0).round() / 10.0,
            latencies,
            timeline: Timeline::of(times(), length),
            failures: totals.into_iter().collect(),
            examples,
        }
    }
}

/// The second half of a cold start. Its times run from the same moments as the sign-ins' do.
#[derive(Serialize)]
pub struct Pillar {
    pub served: usize,
    pub seconds: f64,
    pub per_second: f64,
    pub latency_ms: Option<Latency>,
    pub requests: usize,
    pub retries: usize,
    failures: serde_json::Map<String, serde_json::Value>,
    pub verified: usize,
    timeline: Served,
    #[serde(skip)]
    pub examples: Vec<Example>,
}

#[derive(Serialize)]
struct Served {
    step_seconds: f64,
    served: Vec<usize>,
}

impl Pillar {
    pub fn of(tally: &Tally, minions: u32, elapsed: Duration) -> Self {
        let summary = Summary::of(tally, minions, elapsed);
        let Timeline { step_seconds, signed_in: served } = summary.timeline;
        Self {
            served: tally.successes.len(),
            seconds: units::seconds(summary.length),
            per_second: summary.per_second,
            latency_ms: Latency::of(&summary.latencies),
            requests: tally.requests,
            retries: tally.retries,
            failures: summary.failures,
            verified: tally.verified,
            timeline: Served { step_seconds, served },
            examples: summary.examples,
        }
    }
}
