//! What a master that is built on a node asks of it: secrets and rotations.

use std::sync::Arc;
use std::time::Instant;

use saltgate_proto::crypto::{KeyString, PublicKey};
use saltgate_proto::id::MinionId;

use super::Auth;
use crate::audit::Actor;
use crate::secrets::{KeyResult, RotationSettings, SecretError};
use crate::state::Folder;
use crate::store::StoredKey;

#[derive(Debug)]
pub struct Credentials {
    pub key: PublicKey,
    /// The session key that a sign-in would give it now.
    pub session: KeyString,
}

impl Auth {
    /// The key of `id`, if that is accepted at this moment.
    pub async fn accepted_key(&self, id: &MinionId) -> Result<Option<PublicKey>, SecretError> {
        if_accepted(self.replier.keys.find(id).await?)
    }

    /// The credentials of `id`, if its key is accepted at this moment. It may block.
    pub fn credentials(&self, id: &MinionId) -> Result<Option<Credentials>, SecretError> {
        let key = if_accepted(self.replier.keys.lookup(id)?)?;
        key.map(|key| self.credentials_for(id, key)).transpose()
    }

    pub(crate) fn credentials_for(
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
        let sessions = self.replier.secrets.own_sessions()?;
        Ok(sessions.previous(id, key, self.policy().rules.rotation.lifetime))
    }

    /// The publish key that a sign-in would get now. A rotation may be waiting to be merged.
    pub fn current_publish_key(&self) -> KeyResult {
        self.replier.secrets.publish_key(self.rotation(), Instant::now())
    }

    /// The same, without blocking on a database.
    pub(crate) async fn settled_publish_key(&self) -> KeyResult {
        let asked = Instant::now();
        self.replier.keys.settled().await?;
        self.replier.secrets.publish_key(self.rotation(), asked)
    }

    /// The key to encrypt a job with: any rotation that is owed is made first.
    pub fn key_for_publication(&self) -> KeyResult {
        self.replier.served();
        self.replier.secrets.unexposed_key(self.rotation())
    }

    /// Replaces the publish key at once, and gives the new one.
    pub fn rotate(&self) -> KeyResult {
        self.rotate_for(Actor::this_user("library"))
    }

    /// The same, in the name of `actor`.
    pub fn rotate_for(&self, actor: Actor) -> KeyResult {
        self.replier.secrets.rotate(self.rotation(), actor)
    }

    pub(super) fn rotation(&self) -> RotationSettings {
        self.policy().rules.rotation
    }
}

fn if_accepted(found: Option<Arc<StoredKey>>) -> Result<Option<PublicKey>, SecretError> {
    let accepted = found.filter(|found| found.seen.folder == Folder::Accepted);
    Ok(accepted.and_then(|found| found.key.clone()).transpose()?)
}
