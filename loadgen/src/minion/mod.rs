//! One simulated minion, from its planned start until it is in or has stopped.

pub mod attempt;
mod line;
mod reply;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout_at};

use self::attempt::Attempt;
use self::line::Line;
use self::reply::Reply;
use crate::client::Dial;
use crate::failure::{Failure, Kind};
use crate::pass::Pass;
use crate::seed::Purpose;

pub struct Minion<D> {
    pub pass: Arc<Pass<D>>,
    pub index: u32,
    pub planned_start: Instant,
    /// Whether it is in the sample that does a real minion's RSA.
    pub verifies: bool,
}

impl<D: Dial> Minion<D> {
    /// Records its result in the pass's tally. An error is loadgen's own, never the server's.
    pub async fn sign_in(self, mut attempt: Attempt, slot: OwnedSemaphorePermit) -> Result<()> {
        let pass = &*self.pass;
        let (retry, deadline) = (pass.plan.retry, pass.deadline);
        let mut line = Line::new(pass, slot);
        // Made at the first pause, which most minions never have.
        let mut jitter = None;
        for earlier in 0.. {
            let (id, public_pem) = (pass.fleet.id(self.index), pass.fleet.public_pem(self.index)?);
            let envelope = attempt.envelope(&id, &public_pem, pass.plan.transport.dialect());
            // Boxed, so that a minion that waits for the verifier holds little memory.
            let Ok(reply) = Box::pin(timeout_at(deadline, line.ask(envelope))).await else { break };
            let arrived = Instant::now();
            if let Some(reply) = reply {
                match self.judge(reply, attempt, &mut line).await? {
                    Ok(()) => {
                        pass.tally.lock().signed_in(self.planned_start, arrived, self.verifies);
                        break;
                    }
                    Err(failure) if failure.kind.is_final() => {
                        pass.tally.lock().failed(failure);
                        break;
                    }
                    Err(failure) => pass.tally.lock().failed(failure),
                }
            }
            let stream = || Box::new(pass.plan.seed.stream(Purpose::Jitter, self.index));
            let resume = arrived + retry.pause(earlier, jitter.get_or_insert_with(stream));
            sleep_until(resume.min(deadline)).await;
            if resume >= deadline {
                break;
            }
            attempt = Attempt::new(pass.master.as_deref(), pass.plan.hash)?;
        }
        Ok(())
    }

    /// Frees the connection before the slow checks, so that they hold up no other minion.
    async fn judge(
        &self,
        bytes: Vec<u8>,
        attempt: Attempt,
        line: &mut Line<'_, D>,
    ) -> Result<Result<(), Failure>> {
        let pass = &self.pass;
        let reply = Reply::read(&bytes, &attempt, pass.master.as_deref());
        let is_signed = reply.is_ok();
        let glance = reply.and_then(|reply| reply.accepted());
        match &glance {
            Err(Failure { kind: Kind::Pending, .. }) => line.hold(),
            _ => line.hang_up(),
        }
        if let Ok(pub_key) = glance {
            pass.offered_master.get_or_init(|| pub_key.to_vec());
        }
        let accepted = glance.is_ok();
        if !(self.verifies && is_signed && (accepted || pass.master.is_some())) {
            return Ok(glance.map(drop));
        }

        let (fleet, master, index) = (pass.fleet.clone(), pass.master.clone(), self.index);
        pass.tally.lock().being_verified += usize::from(accepted);
        let verdict = pass.verifier.run(move || {
            let own = fleet.private_key(index)?;
            Ok(Reply::read(&bytes, &attempt, master.as_deref()).and_then(|read| read.verify(&own)))
        });
        let verdict = verdict.await?;
        pass.tally.lock().being_verified -= usize::from(accepted);
        verdict
    }
}
