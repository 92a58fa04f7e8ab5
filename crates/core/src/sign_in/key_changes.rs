//! A program's change to one id's keys, for the library and the control socket alike.

use saltgate_proto::crypto::{Fingerprint, PublicKey};
use saltgate_proto::id::MinionId;

use super::Auth;
use crate::audit::Actor;
use crate::state::{Folder, StoreError};
use crate::store::{ChangeError, OperatorPlan, Selection, SkipReason, Verb};

#[derive(Debug, thiserror::Error)]
pub enum KeyFault {
    #[error("{0}")]
    Invalid(String),
    #[error("{0} has no such key")]
    NotFound(MinionId),
    #[error("another key of {0} is in the way")]
    Conflict(MinionId),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Auth {
    /// Changes the id's keys in `folders`, or only those with `fingerprint`. A key that is already
    /// as `verb` would leave it is no error. It blocks.
    pub fn change_key(
        &self,
        actor: Actor,
        verb: Verb,
        id: &MinionId,
        fingerprint: Option<Fingerprint>,
        folders: &[Folder],
    ) -> Result<(), KeyFault> {
        let selection = Selection::literal(id.as_str()).with_fingerprint(fingerprint);
        // A change is visible before it is synced, and before its rotation is owed. A caller that
        // gave up and asks again must not be told in between that there is nothing left to do.
        self.changing.with(id, |_| {
            let goal = match verb {
                Verb::Accept => Some(Folder::Accepted),
                Verb::Reject => Some(Folder::Rejected),
                Verb::Delete => None,
            };
            let there = goal.map(|goal| selection.ids(self.store(), goal)).transpose()?;
            if there.is_some_and(|ids| !ids.is_empty()) {
                return Ok(());
            }
            let plan = OperatorPlan::new(self.store(), verb, &selection, folders)?;
            match plan.refused.first() {
                Some((_, SkipReason::Invalid(cause))) => Err(invalid(cause)),
                Some(_) => Err(KeyFault::Conflict(id.clone())),
                None if plan.listed.is_empty() => Err(KeyFault::NotFound(id.clone())),
                None => self.carry_out(id, &plan.by(actor)),
            }
        })
    }

    /// Accepts a key for an id that has none, if a new minion could offer both. It blocks.
    pub fn add_key(&self, actor: Actor, id: &MinionId, pem: &str) -> Result<(), KeyFault> {
        MinionId::offered(id.as_str().as_bytes()).map_err(invalid)?;
        let key = PublicKey::from_pem(pem.as_bytes()).map_err(invalid)?;
        self.rules().new_keys.check(&key).map_err(invalid)?;
        let plan = OperatorPlan::add(id, key.to_pem().map_err(invalid)?.into()).by(actor);
        self.changing.with(id, |_| self.carry_out(id, &plan))
    }

    /// Returns once the changes are on disk, and in force on this node.
    fn carry_out(&self, id: &MinionId, plan: &OperatorPlan) -> Result<(), KeyFault> {
        let (mut outcome, mut made) = (Ok(()), Vec::new());
        plan.carry_out(self.store(), |change, result| {
            made.extend(result.is_ok().then(|| change.clone()));
            outcome = outcome.clone().and(result);
        });
        // A `revocation` event comes before the `key` event of the same change.
        if made.iter().any(|change| change.action.revokes()) {
            self.keys().catch_up();
        }
        made.iter().for_each(|change| self.telemetry.key_changed(change));
        self.keys().catch_up();
        outcome.map_err(|error| match error {
            ChangeError::Conflict => KeyFault::Conflict(id.clone()),
            ChangeError::Store(error) => error.into(),
        })
    }
}

fn invalid(cause: impl ToString) -> KeyFault {
    KeyFault::Invalid(cause.to_string())
}
