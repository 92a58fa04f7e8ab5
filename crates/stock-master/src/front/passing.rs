//! Sign-ins that the master answers: paced, kept while their minions wait, and in shadow mode compared.

use std::sync::{Arc, Weak};
use std::time::Duration;

use saltgate_core::answering::Received;
use saltgate_core::limits::{Charge, FREE_BYTES, source};
use saltgate_core::node::KeyHolder;
use saltgate_core::relay::{Class, QueuedRequest};
use saltgate_core::telemetry::SignInRecord;
use saltgate_core::tokens::TOKEN_GRAIN;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::reply::{BAD_LOAD, ReplyKind};
use saltgate_proto::wire::request::{Request, SignIn};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::master_run::MasterRun;
use super::{Front, Mode, Shared};

/// A sign-in that waits is looked at anew after this long, since rules and keys change. A minion
/// with Salt's default `auth_timeout` has sent another by then.
const ROUND: Duration = Duration::from_millis(5500);
/// What all waiting sign-ins may keep beyond [`FREE_BYTES`] each. A minion's has about 1 KiB.
pub(super) const KEPT_BYTES: usize = 64 << 20;
/// The copies of a sign-in that is passed on: as it came, in the queue, and in a trial's sample.
const COPIES: usize = 3;

/// A sign-in that may go to the master.
struct Cleared {
    queued: QueuedRequest,
    sample: Option<super::trial::Sample>,
    /// In shadow mode, what saltgate would have answered.
    foreseen: Option<Outcome>,
}

/// Or else the outcome, and the reason for it.
type Clearance = Result<Cleared, (Outcome, String)>;

impl Front {
    /// Room for so many copies of a sign-in while it waits, if there is any.
    pub(super) fn keep(&self, body: &[u8], copies: usize) -> Option<Charge<'_>> {
        let mut charge = self.kept.charge();
        charge.hold(FREE_BYTES + copies * body.len().saturating_sub(FREE_BYTES)).then_some(charge)
    }

    pub(super) fn pass<'a>(
        &'a self,
        run: &Arc<MasterRun>,
        request: &SignIn<'_>,
        body: &[u8],
        mut entry: SignInRecord<'a>,
    ) -> Received<'a> {
        let peer = entry.peer;
        entry.describe(request, MinionId::offered(request.id).ok().as_ref());
        let Some(charge) = self.keep(body, COPIES) else {
            entry.close(Outcome::Shed(ShedCause::QueueFull), None);
            return Received::SignIn(Box::pin(async { None }));
        };
        let (run, body) = (Arc::clone(run), Arc::<[u8]>::from(body));
        Received::Undecided(Box::pin(async move {
            match self.clear(&run, &body, peer).await {
                Ok(cleared) => {
                    let deadline = entry.arrived + run.rules.sign_in_wait;
                    let (run, body) = (Arc::downgrade(&run), (body, charge));
                    Received::SignIn(Box::pin(self.wait(run, cleared, body, entry, deadline)))
                }
                Err(objection) => Received::Reply(refuse(entry, objection)),
            }
        }))
    }

    async fn clear(&self, run: &Arc<MasterRun>, body: &Arc<[u8]>, peer: Peer) -> Clearance {
        let (shared, run, body) = (Arc::clone(&self.shared), Arc::clone(run), Arc::clone(body));
        let clear = async move {
            if let Some((mirroring, request)) = shared.mirroring.as_ref().zip(sign_in(&body)) {
                let objection = match run.files {
                    Some(_) => run.preview.mirror_objection(&request).await,
                    None => mirroring.objection(&request),
                };
                objection.map_or(Ok(()), Err)?;
            }
            shared.clear(&run, &body, peer)
        };
        self.lookups.run(clear).await
    }

    /// Offers a sign-in to the master, round after round.
    async fn wait(
        &self,
        run: Weak<MasterRun>,
        mut cleared: Cleared,
        (body, charge): (Arc<[u8]>, Charge<'_>),
        entry: SignInRecord<'_>,
        deadline: Instant,
    ) -> Option<Vec<u8>> {
        let peer = entry.peer;
        loop {
            let round_end = deadline.min(Instant::now() + ROUND);
            let cause = match self.ask_master(cleared.queued, &entry, round_end).await {
                Ok(Some(reply)) => {
                    if let Some(outcome) = cleared.foreseen {
                        let id = entry.claimed_id().unwrap_or_default();
                        self.compare(outcome, ReplyKind::of(&reply), id, peer.address);
                    }
                    if let Some(sample) = cleared.sample {
                        let (shared, run, reply) =
                            (Arc::clone(&self.shared), self.run(), reply.clone());
                        self.lookups
                            .run(async move { shared.trial.compare(&run, &sample, &reply) })
                            .await;
                    }
                    entry.close_passed(ReplyKind::of(&reply));
                    return Some(reply);
                }
                Ok(None) => ShedCause::Expired,
                Err(cause) => cause,
            };
            if cause == ShedCause::RateLimited {
                sleep_until(round_end).await;
            }
            // Before the round's end, the master lost it or the relay turned it away.
            if !(round_end..deadline).contains(&Instant::now()) {
                entry.close(Outcome::Shed(cause), None);
                return None;
            }
            let Some(run) = run.upgrade().filter(|run| Arc::ptr_eq(run, &self.run())) else {
                // saltgate may be the one to answer now, so it starts over like a resend.
                drop((entry, charge));
                let entry = SignInRecord::open(&self.shared.telemetry, peer);
                let received = self.sign_in(&sign_in(&body)?, &body, entry);
                drop(body);
                return timeout_at(deadline, received.reply()).await.ok()?;
            };
            cleared = match self.clear(&run, &body, peer).await {
                Ok(cleared) => cleared,
                Err(objection) => return Some(refuse(entry, objection)),
            };
        }
    }

    async fn ask_master(
        &self,
        queued: QueuedRequest,
        entry: &SignInRecord<'_>,
        deadline: Instant,
    ) -> Result<Option<Vec<u8>>, ShedCause> {
        let pace = self.pace.load_full();
        if !pace.turn_before(deadline).await {
            return Err(ShedCause::RateLimited);
        }
        entry.waits_for_master();
        let receipt = self.shared.relay.submit(queued).ok_or(ShedCause::QueueFull)?;
        Ok(receipt.reply(Some(deadline)).await)
    }
}

impl Shared {
    /// Applies saltgate's own rules. It blocks.
    fn clear(&self, run: &MasterRun, body: &[u8], peer: Peer) -> Clearance {
        let request = &sign_in(body).ok_or((Outcome::Malformed, "it is no sign-in".into()))?;
        let minion = MinionId::offered(request.id).ok();
        let foreseen = match run.mode {
            Mode::Answer => run.preview.objection(request, peer.address).map_or(Ok(None), Err)?,
            Mode::Shadow => run.preview.foresee(request, peer.address),
            Mode::Pass => None,
        };
        minion.iter().for_each(|id| self.telemetry.revoker.passed(id, peer.address));
        let sender = self.relay.sender(source(peer.address));
        let body = without_token(request, body);
        let sample = self.trial.sample(run, request, &body, peer.address);
        let queued = QueuedRequest { class: Class::SignIn, sender, minion, content: None, body };
        Ok(Cleared { queued, foreseen, sample })
    }
}

pub(super) fn sign_in(body: &[u8]) -> Option<SignIn<'_>> {
    if let Ok(Request::SignIn(request)) = Request::parse(body) { Some(request) } else { None }
}

/// Answers `bad load`: the master's key may be out of reach, and no other reply can do without it.
fn refuse(entry: SignInRecord<'_>, (outcome, reason): (Outcome, String)) -> Vec<u8> {
    entry.close(outcome, Some(&reason));
    BAD_LOAD.into()
}

/// Overwrites the join token, since the master may log a sign-in's grains or put them on its bus.
fn without_token(request: &SignIn<'_>, body: &[u8]) -> Vec<u8> {
    let mut blanked = body.to_vec();
    if let Some(token) = request.grains.as_ref().and_then(|grains| grains.bytes(TOKEN_GRAIN)) {
        // The request borrows from `body`.
        let start = token.as_ptr().addr().wrapping_sub(body.as_ptr().addr());
        blanked.iter_mut().skip(start).take(token.len()).for_each(|byte| *byte = b'*');
    }
    blanked
}
