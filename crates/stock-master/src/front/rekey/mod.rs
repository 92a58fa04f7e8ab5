//! A change of the master's key in front of a stock master: the jobs that swap pins, and pillar for
//! the minions that wait for theirs.

mod master_link;
mod mover;
mod rescue;
mod survey;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use saltgate_core::rekey::{Finding, Record, Rekeying, Side};
use saltgate_core::state::Folder;
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::value::{Map, Value};

pub(super) use mover::start;
use survey::Survey;
pub use survey::SurveyReport;

/// How many jobs' returns are waited for. That is half an hour of them.
const REMEMBERED_JOBS: usize = 1024;

/// What the thread that sends the jobs shares with the checks of minions' requests.
pub(super) struct PinJobs {
    pub rekeying: Arc<Rekeying>,
    sent: Mutex<VecDeque<SentJob>>,
    survey: Mutex<Option<Survey>>,
    /// During a change: the key that the master signs pillar with.
    masters_side: Mutex<Option<Side>>,
}

#[derive(Clone)]
struct SentJob {
    jid: String,
    /// `None` for a survey.
    change: Option<Arc<Record>>,
    fetches_pillar: bool,
}

impl PinJobs {
    pub(super) fn new(rekeying: Arc<Rekeying>) -> Self {
        let (sent, survey, masters_side) = Default::default();
        Self { rekeying, sent, survey, masters_side }
    }

    /// Of the latest survey. With a `store`, a new one begins, of its accepted minions.
    pub(super) fn report(&self, store: Option<&Store>) -> anyhow::Result<SurveyReport> {
        if let Some(accepted) = store.map(|store| store.list(Folder::Accepted)).transpose()? {
            *self.survey.lock() = Some(Survey::new(accepted));
        }
        self.survey.lock().as_ref().map(Survey::report).context("it is asking no minion")
    }

    fn expect(&self, job: SentJob) {
        let mut sent = self.sent.lock();
        sent.push_front(job);
        sent.truncate(REMEMBERED_JOBS);
    }

    /// Looks at a request that `id` is proven to have sent.
    pub(super) fn read_return(&self, id: &MinionId, load: &Map<'_>) {
        if self.sent.lock().is_empty() {
            return;
        }
        match load.bytes("cmd") {
            Some(b"_return") => self.take(id, load.bytes("jid"), load.get("return")),
            // A syndic runs no job. The minion on its host does, and has the same id and pki_dir.
            Some(b"_syndic_return") => {
                let jobs = load.get("load").and_then(Value::items).into_iter().flatten();
                for job in jobs.filter_map(map) {
                    let own = job.get("return").and_then(map).and_then(|it| it.get(id.as_str()));
                    let returned = own.and_then(map).and_then(|own| own.get("return"));
                    self.take(id, job.bytes("jid"), returned);
                }
            }
            _ => {}
        }
    }

    fn take(&self, id: &MinionId, jid: Option<&[u8]>, returned: Option<Value<'_>>) {
        let job = self.sent.lock().iter().find(|job| Some(job.jid.as_bytes()) == jid).cloned();
        let Some((job, finding)) = job.and_then(|job| Some((job, Finding::of(returned?)))) else {
            return;
        };
        match &job.change {
            Some(record) => self.rekeying.pins.update(record, id, |pin| {
                finding.apply(record, pin);
                pin.lacks_pillar &= !job.fetches_pillar || pin.key != Some(record.wanted);
            }),
            None => self.survey.lock().iter_mut().for_each(|it| it.answered(id, finding.clone())),
        }
    }
}

fn map(value: Value<'_>) -> Option<Map<'_>> {
    value.map().ok()?
}
