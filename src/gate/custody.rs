//! What a master that is built on a gate asks of it: secrets, rotations and changes to keys.

use std::sync::Arc;
use std::time::Instant;

use super::Gate;
use crate::audit::Actor;
use crate::crypto::{KeyString, PrivateKey, PublicKey, PublishKey};
use crate::id::MinionId;
use crate::secrets::{RotationSettings, SecretError, SecretSource, SessionKeys};
use crate::store::{Change, ChangeError, Folder, Plan, StoredKey};

/// Secrets that are saltgate's own to make and rotate. Its calls may block.
pub(super) trait Custodian: SecretSource {
    fn sessions(&self) -> &SessionKeys;

    /// Notes that this process has taken an accepted key away.
    fn note_revocation(&self);

    /// Makes any rotation that is due. A failure is logged, and the rotation stays due.
    fn keep_up(&self, master: &PrivateKey, rotation: RotationSettings);

    /// Replaces the publish key at once, and gives the new one.
    fn rotate(
        &self,
        master: &PrivateKey,
        rotation: RotationSettings,
        actor: Actor,
    ) -> Result<Arc<PublishKey>, SecretError>;

    /// A key that no minion revoked so far has had. No rotation is put off to be merged.
    fn unexposed_key(
        &self,
        master: &PrivateKey,
        rotation: RotationSettings,
    ) -> Result<Arc<PublishKey>, SecretError>;
}

/// What an accepted minion has.
#[derive(Debug)]
pub struct Credentials {
    /// Its accepted key.
    pub key: PublicKey,
    /// The session key that a sign-in would give it now.
    pub session: KeyString,
}

impl Gate {
    /// The key of `id`, if that is accepted at this moment.
    pub async fn accepted_key(&self, id: &MinionId) -> Result<Option<PublicKey>, SecretError> {
        if_accepted(self.replier.keys.find(id).await?)
    }

    /// The credentials of `id`, if its key is accepted at this moment. It may block.
    pub fn credentials(&self, id: &MinionId) -> Result<Option<Credentials>, SecretError> {
        let key = if_accepted(self.replier.keys.lookup(id)?)?;
        key.map(|key| self.credentials_for(id, key)).transpose()
    }

    pub(super) fn credentials_for(
        &self,
        id: &MinionId,
        key: PublicKey,
    ) -> Result<Credentials, SecretError> {
        let lifetime = self.policy().rules.rotation.lifetime;
        let session = self.replier.secrets.session_key(id, &key, lifetime)?;
        Ok(Credentials { key, session })
    }

    /// The session key that `id` had one period ago. A request that waited may be under it.
    pub fn previous_session_key(
        &self,
        id: &MinionId,
        key: &PublicKey,
    ) -> Result<KeyString, SecretError> {
        Ok(self.own_secrets()?.sessions().previous(id, key, self.policy().rules.rotation.lifetime))
    }

    /// The publish key that a sign-in would get now. A rotation may be waiting to be merged.
    pub fn current_publish_key(&self) -> Result<Arc<PublishKey>, SecretError> {
        let rotation = self.policy().rules.rotation;
        self.replier.secrets.publish_key(&self.master().key, rotation, Instant::now())
    }

    /// The key to encrypt a job with: any rotation that is owed is made first.
    pub fn key_for_publication(&self) -> Result<Arc<PublishKey>, SecretError> {
        self.own_secrets()?.unexposed_key(&self.master().key, self.policy().rules.rotation)
    }

    /// Replaces the publish key at once, and gives the new one.
    pub fn rotate(&self) -> Result<Arc<PublishKey>, SecretError> {
        self.rotate_for(Actor::this_user("library"))
    }

    /// The same, in the name of `actor`.
    pub fn rotate_for(&self, actor: Actor) -> Result<Arc<PublishKey>, SecretError> {
        self.own_secrets()?.rotate(&self.master().key, self.policy().rules.rotation, actor)
    }

    /// Makes an operator's changes, with their events and the rotation that they call for.
    /// It blocks until they are on disk.
    pub fn carry_out(&self, plan: &Plan, mut report: impl FnMut(&Change, Result<(), ChangeError>)) {
        plan.carry_out(self.store(), |change, result| {
            if change.revoked(&result) {
                self.own.iter().for_each(|own| own.note_revocation());
                self.journal.revoked_here(&self.replier.keys, &change.id);
            }
            if result.is_ok() {
                self.journal.key_changed(change);
            }
            report(change, result);
        });
        self.replier.keys.catch_up();
    }

    fn own_secrets(&self) -> Result<&dyn Custodian, SecretError> {
        let theirs = || SecretError::Unavailable("the master holds the publish key".into());
        self.own.as_deref().ok_or_else(theirs)
    }
}

fn if_accepted(found: Option<Arc<StoredKey>>) -> Result<Option<PublicKey>, SecretError> {
    let accepted = found.filter(|found| found.seen.folder == Folder::Accepted);
    Ok(accepted.and_then(|found| found.key.clone()).transpose()?)
}
