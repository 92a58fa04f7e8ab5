//! What an RSA thread does for a batch of sign-ins.

use std::sync::Arc;

use saltgate_proto::crypto::{MasterKey, PublicKey, RsaError};
use saltgate_proto::handshake::{self, Built, Challenge, Grant, OpenedToken, Order, Progress};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::wire::reply::Ret;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::recall::Recalled;
use super::verdict::Verdict;
use super::{Policy, WorkHook};
use crate::limits::pool::{JobSource, Panics};
use crate::limits::{Class, WorkQueue};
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

/// What is known of a sign-in when it is queued.
pub(super) enum Ruling {
    Judged(Verdict),
    Recalled(Recalled),
}

impl Ruling {
    pub(super) fn class(&self) -> Class {
        if let Self::Judged(verdict) = self { verdict.class() } else { Class::Known }
    }
}

/// A recalled sign-in that must be judged in full.
pub(super) struct HandedBack(pub Challenge);

/// A sign-in that waits for its reply.
pub(super) struct Task {
    pub ruling: Ruling,
    pub challenge: Challenge,
    pub policy: Arc<Policy>,
    pub arrived: std::time::Instant,
    pub queued: Instant,
    pub deadline: Instant,
    pub sender: oneshot::Sender<Result<Result<Answer, HandedBack>, ShedCause>>,
    /// Where its sender is waited on.
    pub runtime: Handle,
}

/// What a reply says, and how that is recorded.
type Content = (Result<Grant, Ret>, Outcome, Option<String>);

/// A sign-in with nothing left to do but its RSA.
struct Prepared {
    task: Box<Task>,
    content: Content,
    token: Option<OpenedToken>,
}

impl Prepared {
    /// Adds its answer to `done`, or gives it back if it needs another round.
    fn follow(
        self,
        progress: Result<Progress, RsaError>,
        done: &mut Vec<(Task, Answer)>,
    ) -> Option<Self> {
        let answer = match progress {
            Ok(Progress::Opened(token)) => return Some(Self { token: Some(token), ..self }),
            Ok(Progress::Built(Built { bytes, bad_token })) => {
                let (outcome, reason) = match bad_token {
                    true => (Outcome::BadToken, Some(BAD_TOKEN.into())),
                    false => (self.content.1, self.content.2),
                };
                Answer { reply: Some(bytes), outcome, reason }
            }
            Err(error) => Answer::failed(error),
        };
        done.push((*self.task, answer));
        None
    }
}

/// Wakes an I/O thread once for all. Woken for each, it would interrupt this thread each time.
fn deliver(done: Vec<(Task, Answer)>) {
    let is_shared = |runtime: &Handle| done.iter().all(|(it, _)| it.runtime.id() == runtime.id());
    let runtime = done.get(1).map(|(task, _)| task.runtime.clone()).filter(is_shared);
    let done = Vec::from_iter(done.into_iter().map(|(task, answer)| (task.sender, answer)));
    let send = || done.into_iter().for_each(|(sender, answer)| drop(sender.send(Ok(Ok(answer)))));
    match runtime {
        Some(runtime) => drop(runtime.spawn(async { send() })),
        None => send(),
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

    /// Works in rounds. Sign-ins that have come meanwhile join the next, so that the token of one
    /// and the signature of another share a pass.
    ///
    /// A panic costs only its own sign-in. It goes on to the pool once the others are answered.
    fn answer_all(&self, first: impl IntoIterator<Item = Box<Task>>) {
        let mut tasks = Vec::from_iter(first);
        let (mut panics, mut batch) = (Panics::default(), Vec::new());
        loop {
            batch.extend(tasks.drain(..).filter_map(|task| panics.catch(|| self.prepare(task))?));
            let progress = panics.catch_each(&batch, |batch| self.advance(batch));
            // A sign-in that is dropped unanswered knows that its thread panicked.
            let (each, mut done) = (batch.into_iter().zip(progress), Vec::new());
            batch = each.filter_map(|(it, progress)| it.follow(progress?, &mut done)).collect();
            deliver(done);
            if batch.is_empty() {
                return panics.resume(|| _ = self.telemetry.metrics.rsa_restarts.inc());
            }
            if panics.is_empty() {
                tasks = self.queue.waiting(self.batch_size());
            }
        }
    }

    fn batch_size(&self) -> usize {
        self.master.key.backend().batch_size()
    }

    fn advance(&self, batch: &[Prepared]) -> Vec<Result<Progress, RsaError>> {
        let orders = batch.iter().map(|each| Order {
            challenge: &each.task.challenge,
            content: each.content.0.as_ref().map_err(|ret| *ret),
            token: each.token.as_ref(),
        });
        let progress = handshake::advance(&self.master, &Vec::from_iter(orders), &mut rand::rng());
        if progress.iter().any(Result::is_err) {
            self.report_backend();
        }
        progress
    }

    /// Gives `None` for a sign-in that is over already, or is handed back.
    fn prepare(&self, task: Box<Task>) -> Option<Prepared> {
        let (now, metrics) = (Instant::now(), &self.telemetry.metrics);
        if now >= task.deadline || task.sender.is_closed() {
            let _ = task.sender.send(Err(ShedCause::Expired));
            return None;
        }
        let take_on = |verdict: &Verdict| {
            metrics.queue_wait.observe((now - task.queued).as_secs_f64());
            metrics.replies_built.inc();
            if let Some(hook) = &self.hook {
                hook(if let Verdict::Accept { id, .. } = verdict { Some(id) } else { None });
            }
        };
        let content = match &task.ruling {
            Ruling::Judged(verdict) => {
                take_on(verdict);
                self.content(verdict, &task)
            }
            Ruling::Recalled(recalled) => {
                let verdict = recalled.verdict(&*self.keys, &task.policy);
                let content = verdict.as_ref().map(|verdict| self.content(verdict, &task));
                let (Some(verdict), Some(granted @ Ok((Ok(_), ..)))) = (verdict, content) else {
                    let _ = task.sender.send(Ok(Err(HandedBack(task.challenge))));
                    return None;
                };
                metrics.cache_hits.inc();
                take_on(&verdict);
                granted
            }
        };
        match content {
            Ok(content) => Some(Prepared { task, content, token: None }),
            Err(error) => {
                let _ = task.sender.send(Ok(Ok(Answer::failed(error))));
                None
            }
        }
    }

    fn content(&self, verdict: &Verdict, task: &Task) -> Result<Content, SecretError> {
        Ok(match verdict {
            Verdict::Decline { ret, outcome, reason, .. } => (Err(*ret), *outcome, reason.clone()),
            Verdict::Accept { id, key, seen, .. } => match self.grant(id, key, *seen, task) {
                Err(SecretError::Unavailable(why)) => (Err(Ret::Wait), Outcome::Retry, Some(why)),
                grant => (Ok(grant?), Outcome::Accepted, None),
            },
        })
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
        let tasks = self.queue.next(self.batch_size())?;
        Some(Box::new(move || self.answer_all(tasks)))
    }

    fn close(&self) {
        self.queue.close();
    }

    fn panicked(&self) {
        self.telemetry.metrics.rsa_restarts.inc();
    }
}
