//! What an RSA thread does for a batch of sign-ins.

use std::sync::Arc;

use saltgate_proto::crypto::{MasterKey, PublicKey, RsaError};
use saltgate_proto::handshake::{self, Built, Challenge, Grant};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::wire::reply::Ret;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::verdict::Verdict;
use super::{Policy, WorkHook};
use crate::limits::WorkQueue;
use crate::limits::pool::{JobSource, Panics};
use crate::secrets::{PublishTerms, SecretError, Secrets};
use crate::store::{KeyVersion, NodeStore};
use crate::telemetry::Telemetry;

const BAD_TOKEN: &str = "the minion knows another master key, so its sign-in token did not decrypt \
    (this is not about a join token); if this master is the right one, delete the minion's \
    minion_master.pub";

pub(super) struct Answer {
    pub reply: Option<Vec<u8>>,
    pub outcome: Outcome,
    pub reason: Option<String>,
}

impl Answer {
    pub(super) fn failed(reason: impl ToString) -> Self {
        Self { reply: None, outcome: Outcome::Failed, reason: Some(reason.to_string()) }
    }
}

/// A sign-in that waits for its reply.
pub(super) struct Task {
    pub verdict: Verdict,
    pub challenge: Challenge,
    pub policy: Arc<Policy>,
    pub arrived: std::time::Instant,
    pub queued: Instant,
    pub deadline: Instant,
    pub sender: oneshot::Sender<Result<Answer, ShedCause>>,
}

/// A sign-in with nothing left to do but its RSA.
struct Prepared {
    task: Box<Task>,
    content: Result<Grant, Ret>,
    outcome: Outcome,
    reason: Option<String>,
}

impl Prepared {
    fn finish(self, built: Result<Built, RsaError>) {
        let answer = built.map_or_else(Answer::failed, |Built { bytes, bad_token }| {
            let (outcome, reason) = match bad_token {
                true => (Outcome::BadToken, Some(BAD_TOKEN.into())),
                false => (self.outcome, self.reason),
            };
            Answer { reply: Some(bytes), outcome, reason }
        });
        let _ = self.task.sender.send(Ok(answer));
    }
}

/// What the RSA threads share.
pub(super) struct Replier {
    pub queue: WorkQueue<Box<Task>>,
    pub master: MasterKey,
    pub secrets: Arc<dyn Secrets>,
    pub keys: Arc<dyn NodeStore>,
    pub telemetry: Arc<Telemetry>,
    pub hook: Option<WorkHook>,
}

impl Replier {
    /// Counts new faults, and shows which back end is in use.
    pub(super) fn report_backend(&self) {
        let (key, metrics) = (&self.master.key, &self.telemetry.metrics);
        let faults = key.take_faults();
        if faults > 0 {
            metrics.rsa_faults.inc_by(faults);
            self.telemetry.trouble(
                "vector RSA gave a wrong result, which was not sent; AWS-LC takes over",
                &"suspect the processor or its memory; rsa_backend = \"aws-lc\" makes this last",
            );
        }
        metrics.show_backend(key.backend());
    }

    /// A panic costs only its own sign-in. It goes on to the pool once the others are answered.
    fn answer_all(&self, tasks: impl Iterator<Item = Box<Task>>) {
        let mut panics = Panics::default();
        let batch: Vec<_> = tasks.filter_map(|task| panics.catch(|| self.prepare(task))?).collect();
        let replies = panics.catch_each(&batch, |batch| self.build(batch));
        // A sign-in that is dropped unanswered knows that its thread panicked.
        for (each, built) in batch.into_iter().zip(replies) {
            if let Some(built) = built {
                each.finish(built);
            }
        }
        panics.resume(|| _ = self.telemetry.metrics.rsa_restarts.inc());
    }

    fn build(&self, batch: &[Prepared]) -> Vec<Result<Built, RsaError>> {
        let orders = batch
            .iter()
            .map(|each| (&each.task.challenge, each.content.as_ref().map_err(|ret| *ret)));
        let replies = handshake::replies(&self.master, &Vec::from_iter(orders), &mut rand::rng());
        if replies.iter().any(Result::is_err) {
            self.report_backend();
        }
        replies
    }

    /// Gives `None` for a sign-in that is over already.
    fn prepare(&self, mut task: Box<Task>) -> Option<Prepared> {
        let (now, metrics) = (Instant::now(), &self.telemetry.metrics);
        if now >= task.deadline || task.sender.is_closed() {
            let _ = task.sender.send(Err(ShedCause::Expired));
            return None;
        }
        metrics.queue_wait.observe((now - task.queued).as_secs_f64());
        metrics.replies_built.inc();
        if let Some(hook) = &self.hook {
            hook(if let Verdict::Accept { id, .. } = &task.verdict { Some(id) } else { None });
        }
        let (content, outcome, reason) = match task.verdict {
            Verdict::Decline { ret, outcome, ref mut reason, .. } => {
                (Err(ret), outcome, reason.take())
            }
            Verdict::Accept { ref id, ref key, seen, .. } => match self.grant(id, key, seen, &task)
            {
                Ok(grant) => (Ok(grant), Outcome::Accepted, None),
                Err(SecretError::Unavailable(why)) => (Err(Ret::Wait), Outcome::Retry, Some(why)),
                Err(error) => {
                    let _ = task.sender.send(Ok(Answer::failed(error)));
                    return None;
                }
            },
        };
        Some(Prepared { task, content, outcome, reason })
    }

    fn grant(
        &self,
        id: &MinionId,
        minion_key: &PublicKey,
        seen: KeyVersion,
        task: &Task,
    ) -> Result<Grant, SecretError> {
        let rules = &task.policy.rules;
        // The publish key first, and then the check. In the other order, a minion revoked in
        // between would get the very key that was made to shut it out.
        let terms = PublishTerms { master: &self.master.key, rotation: rules.rotation };
        let publish_key = self.secrets.publish_key(terms, task.arrived)?;
        if !self.keys.still_stands(id, seen)? {
            return Err(SecretError::Unavailable("the key changed meanwhile".into()));
        }
        Ok(Grant {
            minion_key: minion_key.clone(),
            publish_key,
            session_key: self.secrets.session_key(id, minion_key, rules.rotation.lifetime)?,
            publish_port: rules.publish_port,
        })
    }
}

impl JobSource for Replier {
    fn next(self: Arc<Self>) -> Option<Box<dyn FnOnce() + Send>> {
        let tasks = self.queue.next(self.master.key.backend().batch_size())?;
        Some(Box::new(move || self.answer_all(tasks.into_iter())))
    }

    fn close(&self) {
        self.queue.close();
    }

    fn panicked(&self) {
        self.telemetry.metrics.rsa_restarts.inc();
    }
}
