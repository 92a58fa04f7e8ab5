//! What goes with the acceptance of a key on a join token or a stub.

use std::net::IpAddr;
use std::sync::Arc;

use super::verdict::Applicant;
use super::{Gate, Journal};
use crate::audit::Actor;
use crate::autosign::Stub;
use crate::crypto::PublicKey;
use crate::enrolment::{Taken, Ticket};
use crate::store::{Action, Sequel, StoreError};

impl Gate {
    /// Takes a use of the token for `action`, and gives what must follow it. `None` if the token
    /// has gone to someone else.
    pub(super) async fn take_use(
        &self,
        ticket: Ticket,
        actor: &Actor,
        action: &Action,
    ) -> Result<Option<Sequel>, StoreError> {
        let binding = match self.tokens.take(ticket, actor.clone()).await? {
            Taken::Bound(binding) => Some(binding),
            #[cfg(feature = "postgres")]
            Taken::WithKey => None,
            Taken::Lost => return Ok(None),
        };
        // In front of a master the revoker asks for the rotation, and in a database the change.
        let rotates = action.revokes() && binding.is_some() && self.own.is_some();
        let rotation = rotates.then(|| self.store().disk().request_rotation()).transpose()?;
        let journal = Arc::clone(&self.journal);
        Ok(Some(Box::new(move || {
            drop(rotation);
            journal.metrics.enrolment.admitted.inc();
            report(&journal, binding.map_or(Ok(()), |binding| binding.spend()));
        })))
    }

    /// Whether the key was revoked after the stub was made. A node's stub is not spent when its
    /// minion gets in on another node, and must not let that minion back in later.
    pub(super) async fn outdates(&self, stub: &Stub, key: &PublicKey) -> Result<bool, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = self.store().database() {
            let revoked = crate::store::postgres::revocations::revoked_at(database, key.mark());
            // A file's time lags the clock by up to 10 ms.
            return Ok(revoked.await? > Some(stub.made + 10_000));
        }
        let _ = (stub, key);
        Ok(false)
    }

    /// Finishes what a crash may have cut short. A fault here must not lock a known minion out.
    pub(super) async fn catch_up_on_token(&self, accepted: &Applicant, address: IpAddr) {
        if let Some(claim) = accepted.claim(address) {
            report(&self.journal, self.tokens.catch_up(claim).await);
        }
    }
}

fn report(journal: &Journal, spent: Result<(), StoreError>) {
    if let Err(error) = spent {
        journal.trouble("cannot mark a join token's use as spent", &error);
    }
}
