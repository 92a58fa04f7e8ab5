//! Asks all accepted minions, ahead of a change, what would keep their pins from being swapped.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use saltgate_core::rekey::{Finding, Hindrance};
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

/// A round ends when no minion has answered for this long. A minion that is connecting loses a job,
/// so there are two.
const QUIET: Duration = Duration::from_secs(5);
const ROUNDS: u32 = 2;
const MINIONS_PER_JOB: usize = 1000;
/// How many ids of each kind a report names.
const NAMED: usize = 1000;

pub(super) struct Survey {
    findings: BTreeMap<MinionId, Option<Finding>>,
    unasked: Vec<MinionId>,
    rounds: u32,
    last_news: Instant,
    pub(super) failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct HinderedMinion {
    pub id: MinionId,
    pub hindrances: Vec<Hindrance>,
}

#[derive(Serialize, Deserialize)]
pub struct SurveyReport {
    pub is_done: bool,
    /// Why the master took no job.
    pub failure: Option<String>,
    pub accepted: usize,
    /// Each count is followed by the first of its minions.
    pub hindered: (usize, Vec<HinderedMinion>),
    pub silent: (usize, Vec<MinionId>),
}

impl Survey {
    pub(super) fn new(accepted: BTreeSet<MinionId>) -> Self {
        let findings = accepted.into_iter().map(|id| (id, None)).collect();
        Self { findings, unasked: Vec::new(), rounds: 0, last_news: Instant::now(), failure: None }
    }

    /// Those to send a job to now.
    pub(super) fn next_minions(&mut self) -> Vec<MinionId> {
        let is_round_over = self.unasked.is_empty() && self.last_news.elapsed() >= QUIET;
        if self.rounds == 0 || (is_round_over && self.rounds < ROUNDS) {
            (self.unasked, self.rounds) = (self.silent().cloned().collect(), self.rounds + 1);
        }
        let minions = self.unasked.split_off(self.unasked.len().saturating_sub(MINIONS_PER_JOB));
        if !minions.is_empty() {
            self.last_news = Instant::now();
        }
        minions
    }

    pub(super) fn answered(&mut self, id: &MinionId, finding: Finding) {
        if self.findings.get_mut(id).is_some_and(|slot| slot.replace(finding).is_none()) {
            self.last_news = Instant::now();
        }
    }

    pub(super) fn findings(&self) -> impl Iterator<Item = (&MinionId, &Finding)> {
        self.findings.iter().filter_map(|(id, finding)| Some((id, finding.as_ref()?)))
    }

    pub(super) fn age(&self) -> Duration {
        self.last_news.elapsed()
    }

    fn silent(&self) -> impl Iterator<Item = &MinionId> {
        self.findings.iter().filter(|(_, finding)| finding.is_none()).map(|(id, _)| id)
    }

    pub(super) fn report(&self) -> SurveyReport {
        let hindered = || self.findings().filter(|(_, finding)| !finding.hindrances.is_empty());
        let named = hindered().take(NAMED).map(|(id, finding)| HinderedMinion {
            id: id.clone(),
            hindrances: finding.hindrances.clone(),
        });
        let silent = (self.silent().count(), self.silent().take(NAMED).cloned().collect());
        let has_waited = self.rounds == ROUNDS && self.unasked.is_empty() && self.age() >= QUIET;
        SurveyReport {
            is_done: silent.0 == 0 || has_waited,
            failure: self.failure.clone(),
            accepted: self.findings.len(),
            hindered: (hindered().count(), named.collect()),
            silent,
        }
    }
}
