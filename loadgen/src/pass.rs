//! One pass of the fleet through the server: each minion is started on time, and waited for.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rand::RngExt;
use saltgate_proto::crypto::Hash;
use saltgate_proto::wire::framing::Transport;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::backoff::Retry;
use crate::client::Dial;
use crate::fleet::Fleet;
use crate::minion::Minion;
use crate::minion::attempt::{Attempt, MasterPub};
use crate::progress::say;
use crate::schedule::Schedule;
use crate::seed::{Purpose, Seed};
use crate::tally::Tally;
use crate::verifier::Verifier;

const LAG_INTERVAL: Duration = Duration::from_millis(100);

/// What the minions of a pass do.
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
    /// The share of minions that do a real minion's RSA.
    pub verify: f64,
    pub seed: Seed,
    pub fetches_pillar: bool,
    /// Whether to say when the clock starts.
    pub announces: bool,
}

/// What they share.
pub struct Pass<D> {
    pub plan: Plan,
    pub target: String,
    pub dialer: Arc<D>,
    pub fleet: Arc<Fleet>,
    pub verifier: Verifier,
    /// The key that every minion has cached.
    pub master: Option<Arc<MasterPub>>,
    /// When minions stop sending and waiting. Replies that came before it are still verified.
    pub deadline: Instant,
    /// One for each connection that may be open.
    pub slots: Arc<Semaphore>,
    /// Of sign-ins.
    pub tally: Mutex<Tally>,
    pub pillars: Mutex<Tally>,
    /// The master key in the first accepting reply.
    pub offered_master: OnceLock<Vec<u8>>,
}

impl<D: Dial> Pass<D> {
    /// Dropping the future stops every minion, and leaves the tally as it stands.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        let plan = self.plan;
        // Before the clock starts, so that making tokens is in nobody's latency.
        let mut attempts = Vec::with_capacity(plan.minions as usize);
        for _ in 0..plan.minions {
            attempts.push(Attempt::new(self.master.as_deref(), plan.hash)?);
            tokio::task::coop::consume_budget().await;
        }
        let started = Instant::now();
        self.tally.lock().started = started;
        self.pillars.lock().started = started;
        if plan.announces {
            say("the clock has started");
        }

        // In a set, so that it stops with the pass.
        let mut watcher = JoinSet::new();
        watcher.spawn(self.clone().watch_lag());
        let mut minions = JoinSet::new();
        for ((index, attempt), verifies) in (0..).zip(attempts).zip(plan.sample()) {
            let planned_start = started + plan.schedule.start_of(index, plan.minions);
            let turn = async {
                // Even a timer that is due waits for the next tick.
                if planned_start > Instant::now() {
                    sleep_until(planned_start).await;
                }
                if plan.in_waves && (index as usize).is_multiple_of(plan.in_flight) {
                    let all = u32::try_from(plan.in_flight).unwrap_or(u32::MAX);
                    drop(self.slots.acquire_many(all).await?);
                }
                self.slots.clone().acquire_owned().await
            };
            let slot = match timeout_at(self.deadline, turn).await {
                Ok(slot) if Instant::now() < self.deadline => slot?,
                _ => break,
            };
            let minion = Minion { pass: self.clone(), index, planned_start, verifies };
            minions.spawn(minion.start(attempt, slot));
            while let Some(finished) = minions.try_join_next() {
                finished??;
            }
        }
        while let Some(finished) = minions.join_next().await {
            finished??;
        }
        Ok(())
    }

    /// Waits in the same queue as the minions, so it is as late as they are.
    async fn watch_lag(self: Arc<Self>) {
        loop {
            let due = Instant::now() + LAG_INTERVAL;
            sleep_until(due).await;
            let mut tally = self.tally.lock();
            tally.lag = tally.lag.max(due.elapsed());
        }
    }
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
    fn sample(self) -> impl Iterator<Item = bool> {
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
