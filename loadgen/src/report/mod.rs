//! The result of a run. Field names are the JSON report's, which scripts rely on: add, never rename.

mod charts;
mod series;
mod text;
pub mod units;

use std::time::Duration;

use serde::Serialize;

use self::series::{Bin, Latency, Timeline};
use self::units::count;
use crate::backoff::Retry;
use crate::failure::{Failure, Kind};
use crate::machine::Usage;
use crate::options::{Options, Scenario};
use crate::pass::Plan;
use crate::progress::key_commands;
use crate::tally::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Complete,
    Timeout,
    /// Every minion that is not in got an answer after which a real one stops.
    GaveUp,
    Interrupted,
    Unreachable,
    EnrolmentFailed,
}

/// What a pass came to.
pub struct Findings {
    pub target: String,
    pub ending: Ending,
    pub elapsed: Duration,
    pub tally: Tally,
    pub server: Option<Usage>,
    pub loadgen: Option<Usage>,
}

impl Findings {
    pub fn unreachable(target: String, failure: Failure) -> Self {
        let (ending, mut tally) = (Ending::Unreachable, Tally::default());
        tally.failed(failure);
        Self { target, ending, elapsed: Duration::ZERO, tally, server: None, loadgen: None }
    }

    /// Keeps only the failures: nothing in an enrolment may pass for a measurement.
    pub fn of_failed_enrolment(self) -> Self {
        let interrupted = self.ending == Ending::Interrupted;
        Self {
            target: self.target,
            ending: if interrupted { self.ending } else { Ending::EnrolmentFailed },
            elapsed: Duration::ZERO,
            tally: Tally { failures: self.tally.failures, ..Tally::default() },
            server: None,
            loadgen: None,
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    minions: u32,
    signed_in: usize,
    seconds: f64,
    per_second: f64,
    pub ended: Ending,
    latency_ms: Option<Latency>,
    requests: usize,
    retries: usize,
    /// Every kind, so that a script need not test for a key.
    failures: serde_json::Map<String, serde_json::Value>,
    verified: usize,
    verify_share: f64,
    scenario: Scenario,
    transport: &'static str,
    tls: bool,
    retry: Retry,
    in_flight: usize,
    seed: u64,
    id_prefix: String,
    target: String,
    server: Option<Usage>,
    loadgen: Option<Usage>,
    lag_ms: f64,
    timeline: Timeline,
    histogram: Vec<Bin>,
    /// The kinds that occurred, commonest first: name, number and the first example.
    #[serde(skip)]
    examples: Vec<(&'static str, usize, Failure)>,
    #[serde(skip)]
    is_throwaway: bool,
}

impl Report {
    pub fn new(options: &Options, plan: &Plan, id_prefix: String, findings: Findings) -> Self {
        let Findings { target, ending, elapsed, tally, server, loadgen } = findings;
        let last = tally.sign_ins.iter().map(|sign_in| sign_in.at).max().unwrap_or_default();
        let length = if ending == Ending::Complete { last } else { elapsed.max(last) };
        let mut latencies: Vec<_> = tally.sign_ins.iter().map(|sign_in| sign_in.latency).collect();
        latencies.sort_unstable();
        let signed_in = latencies.len();
        let per_second = signed_in as f64 / length.as_secs_f64().max(1e-6);

        let totals = Kind::ALL.map(|(kind, name, _)| (name.into(), tally.failures_of(kind).into()));
        let occurred = Kind::ALL.iter().filter_map(|(kind, name, _)| {
            tally.failures.get(kind).map(|(number, first)| (*name, *number, first.clone()))
        });
        let mut examples: Vec<_> = occurred.collect();
        examples.sort_by_key(|(_, number, _)| std::cmp::Reverse(*number));
        Self {
            minions: plan.minions,
            signed_in,
            seconds: units::seconds(length),
            per_second: (per_second * 10.0).round() / 10.0,
            ended: ending,
            latency_ms: Latency::of(&latencies),
            requests: tally.requests,
            retries: tally.retries,
            failures: totals.into_iter().collect(),
            verified: tally.verified,
            verify_share: plan.verify,
            scenario: options.scenario,
            transport: plan.transport.name(),
            tls: options.uses_tls(),
            retry: plan.retry,
            in_flight: plan.in_flight,
            seed: plan.seed.0,
            id_prefix,
            target,
            server,
            loadgen,
            lag_ms: units::milliseconds(tally.lag),
            timeline: Timeline::of(tally.sign_ins.iter().map(|sign_in| sign_in.at), length),
            histogram: series::histogram(&latencies),
            examples,
            is_throwaway: options.target.is_none(),
        }
    }

    /// What the person must know beyond the figures: why not all got in, and what is left to do.
    pub fn advice(&self) -> Vec<String> {
        let clean_up = (self.ended != Ending::Unreachable && !self.is_throwaway).then(|| {
            format!(
                "delete this run's keys from the target. They share their primes, so\n\
                 whoever sees them, or knows the seed, can sign in with them. Run one of\n{}",
                key_commands("-d", &self.id_prefix)
            )
        });
        self.shortfall().into_iter().chain(clean_up).collect()
    }

    fn shortfall(&self) -> Option<String> {
        let missing = count(self.minions as usize - self.signed_in);
        let what = match self.ended {
            Ending::Complete => return None,
            Ending::Interrupted => return Some(format!("interrupted with {missing} not in")),
            Ending::Timeout => format!("--timeout ran out with {missing} not in"),
            Ending::GaveUp => format!("{missing} gave up"),
            Ending::Unreachable => format!("cannot reach {}", self.target),
            Ending::EnrolmentFailed => "enrolment did not finish, so nothing was measured".into(),
        };
        Some(match self.examples.first() {
            Some((_, _, commonest)) => format!("{what} ({commonest})"),
            None => what,
        })
    }
}
