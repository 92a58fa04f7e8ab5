//! What has happened so far in a pass, to sign-ins or to requests for pillar.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::failure::{Failure, Kind};

#[derive(Clone, Copy, Debug)]
pub struct Success {
    /// From the start of the pass until the reply was read.
    pub at: Duration,
    /// From the minion's planned start until then.
    pub latency: Duration,
}

#[derive(Clone, Debug)]
pub struct Tally {
    pub started: Instant,
    pub successes: Vec<Success>,
    /// Successes that passed all of a real minion's checks.
    pub verified: usize,
    /// Accepting replies that wait for those checks.
    pub being_verified: usize,
    pub requests: usize,
    pub retries: usize,
    /// The longest that loadgen itself was late for a timer.
    pub lag: Duration,
    /// How many of each kind, and the first.
    pub failures: BTreeMap<Kind, (usize, Failure)>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            successes: Vec::new(),
            verified: 0,
            being_verified: 0,
            requests: 0,
            retries: 0,
            lag: Duration::ZERO,
            failures: BTreeMap::new(),
        }
    }
}

impl Tally {
    pub fn sent(&mut self, is_retry: bool) {
        self.requests += 1;
        self.retries += usize::from(is_retry);
    }

    pub fn failed(&mut self, failure: Failure) {
        self.failures.entry(failure.kind).or_insert((0, failure)).0 += 1;
    }

    pub fn succeeded(&mut self, planned_start: Instant, arrived: Instant, verified: bool) {
        self.successes
            .push(Success { at: arrived - self.started, latency: arrived - planned_start });
        self.verified += usize::from(verified);
    }

    pub fn failures_of(&self, kind: Kind) -> usize {
        self.failures.get(&kind).map_or(0, |(count, _)| *count)
    }
}
