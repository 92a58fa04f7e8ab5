//! What goes with the acceptance of a key on a proof or a stub.

use std::net::IpAddr;
use std::sync::Arc;

use saltgate_proto::crypto::PublicKey;

use super::proof::Proof;
use super::verdict::Applicant;
use super::{Auth, BusNews};
use crate::audit::Actor;
use crate::autosign::Stub;
use crate::state::{Folder, StoreError};
use crate::store::{Action, Change, ChangeError, OnCommit};
use crate::telemetry::Telemetry;
use crate::tokens::{Taken, marks};

impl Auth {
    /// Takes the proof for `action`, and gives what must run after its commit. `None` if the token
    /// or the instance has gone to someone else.
    pub(super) async fn take_proof(
        &self,
        proof: Proof,
        applicant: &Applicant,
        actor: &Actor,
        action: &Action,
    ) -> Result<Option<OnCommit>, StoreError> {
        let replaces = matches!(action, Action::Replace(..))
            || matches!(&proof, Proof::Token(ticket) if ticket.is_for_replacing);
        let replacement = replaces.then(|| self.after_replacing(applicant, actor));
        let ticket = match proof {
            Proof::Token(ticket) => ticket,
            Proof::Join(joined, _) => {
                let admitted = self.metrics().admitted_joins.clone();
                let on_commit = move || {
                    admitted.inc();
                    replacement.into_iter().for_each(|on_commit| on_commit());
                };
                let marks = marks(&applicant.key, &applicant.text);
                return Ok(self
                    .instances
                    .take(joined, marks)
                    .await?
                    .then(|| Box::new(on_commit) as _));
            }
        };
        let binding = match self.tokens.0.take(ticket, actor.clone()).await? {
            Taken::Bound(binding) => Some(binding),
            Taken::WithKey => None,
            Taken::Lost => return Ok(None),
        };
        let telemetry = Arc::clone(&self.telemetry);
        Ok(Some(Box::new(move || {
            telemetry.metrics.admitted_tokens.inc();
            report(&telemetry, binding.map_or(Ok(()), |binding| binding.spend()));
            replacement.into_iter().for_each(|on_commit| on_commit());
        })))
    }

    /// What `saltgate key` does too when it accepts a key in place of another. The new host has
    /// often been denied first, and its key must not stay listed as both.
    fn after_replacing(&self, applicant: &Applicant, actor: &Actor) -> OnCommit {
        let (id, key, text) = (applicant.id.clone(), applicant.key.clone(), applicant.text.clone());
        let (store, telemetry) = (self.keys().records().clone(), Arc::clone(&self.telemetry));
        let (announce, actor) = (self.announce.clone(), actor.clone());
        Box::new(move || {
            if let Some(copy) = store.copy_in(Folder::Denied, &id, &key) {
                let change = Change { id: id.clone(), action: Action::Delete(copy) };
                // After a conflict the denied key is a newer one, which is worth keeping.
                if let [Err(ChangeError::Store(error))] = &store.apply_by(&[change], |_| &actor)[..]
                {
                    telemetry.trouble("cannot remove the denied copy of an accepted key", error);
                }
            }
            announce.inspect(|announce| announce(&id, &text, BusNews::Replacement));
        })
    }

    /// Whether the key was revoked after the stub was made. A node's stub is not spent when its
    /// minion gets in on another node, and must not let that minion back in later.
    pub(super) async fn outdates(&self, stub: &Stub, key: &PublicKey) -> Result<bool, StoreError> {
        // A file's time lags the clock by up to 10 ms.
        Ok(self.replier.keys.revoked_anywhere(key.mark()).await? > Some(stub.made + 10_000))
    }

    /// Spends the token's use, if a crash left that undone. A fault here must not lock a known
    /// minion out.
    pub(super) async fn catch_up_on_token(&self, accepted: &Applicant, address: IpAddr) {
        if let Some(claim) = accepted.claim(address) {
            report(&self.telemetry, self.tokens.0.catch_up(claim).await);
        }
    }
}

fn report(telemetry: &Telemetry, spent: Result<(), StoreError>) {
    if let Err(error) = spent {
        telemetry.trouble("cannot mark a join token's use as spent", &error);
    }
}
