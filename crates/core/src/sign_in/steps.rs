//! The steps of a well-formed sign-in: check it, get a verdict, queue the reply.

use std::net::IpAddr;
use std::sync::Arc;

use saltgate_proto::handshake::Challenge;
use saltgate_proto::id::{IdError, MinionId};
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::reply::{BAD_LOAD, Ret};
use saltgate_proto::wire::request::SignIn;
use saltgate_proto::wire::sealed;
use saltgate_proto::wire::value::Map;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::leaving::{MasterFallback, Unanswered};
use super::recall::Recalled;
use super::replier::{Answer, HandedBack, Ruling, Task};
use super::verdict::{Applicant, Verdict};
use super::{Auth, BusNews, Policy};
use crate::answering::{Answering, Received};
use crate::joins::Evidence;
use crate::limits::{Rate, source};
use crate::telemetry::{BRIEF_WAIT, SignInRecord};

/// For a minion whose token did not decrypt: sign-ins a second, and the first burst.
const BAD_TOKEN_RATE: (u32, u32) = (1, 5);

/// A sign-in that has passed the checks that need no waiting.
///
/// It is handed on in a box, since each async function keeps room for its arguments until it ends.
pub struct CheckedSignIn<'a> {
    /// Or else what is wrong with the id or the key.
    applicant: Result<Arc<Applicant>, String>,
    /// The offered grains, packed, until they are compared with `autosign_grains_dir`.
    unchecked_grains: Option<Vec<u8>>,
    /// The same for a platform's word.
    evidence: Option<Evidence>,
    /// There if a master is behind this node.
    fallback: Option<MasterFallback>,
    /// There unless the sign-in is with an RSA thread.
    challenge: Option<Challenge>,
    policy: Arc<Policy>,
    entry: SignInRecord<'a>,
}

impl Auth {
    /// Does those checks, and keeps only what the rest will need. An error is the reply.
    /// With a `fallback`, a sign-in that cannot be judged here may be left to the master.
    pub fn begin<'a>(
        &self,
        request: &SignIn<'_>,
        mut entry: SignInRecord<'a>,
        fallback: Option<MasterFallback>,
    ) -> Result<Box<CheckedSignIn<'a>>, Vec<u8>> {
        let policy = self.policy();
        let id = MinionId::offered(request.id);
        entry.describe(request, id.as_ref().ok());
        let minimum = policy.rules.minimum_version;
        if request.version < minimum {
            let reason =
                format_args!("minimum_auth_version is {minimum}; upgrade the minion, or lower it");
            entry.close(Outcome::TooOld, Some(&reason));
            return Err(BAD_LOAD.into());
        }
        if let Err(fault @ (IdError::Nul | IdError::NotText)) = id {
            entry.close(Outcome::Refused, Some(&fault));
            return Err(BAD_LOAD.into());
        }
        let algorithms = policy.rules.algorithms.as_ref();
        if let Some((ret, reason)) = algorithms.and_then(|it| it.refusal(request)) {
            entry.close(Outcome::Malformed, Some(&reason));
            return Err(ret.plain());
        }
        let dialect = entry.peer.transport.dialect();
        let challenge = match Challenge::new(request, dialect) {
            Ok(challenge) => Some(challenge),
            Err(ret) => {
                let field = if ret == Ret::BadEncAlgo { "enc_algo" } else { "sig_algo" };
                entry.close(Outcome::Malformed, Some(&format_args!("{field} is unknown")));
                return Err(ret.plain());
            }
        };
        let applicant = Applicant::new(id, request, &policy).map(Arc::new);
        let grains = request.grains.as_ref().filter(|_| policy.rules.autosign.grains_dir.is_some());
        let unchecked_grains = grains.map(packed);
        let chain = entry.client_chain.take();
        let evidence = applicant.as_ref().ok().and_then(|applicant| {
            self.evidence(applicant, request.grains.as_ref(), chain.as_ref(), &policy)
        });
        Ok(Box::new(CheckedSignIn {
            evidence,
            applicant,
            unchecked_grains,
            fallback,
            challenge,
            policy,
            entry,
        }))
    }

    /// Hands a sign-in to `finish`, once its grains and its proof are checked. They may be large,
    /// so until then they count against their connection.
    pub fn then<'a>(
        &self,
        mut begun: Box<CheckedSignIn<'a>>,
        finish: impl FnOnce(Box<CheckedSignIn<'a>>) -> Answering<'a> + Send + 'a,
    ) -> Received<'a> {
        let (grains, evidence) = (begun.unchecked_grains.take(), begun.evidence.take());
        let is_unchecked = grains.is_some() || evidence.is_some();
        let Some(auth) = is_unchecked.then(|| self.this.upgrade()).flatten() else {
            return Received::SignIn(finish(begun));
        };
        Received::Undecided(Box::pin(async move {
            let applicant = begun.take_applicant();
            let (policy, keys) = (Arc::clone(&begun.policy), Arc::clone(auth.keys()));
            let checking = auth.lookups.run(async move {
                let mut it = Arc::into_inner(applicant?).ok_or("it is being judged already")?;
                if let Some(evidence) = evidence {
                    it.check_evidence(&evidence, &*keys, &policy).await;
                }
                let grains = grains.as_deref().and_then(sealed::map);
                Ok(it.check_grains(grains.as_ref(), &policy).into())
            });
            begun.applicant = checking.await;
            Received::SignIn(finish(begun))
        }))
    }

    /// Gives the reply, or `None` if the sign-in is shed.
    pub async fn finish(&self, begun: Box<CheckedSignIn<'_>>) -> Option<Vec<u8>> {
        self.finish_or_leave(begun).await.unwrap_or_default()
    }

    /// The same, but a sign-in that is left to the master gives its entry back, still open.
    pub async fn finish_or_leave<'a>(
        &self,
        mut begun: Box<CheckedSignIn<'a>>,
    ) -> Result<Option<Vec<u8>>, SignInRecord<'a>> {
        let answered = self.answer(&mut begun).await;
        let CheckedSignIn { applicant, entry, .. } = *begun;
        match answered {
            Ok(Answer { reply, outcome, reason, .. }) => {
                if let (Some(announce), Ok(who)) = (&self.announce, applicant) {
                    announce(
                        &who.id,
                        &who.text,
                        BusNews::SignIn { outcome, is_held: entry.is_held },
                    );
                }
                entry.close(outcome, reason.as_ref().map(|reason| reason as _));
                Ok(reply)
            }
            Err(Unanswered::Shed(cause)) => {
                entry.close(Outcome::Shed(cause), None);
                Ok(None)
            }
            Err(Unanswered::LeftToMaster) => Err(entry),
        }
    }

    async fn answer(&self, begun: &mut CheckedSignIn<'_>) -> Result<Answer, Unanswered> {
        let throttle = self.throttled.with(begun.sender(), |rate| rate.clone());
        if let Some(rate) = &throttle
            && !rate.turn_before(begun.brief_deadline(begun.entry.arrived)).await
        {
            return Err(ShedCause::RateLimited.into());
        }
        let (mut answer, mut judging_from) = (None, begun.entry.arrived);
        let recall = |applicant| Recalled::of(applicant, begun.entry.peer.address, &**self.keys());
        if let Some(recalled) = begun.applicant.as_ref().ok().and_then(recall) {
            answer = self.queue_reply(Ruling::Recalled(recalled), begun)?.await?;
            let id = begun.entry.id.as_ref().filter(|_| answer.is_some());
            id.inspect(|id| self.reads.succeeded(Some(id)));
            // The wait for an RSA thread is not the admission rule's time.
            judging_from = Instant::now();
        }
        if answer.is_none() {
            let has_proof = begun.applicant.as_ref().is_ok_and(|it| it.has_proof());
            // Boxed, so that its memory is free while the reply waits for an RSA thread.
            let verdict = Box::pin(self.verdict(begun, judging_from)).await?;
            begun.entry.is_held = matches!(verdict, Verdict::Decline { is_held: true, .. });
            if has_proof && matches!(verdict, Verdict::Decline { .. }) {
                let (arrived, wait) = (begun.entry.arrived, begun.policy.rules.sign_in_wait);
                Box::pin(self.failed_proofs.wait_for_turn(arrived, wait)).await;
            }
            answer = self.queue_reply(Ruling::Judged(verdict), begun)?.await?;
        }
        let answer = answer.unwrap_or_else(|| Answer::failed("a judged sign-in was handed back"));
        if answer.is_costly || throttle.is_some() {
            self.update_throttle(begun.sender(), &answer);
        }
        Ok(answer)
    }

    async fn verdict(
        &self,
        begun: &mut CheckedSignIn<'_>,
        from: Instant,
    ) -> Result<Verdict, Unanswered> {
        // Only an announcement needs it afterwards.
        let applicant =
            if self.announce.is_some() { begun.applicant.clone() } else { begun.take_applicant() };
        let applicant = match applicant {
            Ok(applicant) => applicant,
            Err(fault) => return Ok(Verdict::refused(fault)),
        };
        let (auth, fallback) = (self.this.upgrade(), begun.fallback.take());
        let (policy, peer) = (Arc::clone(&begun.policy), begun.entry.peer);
        let deadline =
            if policy.host_rule.is_some() { begun.brief_deadline(from) } else { begun.deadline() };
        let judging = self.lookups.run(async move {
            let auth = auth.ok_or(ShedCause::Abandoned)?;
            auth.judge((&applicant, fallback.as_ref()), peer, &policy).await
        });
        timeout_at(deadline, judging).await.unwrap_or(Err(ShedCause::Expired.into()))
    }

    fn update_throttle(&self, sender: (IpAddr, Option<&MinionId>), answer: &Answer) {
        self.throttled.with(sender, |rate| match answer.outcome {
            _ if answer.is_costly => {
                rate.get_or_insert_with(|| Rate::new(BAD_TOKEN_RATE.0, BAD_TOKEN_RATE.1).into());
            }
            Outcome::Accepted => *rate = None,
            _ => {}
        });
    }

    /// Queues the sign-in at once. The future gives `None` if it is handed back.
    fn queue_reply(
        &self,
        ruling: Ruling,
        begun: &mut CheckedSignIn<'_>,
    ) -> Result<impl Future<Output = Result<Option<Answer>, ShedCause>>, ShedCause> {
        let (class, deadline) = (ruling.class(), begun.deadline());
        let (arrived, (sender, mut receiver)) =
            (begun.entry.arrived.into_std(), oneshot::channel());
        let task = Box::new(Task {
            ruling,
            challenge: begun.challenge.take().ok_or(ShedCause::Abandoned)?,
            policy: Arc::clone(&begun.policy),
            arrived,
            queued: Instant::now(),
            deadline,
            sender,
            runtime: Handle::current(),
        });
        let ticket = self.replier.queue.push(class, begun.entry.peer.address, arrived, task);
        let ticket = ticket.ok_or(ShedCause::QueueFull)?;
        Ok(async move {
            let answered = match timeout_at(deadline, &mut receiver).await {
                Ok(answered) => answered,
                Err(_) if ticket.cancel() => return Err(ShedCause::Expired),
                // A thread has it, and the reply may still be in time.
                Err(_) => receiver.await,
            };
            let answered =
                answered.unwrap_or_else(|_| Ok(Ok(Answer::failed("the RSA thread panicked"))));
            Ok(answered?.map_err(|HandedBack(challenge)| begun.challenge = Some(challenge)).ok())
        })
    }
}

impl CheckedSignIn<'_> {
    fn take_applicant(&mut self) -> Result<Arc<Applicant>, String> {
        std::mem::replace(&mut self.applicant, Err(String::new()))
    }

    fn deadline(&self) -> Instant {
        self.entry.arrived + self.policy.rules.sign_in_wait
    }

    fn brief_deadline(&self, from: Instant) -> Instant {
        self.deadline().min(from + BRIEF_WAIT)
    }

    /// By address and id together: anyone can claim an id, and fleets share an address.
    fn sender(&self) -> (IpAddr, Option<&MinionId>) {
        (source(self.entry.peer.address), self.entry.id.as_ref())
    }
}

fn packed(map: &Map<'_>) -> Vec<u8> {
    let mut packer = Packer::new(Dialect::Raw);
    packer.map(map.entries().count());
    map.entries().for_each(|(name, value)| _ = packer.text(name).raw(value.raw()));
    packer.finish()
}
