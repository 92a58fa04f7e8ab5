//! The secrets of a gate that stands alone, and so makes and rotates them itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Journal;
use super::custody::Custodian;
use crate::audit::{Actor, By};
use crate::crypto::{KeyString, PrivateKey, PublicKey, PublishKey};
use crate::id::MinionId;
use crate::secrets::{PublishKeys, RotationSettings, SecretError, SecretSource, SessionKeys};
use crate::store::KeyCache;

pub(super) struct OwnSecrets {
    publish: Mutex<PublishKeys>,
    /// Who asked for the rotation that is due, if anyone did.
    demander: Mutex<Option<Actor>>,
    sessions: SessionKeys,
    keys: Arc<KeyCache>,
    journal: Arc<Journal>,
}

impl OwnSecrets {
    pub(super) fn new(
        master: &PrivateKey,
        keys: Arc<KeyCache>,
        journal: Arc<Journal>,
    ) -> Result<Self, SecretError> {
        let publish = Mutex::new(PublishKeys::new(master, Instant::now())?);
        Ok(Self { publish, demander: None.into(), sessions: SessionKeys::new()?, keys, journal })
    }

    /// First makes any rotation that is due, or that another process has asked for.
    fn keep_current(
        &self,
        publish: &mut PublishKeys,
        master: &PrivateKey,
        rotation: RotationSettings,
    ) -> Result<Arc<PublishKey>, SecretError> {
        match self.keys.store().disk().take_rotation_request() {
            Ok(Some(revoked)) => {
                publish.note_revocation();
                revoked.iter().for_each(|id| self.journal.revoked(id));
            }
            Ok(None) => {}
            Err(error) => self.journal.trouble("cannot read the request for a rotation", &error),
        }
        let rotated = publish.rotate_if_due(master, rotation, Instant::now());
        let rotated = rotated.inspect_err(|error| self.journal.trouble("cannot rotate", error))?;
        if let Some(cause) = rotated {
            let actor = self.demander.lock().take().unwrap_or(Actor::new(By::Saltgate));
            self.journal.audit_rotation(cause.name(), &actor);
            self.journal.rotated(cause);
        }
        Ok(publish.current())
    }
}

impl Custodian for OwnSecrets {
    fn sessions(&self) -> &SessionKeys {
        &self.sessions
    }

    fn note_revocation(&self) {
        self.publish.lock().note_revocation();
    }

    fn keep_up(&self, master: &PrivateKey, rotation: RotationSettings) {
        let _ = self.keep_current(&mut self.publish.lock(), master, rotation);
    }

    fn rotate(
        &self,
        master: &PrivateKey,
        rotation: RotationSettings,
        actor: Actor,
    ) -> Result<Arc<PublishKey>, SecretError> {
        let mut publish = self.publish.lock();
        *self.demander.lock() = Some(actor);
        publish.note_demand();
        self.keep_current(&mut publish, master, rotation)
    }

    fn unexposed_key(
        &self,
        master: &PrivateKey,
        rotation: RotationSettings,
    ) -> Result<Arc<PublishKey>, SecretError> {
        let mut publish = self.publish.lock();
        // A command that has ended cannot be told from one beside it that has not.
        if self.keys.store().disk().has_rotation_request()? {
            publish.note_revocation();
        }
        self.keep_current(&mut publish, master, rotation.at_once())
    }
}

impl SecretSource for OwnSecrets {
    fn publish_key(
        &self,
        master: &PrivateKey,
        rotation: RotationSettings,
        _asked: Instant,
    ) -> Result<Arc<PublishKey>, SecretError> {
        self.keep_current(&mut self.publish.lock(), master, rotation)
    }

    fn session_key(
        &self,
        id: &MinionId,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<KeyString, SecretError> {
        Ok(self.sessions.current(id, key, lifetime))
    }
}
