//! What an RSA thread does for a batch of sign-ins.

use std::sync::Arc;

use saltgate_proto::crypto::{PublicKey, RsaError};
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
use crate::rekey::{KeyChoice, MasterKeys, ServedKeys};
use crate::secrets::{SecretError, Secrets};
use crate::store::{KeyVersion, NodeStore};
use crate::telemetry::Telemetry;

const BAD_TOKEN: &str = "the minion knows another master key, so its sign-in token did not decrypt \
    (this is not about a join token); if this master is the right one, delete the minion's \
    minion_master.pub";

const MOST_ROUNDS_WAITED: u8 = 8;

pub(super) struct Answer {
    pub reply: Option<Vec<u8>>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    /// Its token was opened in vain.
    pub is_costly: bool,
}

impl Answer {
    pub(super) fn failed(reason: impl ToString) -> Self {
        Self {
            reply: None,
            outcome: Outcome::Failed,
            reason: Some(reason.to_string()),
            is_costly: false,
        }
    }
}

/// What is known of a sign-in when it is queued.
pub(super) enum Ruling {
    Judged(Verdict),
    Recalled(Recalled),
}

impl Ruling {
    /// Of a sign-in that may be accepted.
    fn id(&self) -> Option<&MinionId> {
        match self {
            Self::Judged(Verdict::Accept { id, .. }) => Some(id),
            Self::Judged(Verdict::Decline { .. }) => None,
            Self::Recalled(recalled) => Some(recalled.id()),
        }
    }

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
    choice: KeyChoice,
    /// How many rounds it has sat out.
    waited: u8,
}

impl Prepared {
    /// Adds its answer to `done`, or gives it back if it needs another round.
    fn follow(
        mut self,
        progress: Result<Progress, RsaError>,
        master: &MasterKeys,
        done: &mut Vec<(Task, Answer)>,
    ) -> Option<Self> {
        let answer = match progress {
            Ok(Progress::Opened(token)) => {
                let is_settled = token.did_decrypt() || !self.choice.try_again();
                return Some(Self { token: is_settled.then_some(token), ..self });
            }
            Ok(Progress::Built(Built { bytes, bad_token })) => {
                let (outcome, reason) = match bad_token {
                    true => (Outcome::BadToken, Some(BAD_TOKEN.into())),
                    false => (self.content.1, self.content.2),
                };
                if outcome == Outcome::Accepted {
                    self.choice.note_pin(master);
                }
                let is_costly = bad_token || self.choice.is_costly;
                Answer { reply: Some(bytes), outcome, reason, is_costly }
            }
            Err(error) => Answer::failed(error),
        };
        done.push((*self.task, answer));
        None
    }
}

/// The sign-ins of the next round, by master key. A pass costs the same with empty lanes, so while
/// there are two keys and more sign-ins come, a few wait for others of their key.
fn take_round(batch: &mut Vec<Prepared>, is_busy: bool) -> Vec<Vec<Prepared>> {
    let mut groups = Vec::<Vec<Prepared>>::new();
    for each in batch.drain(..) {
        match groups.iter_mut().find(|group| Arc::ptr_eq(group[0].choice.key(), each.choice.key()))
        {
            Some(group) => group.push(each),
            None => groups.push(vec![each]),
        }
    }
    for group in groups.iter_mut().filter(|group| is_busy && group[0].choice.has_two_keys()) {
        let full = group.len() - group.len() % group[0].choice.key().key.backend().batch_size();
        if group[full..].iter().all(|each| each.waited < MOST_ROUNDS_WAITED) {
            batch.extend(group.drain(full..).map(|it| Prepared { waited: it.waited + 1, ..it }));
        }
    }
    groups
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
    pub master: Arc<MasterKeys>,
    pub secrets: Arc<dyn Secrets>,
    pub keys: Arc<dyn NodeStore>,
    pub telemetry: Arc<Telemetry>,
    pub hook: Option<WorkHook>,
}

impl Replier {
    /// Counts new faults, and shows which back end is in use.
    pub(super) fn report_backend(&self) {
        let (served, metrics) = (self.master.known(), &self.telemetry.metrics);
        let faults = served.all().map(|master| master.key.take_faults()).sum();
        if faults > 0 {
            metrics.rsa_faults.inc_by(faults);
            self.telemetry.trouble(
                "vector RSA gave a wrong result, which was not sent; AWS-LC takes over",
                &"the processor or its memory may be faulty; to keep AWS-LC after a restart, set \
                 rsa_backend = \"aws-lc\"",
            );
        }
        metrics.show_backend(served.wanted.key.backend());
    }

    /// The master keys as they are now. It blocks.
    pub(super) fn served(&self) -> Arc<ServedKeys> {
        let served = self.master.current();
        if self.master.take_retirement() {
            self.secrets.master_key_retired();
        }
        served
    }

    /// Works in rounds. Sign-ins that have come meanwhile join the next, so that the token of one
    /// and the signature of another share a pass.
    ///
    /// A panic costs only its own sign-in. It goes on to the pool once the others are answered.
    fn answer_all(&self, first: impl IntoIterator<Item = Box<Task>>) {
        let mut tasks = Vec::from_iter(first);
        let (mut panics, mut batch) = (Panics::default(), Vec::new());
        loop {
            let is_busy = tasks.len() >= self.batch_size();
            if !tasks.is_empty() {
                let served = self.served();
                let prepare = |task| panics.catch(|| self.prepare(task, &served))?;
                batch.extend(tasks.drain(..).filter_map(prepare));
            }
            let mut done = Vec::new();
            for group in take_round(&mut batch, is_busy) {
                let progress = panics.catch_each(&group, |group| self.advance(group));
                // A sign-in that is dropped unanswered knows that its thread panicked.
                let each = group.into_iter().zip(progress);
                batch.extend(
                    each.filter_map(|(it, made)| it.follow(made?, &self.master, &mut done)),
                );
            }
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
        self.master.known().wanted.key.backend().batch_size()
    }

    /// All of `batch` are under one key.
    fn advance(&self, batch: &[Prepared]) -> Vec<Result<Progress, RsaError>> {
        let Some(master) = batch.first().map(|first| first.choice.key()) else { return Vec::new() };
        let orders = batch.iter().map(|each| Order {
            challenge: &each.task.challenge,
            content: each.content.0.as_ref().map_err(|ret| *ret),
            token: each.token.as_ref(),
            opens_token: each.choice.opens_token,
        });
        let progress = handshake::advance(master, &Vec::from_iter(orders), &mut rand::rng());
        if progress.iter().any(Result::is_err) {
            self.report_backend();
        }
        progress
    }

    /// Gives `None` for a sign-in that is over already, or is handed back.
    fn prepare(&self, task: Box<Task>, served: &Arc<ServedKeys>) -> Option<Prepared> {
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
            Ok(content) => {
                let accepted = task.ruling.id().filter(|_| content.0.is_ok());
                let choice = KeyChoice::new(&self.master, served, &task.challenge, accepted);
                Some(Prepared { task, content, token: None, choice, waited: 0 })
            }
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
        let publish_key = self.secrets.publish_key(rules.rotation, task.arrived)?;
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
