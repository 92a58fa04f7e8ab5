//! One pass of the fleet through the server: each minion is started on time, and waited for.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Minion;
use super::attempt::{Attempt, MasterPub};
use crate::client::Dial;
use crate::fleet::Fleet;
use crate::plan::Plan;
use crate::progress::say;
use crate::tally::Tally;
use crate::verifier::{Decrypter, Signer};

const LAG_INTERVAL: Duration = Duration::from_millis(100);

/// What all passes of a run share.
pub struct Stage<D> {
    pub target: String,
    pub dialer: D,
    pub fleet: Arc<Fleet>,
    pub decrypter: Decrypter,
    pub signer: Signer,
    /// When minions stop sending and waiting. Replies that came before it are still verified.
    pub deadline: Instant,
}

/// What the minions of one pass share.
pub struct Pass<D> {
    pub stage: Arc<Stage<D>>,
    pub plan: Plan,
    /// The key that every minion has cached.
    pub master: Option<Arc<MasterPub>>,
    /// One for each connection that may be open.
    pub slots: Arc<Semaphore>,
    /// Of sign-ins.
    pub tally: Mutex<Tally>,
    pub pillars: Mutex<Tally>,
    /// The master key in the first accepting reply.
    pub offered_master: OnceLock<Arc<MasterPub>>,
}

impl<D: Dial> Pass<D> {
    pub fn new(stage: Arc<Stage<D>>, plan: Plan, master: Option<Arc<MasterPub>>) -> Arc<Self> {
        let slots = Arc::new(Semaphore::new(plan.in_flight));
        let (tally, pillars, offered_master) = Default::default();
        Arc::new(Self { stage, plan, master, slots, tally, pillars, offered_master })
    }

    /// Dropping the future stops every minion, and leaves the tally as it stands.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        let plan = self.plan;
        // Before the clock starts, so that making tokens does not count as latency.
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
            let slot = match timeout_at(self.stage.deadline, turn).await {
                Ok(slot) if Instant::now() < self.stage.deadline => slot?,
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

    /// Measures how late loadgen itself runs. This task waits in the same queue as the minions.
    async fn watch_lag(self: Arc<Self>) {
        loop {
            let due = Instant::now() + LAG_INTERVAL;
            sleep_until(due).await;
            let mut tally = self.tally.lock();
            tally.lag = tally.lag.max(due.elapsed());
        }
    }
}
