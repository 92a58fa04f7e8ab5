//! The steps of a well-formed sign-in: check it, get a verdict, queue the reply.

use std::net::IpAddr;
use std::sync::Arc;

use saltgate_proto::handshake::Challenge;
use saltgate_proto::id::{IdError, MinionId};
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::wire::reply::{BAD_LOAD, Ret};
use saltgate_proto::wire::request::SignIn;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::leaving::{MasterFallback, Unanswered};
use super::replier::{Answer, Task};
use super::verdict::{Applicant, Verdict};
use super::{Auth, BusNews, Policy};
use crate::limits::{Rate, source};
use crate::telemetry::{BRIEF_WAIT, SignInRecord};

/// For a minion whose token did not decrypt: sign-ins a second, and the first burst.
const BAD_TOKEN_RATE: (u32, u32) = (1, 5);

/// A sign-in that has passed the checks that need no waiting.
///
/// It is handed on in a box, since each async function keeps room for its arguments until it ends.
pub struct CheckedSignIn<'a> {
    applicant: Result<Box<Applicant>, Verdict>,
    challenge: Challenge,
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
        let challenge = match Challenge::new(request, dialect, self.master()) {
            Ok(challenge) => challenge,
            Err(ret) => {
                let field = if ret == Ret::BadEncAlgo { "enc_algo" } else { "sig_algo" };
                entry.close(Outcome::Malformed, Some(&format_args!("{field} is unknown")));
                return Err(ret.plain());
            }
        };
        let applicant = Applicant::new(id, request, &policy).map_err(Verdict::refused);
        let applicant = applicant.map(|applicant| Box::new(Applicant { fallback, ..applicant }));
        Ok(Box::new(CheckedSignIn { applicant, challenge, policy, entry }))
    }

    /// Gives the reply, or `None` if the sign-in is shed.
    pub async fn finish(&self, begun: Box<CheckedSignIn<'_>>) -> Option<Vec<u8>> {
        self.finish_or_leave(begun).await.unwrap_or_default()
    }

    /// The same, but a sign-in that is left to the master gives its entry back, still open.
    pub async fn finish_or_leave<'a>(
        &self,
        begun: Box<CheckedSignIn<'a>>,
    ) -> Result<Option<Vec<u8>>, SignInRecord<'a>> {
        let CheckedSignIn { applicant, challenge, policy, mut entry } = *{ begun };
        let announced = self.announce.as_ref().zip(applicant.as_ref().ok());
        let announced = announced
            .map(|(announce, applicant)| (announce, applicant.id.clone(), applicant.text.clone()));
        match self.answer(applicant, challenge, policy, &mut entry).await {
            Ok(Answer { reply, outcome, reason }) => {
                let news = BusNews::SignIn { outcome, is_held: entry.is_held };
                announced.inspect(|(announce, id, text)| announce(id, text, news));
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

    async fn answer(
        &self,
        applicant: Result<Box<Applicant>, Verdict>,
        challenge: Challenge,
        policy: Arc<Policy>,
        entry: &mut SignInRecord<'_>,
    ) -> Result<Answer, Unanswered> {
        let deadline = entry.arrived + policy.rules.sign_in_wait;
        let soon = deadline.min(entry.arrived + BRIEF_WAIT);
        // By address and id together: anyone can claim an id, and fleets share an address.
        let sender = (source(entry.peer.address), entry.id.as_ref());
        let throttle = self.throttled.with(sender, |rate| rate.clone());
        if let Some(rate) = &throttle
            && !rate.turn_before(soon).await
        {
            return Err(ShedCause::RateLimited.into());
        }
        let judged_by = if policy.host_rule.is_some() { soon } else { deadline };
        let verdict = match applicant {
            Ok(applicant) => {
                // Boxed, so that its memory is free while the reply waits for an RSA thread.
                let judging = Box::pin(self.judge(&applicant, entry.peer, &policy));
                timeout_at(judged_by, judging).await.unwrap_or(Err(ShedCause::Expired.into()))?
            }
            Err(refusal) => refusal,
        };
        entry.is_held = matches!(verdict, Verdict::Decline { is_held: true, .. });
        let answer = self.queue_reply(verdict, challenge, policy, entry, deadline).await?;
        if answer.outcome == Outcome::BadToken || throttle.is_some() {
            self.update_throttle(sender, answer.outcome);
        }
        Ok(answer)
    }

    fn update_throttle(&self, sender: (IpAddr, Option<&MinionId>), outcome: Outcome) {
        self.throttled.with(sender, |rate| match outcome {
            Outcome::BadToken if rate.is_none() => {
                *rate = Some(Arc::new(Rate::new(BAD_TOKEN_RATE.0, BAD_TOKEN_RATE.1)));
            }
            Outcome::Accepted => *rate = None,
            _ => {}
        });
    }

    async fn queue_reply(
        &self,
        verdict: Verdict,
        challenge: Challenge,
        policy: Arc<Policy>,
        entry: &SignInRecord<'_>,
        deadline: Instant,
    ) -> Result<Answer, ShedCause> {
        let (sender, mut receiver) = oneshot::channel();
        let (class, arrived, queued) = (verdict.class(), entry.arrived.into_std(), Instant::now());
        let task = Task { verdict, challenge, policy, arrived, queued, deadline, sender };
        let ticket = self.replier.queue.push(class, entry.peer.address, arrived, Box::new(task));
        let ticket = ticket.ok_or(ShedCause::QueueFull)?;
        let answered = match timeout_at(deadline, &mut receiver).await {
            Ok(answered) => answered,
            Err(_) if ticket.cancel() => return Err(ShedCause::Expired),
            // A thread has it, and the reply may still be in time.
            Err(_) => receiver.await,
        };
        answered.unwrap_or_else(|_| Ok(Answer::failed("the RSA thread panicked")))
    }
}
