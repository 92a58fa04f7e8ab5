//! One simulated minion, from its planned start until it is in or has stopped.

pub mod attempt;
mod grains;
mod line;
pub mod pass;
mod pillar;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout_at};

use self::attempt::{Acceptance, Attempt};
use self::line::Line;
use self::pass::Pass;
use self::pillar::{PillarReply, request};
use crate::backoff::Errand;
use crate::client::Dial;
use crate::failure::{Failure, Kind};
use crate::fleet::Sealed;
use crate::seed::Purpose;

pub struct Minion<D> {
    pub pass: Arc<Pass<D>>,
    pub index: u32,
    pub planned_start: Instant,
    /// Whether it is in the sample that decrypts its replies.
    pub verifies: bool,
}

impl<D: Dial> Minion<D> {
    /// Records its results in the pass's tallies. An error is loadgen's own, never the server's.
    pub async fn start(self, mut attempt: Attempt, slot: OwnedSemaphorePermit) -> Result<()> {
        let pass = &*self.pass;
        let (retry, deadline) = (pass.plan.retry, pass.stage.deadline);
        let mut line = Line::new(pass, slot);
        // Made at the first pause, which most minions never have.
        let mut jitter = None;
        let (mut is_counted, mut has_hurried) = (false, false);
        for earlier in 0.. {
            let id = pass.stage.fleet.id(self.index);
            let public_pem = pass.stage.fleet.public_pem(self.index)?;
            let envelope = attempt.envelope(&id, &public_pem, pass.plan.transport.dialect());
            // Boxed, so that a minion that waits for the verifier holds little memory.
            let asking = Box::pin(timeout_at(deadline, line.ask(Errand::SignIn, envelope)));
            let Ok(reply) = asking.await else { break };
            let mut arrived = Instant::now();
            let mut hurries = false;
            if let Some(reply) = reply {
                match self.judge(reply, attempt, &mut line).await? {
                    Ok(session) => {
                        if !std::mem::replace(&mut is_counted, true) {
                            pass.tally.lock().succeeded(self.planned_start, arrived, self.verifies);
                        }
                        let Some(session) = session else { break };
                        match Box::pin(self.fetch_pillar(session, &mut line)).await? {
                            Fetch::Over => break,
                            Fetch::TurnedAway => hurries = !has_hurried,
                            Fetch::Failed => {}
                        }
                        arrived = Instant::now();
                    }
                    Err(failure) if failure.kind.is_final() => {
                        pass.tally.lock().failed(failure);
                        break;
                    }
                    Err(failure) => pass.tally.lock().failed(failure),
                }
            }
            has_hurried = hurries;
            if !hurries {
                let stream = || Box::new(pass.plan.seed.stream(Purpose::Jitter, self.index));
                let resume = arrived + retry.pause(earlier, jitter.get_or_insert_with(stream));
                sleep_until(resume.min(deadline)).await;
                if resume >= deadline {
                    break;
                }
            }
            attempt = Attempt::new(pass.master.as_deref(), pass.plan.hash)?;
        }
        Ok(())
    }

    /// Frees the connection before the slow checks, so that they hold up no other minion.
    /// Gives the encrypted session key to a minion that goes on to fetch pillar.
    async fn judge(
        &self,
        bytes: Vec<u8>,
        attempt: Attempt,
        line: &mut Line<'_, D>,
    ) -> Result<Result<Option<Vec<u8>>, Failure>> {
        let pass = &self.pass;
        let read = Acceptance::read(&bytes, &attempt, pass.master.as_ref(), &pass.offered_master);
        drop(bytes);
        match &read {
            Err(Failure { kind: Kind::Pending, .. }) => line.hold(),
            _ => line.hang_up(),
        }
        let accepted = match read {
            Ok(accepted) => accepted,
            Err(failure) => return Ok(Err(failure)),
        };
        let session = pass.plan.fetches_pillar.then(|| accepted.session());
        if !self.verifies {
            return Ok(Ok(session));
        }
        pass.tally.lock().being_verified += 1;
        let opened = pass.stage.decrypter.run(accepted.sealed(self.index, &attempt)).await?;
        pass.tally.lock().being_verified -= 1;
        Ok(accepted.verify(opened, &attempt).map(|()| session))
    }

    /// `session` is the key as the sign-in reply had it.
    async fn fetch_pillar(&self, session: Vec<u8>, line: &mut Line<'_, D>) -> Result<Fetch> {
        let (pass, index) = (&*self.pass, self.index);
        let (fleet, plan) = (pass.stage.fleet.clone(), pass.plan);
        let nonce = format!("{:032x}", rand::random::<u128>());
        let (sent_nonce, dialect) = (nonce.clone(), plan.transport.dialect());
        let making = pass.stage.signer.run(Box::new(move || {
            let own = fleet.private_key(index)?;
            request(&fleet.id(index), &own, &session, &sent_nonce, plan.hash, dialect)
        }));
        let Some(envelope) = making.await?? else {
            return Ok(self.failed(Kind::BadSecret.into()));
        };
        let asking = timeout_at(pass.stage.deadline, line.ask(Errand::Pillar, envelope));
        let Ok(reply) = asking.await else { return Ok(Fetch::Over) };
        let Some(reply) = reply else { return Ok(Fetch::Failed) };
        let arrived = Instant::now();
        line.hang_up();
        let reply = match PillarReply::read(&reply) {
            Ok(reply) => reply,
            Err(failure) => {
                self.failed(failure);
                return Ok(Fetch::TurnedAway);
            }
        };
        if self.verifies {
            let master = pass.master.as_ref().context("a cold start needs the master key")?;
            let sealed =
                Sealed { minion: index, hash: plan.hash, ciphertexts: vec![reply.key.into()] };
            let key = pass.stage.decrypter.run(sealed).await?.pop().flatten();
            if let Err(failure) = reply.verify(key.as_deref(), master, &nonce, plan.hash) {
                return Ok(self.failed(failure));
            }
        }
        pass.pillars.lock().succeeded(self.planned_start, arrived, self.verifies);
        Ok(Fetch::Over)
    }

    fn failed(&self, failure: Failure) -> Fetch {
        self.pass.pillars.lock().failed(failure);
        Fetch::Failed
    }
}

/// How the second half of a cold start went, in which a minion asks for its pillar.
enum Fetch {
    /// It has its pillar, or the run is out of time.
    Over,
    /// The server refused it, as with `bad load`. A real minion then signs in again at once.
    TurnedAway,
    Failed,
}
