//! The result of a run. Field names are the JSON report's, which scripts rely on: add, never
//! rename.

mod series;
mod text;

use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::json;
use strum::VariantArray;

use self::series::{Bin, Latency, Timeline};
use crate::backoff::Retry;
use crate::failure::{Failure, Kind};
use crate::machine::Usage;
use crate::options::{Options, Scenario};
use crate::plan::Plan;
use crate::progress::key_commands;
use crate::tally::Tally;
use crate::units::{self, count};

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

/// The result of one pass.
pub struct Findings {
    pub target: String,
    pub ending: Ending,
    pub elapsed: Duration,
    pub tally: Tally,
    pub pillars: Tally,
    pub server: Option<Usage>,
    pub loadgen: Option<Usage>,
}

impl Findings {
    pub fn unreachable(target: String, failure: Failure) -> Self {
        let mut tally = Tally::default();
        tally.failed(failure);
        Self::unmeasured(target, Ending::Unreachable, tally)
    }

    /// Keeps only the failures, so that nobody takes an enrolment's figures for a measurement.
    pub fn of_failed_enrolment(self) -> Self {
        let interrupted = self.ending == Ending::Interrupted;
        let ending = if interrupted { self.ending } else { Ending::EnrolmentFailed };
        let tally = Tally { failures: self.tally.failures, ..Tally::default() };
        Self::unmeasured(self.target, ending, tally)
    }

    fn unmeasured(target: String, ending: Ending, tally: Tally) -> Self {
        let (elapsed, pillars) = (Duration::ZERO, Tally::default());
        Self { target, ending, elapsed, tally, pillars, server: None, loadgen: None }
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
    /// Null unless the scenario is a cold start.
    pillar: Option<Summary>,
    waves: usize,
    #[serde(skip)]
    examples: Vec<(usize, Failure)>,
    #[serde(skip)]
    is_throwaway: bool,
}

impl Report {
    pub fn new(options: &Options, plan: &Plan, id_prefix: String, findings: Findings) -> Self {
        let Findings { target, ending, elapsed, tally, pillars, server, loadgen } = findings;
        let sign_ins = Summary::of(&tally, plan.minions, elapsed);
        Self {
            minions: plan.minions,
            signed_in: sign_ins.served,
            seconds: sign_ins.seconds,
            per_second: sign_ins.per_second,
            ended: ending,
            latency_ms: sign_ins.latency_ms,
            requests: tally.requests,
            retries: tally.retries,
            failures: sign_ins.failures,
            verified: tally.verified,
            verify_share: plan.verify,
            scenario: options.scenario,
            transport: plan.transport.name(),
            tls: options.uses_tls(),
            retry: plan.retry,
            in_flight: plan.in_flight,
            waves: plan.waves(),
            seed: plan.seed.0,
            id_prefix,
            target,
            server,
            loadgen,
            lag_ms: units::milliseconds(tally.lag),
            timeline: sign_ins.timeline,
            histogram: sign_ins.histogram,
            pillar: plan.fetches_pillar.then(|| Summary::of(&pillars, plan.minions, elapsed)),
            examples: sign_ins.examples,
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
        let minions = self.minions as usize;
        let (missing, state, examples) = match &self.pillar {
            Some(pillar) if self.signed_in == minions => {
                (minions - pillar.served, "without pillar", &pillar.examples)
            }
            _ => (minions - self.signed_in, "not in", &self.examples),
        };
        let missing = count(missing);
        let what = match self.ended {
            Ending::Complete => return None,
            Ending::Interrupted => return Some(format!("interrupted with {missing} {state}")),
            Ending::Timeout => format!("--timeout ran out with {missing} {state}"),
            Ending::GaveUp => format!("{missing} gave up"),
            Ending::Unreachable => format!("cannot reach {}", self.target),
            Ending::EnrolmentFailed => "enrolment did not finish, so nothing was measured".into(),
        };
        Some(match examples.first() {
            Some((_, commonest)) => format!("{what} ({commonest})"),
            None => what,
        })
    }
}

/// The figures of a tally. The JSON report has those of requests for pillar in this form. Their
/// times run from the same moments as the sign-ins' do.
#[derive(Serialize)]
struct Summary {
    served: usize,
    /// To the last success, or to the end of the pass if some minion had none.
    seconds: f64,
    per_second: f64,
    latency_ms: Option<Latency>,
    requests: usize,
    retries: usize,
    failures: serde_json::Map<String, serde_json::Value>,
    verified: usize,
    #[serde(serialize_with = "as_served")]
    timeline: Timeline,
    #[serde(skip)]
    histogram: Vec<Bin>,
    /// Of each kind of failure that occurred, the number and the first one. Commonest first.
    #[serde(skip)]
    examples: Vec<(usize, Failure)>,
}

impl Summary {
    fn of(tally: &Tally, minions: u32, elapsed: Duration) -> Self {
        let times = || tally.successes.iter().map(|success| success.at);
        let last = times().max().unwrap_or_default();
        let length = if times().len() == minions as usize { last } else { elapsed.max(last) };
        let mut latencies: Vec<_> = tally.successes.iter().map(|success| success.latency).collect();
        latencies.sort_unstable();
        let per_second = latencies.len() as f64 / length.as_secs_f64().max(1e-6);

        let total = |kind: &Kind| (<&str>::from(kind).into(), tally.failures_of(*kind).into());
        let mut examples: Vec<_> = tally.failures.values().cloned().collect();
        examples.sort_by_key(|(number, _)| std::cmp::Reverse(*number));
        Self {
            served: latencies.len(),
            seconds: units::seconds(length),
            per_second: (per_second * 10.0).round() / 10.0,
            latency_ms: Latency::of(&latencies),
            requests: tally.requests,
            retries: tally.retries,
            failures: Kind::VARIANTS.iter().map(total).collect(),
            verified: tally.verified,
            timeline: Timeline::of(times(), length),
            histogram: series::histogram(&latencies),
            examples,
        }
    }
}

fn as_served<S: Serializer>(timeline: &Timeline, to: S) -> Result<S::Ok, S::Error> {
    json!({"step_seconds": timeline.step_seconds, "served": timeline.signed_in}).serialize(to)
}
