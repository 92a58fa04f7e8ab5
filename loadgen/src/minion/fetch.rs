//! The second half of a cold start: a minion that has signed in asks for its pillar.

use anyhow::{Context, Result};
use tokio::time::{Instant, timeout_at};

use super::Minion;
use super::line::Line;
use super::pillar::{PillarReply, request};
use crate::backoff::Errand;
use crate::client::Dial;
use crate::failure::{Failure, Kind};

pub enum Fetch {
    /// It has its pillar, or the run is out of time.
    Over,
    /// The server refused it, as with `bad load`. A real minion then signs in again at once.
    TurnedAway,
    Failed,
}

impl<D: Dial> Minion<D> {
    /// `session` is the key as the sign-in reply had it.
    pub(super) async fn fetch_pillar(
        &self,
        session: Vec<u8>,
        line: &mut Line<'_, D>,
    ) -> Result<Fetch> {
        let (pass, index) = (&*self.pass, self.index);
        let (fleet, plan) = (pass.stage.fleet.clone(), pass.plan);
        let nonce = format!("{:032x}", rand::random::<u128>());
        let (sent_nonce, dialect) = (nonce.clone(), plan.transport.dialect());
        let making = pass.stage.verifier.urgent.run(move || {
            let own = fleet.private_key(index)?;
            request(&fleet.id(index), &own, &session, &sent_nonce, plan.hash, dialect)
        });
        let Some(envelope) = making.await?? else {
            return Ok(self.failed(Kind::BadSecret.into()));
        };
        let reply = match timeout_at(pass.stage.deadline, line.ask(Errand::Pillar, envelope)).await
        {
            Ok(Some(reply)) => reply,
            Ok(None) => return Ok(Fetch::Failed),
            Err(_) => return Ok(Fetch::Over),
        };
        let arrived = Instant::now();
        line.hang_up();
        if let Err(failure) = PillarReply::read(&reply) {
            self.failed(failure);
            return Ok(Fetch::TurnedAway);
        }
        if self.verifies {
            let master = pass.master.clone().context("a cold start needs the master key")?;
            let fleet = pass.stage.fleet.clone();
            let verdict = pass.stage.verifier.checks.run(move || {
                let own = fleet.private_key(index)?;
                let read = PillarReply::read(&reply);
                anyhow::Ok(read.and_then(|read| read.verify(&own, &master, &nonce, plan.hash)))
            });
            if let Err(failure) = verdict.await?? {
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
