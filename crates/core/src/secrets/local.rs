//! The secrets of a gate that stands alone, and so makes and rotates them itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::crypto::{KeyString, PrivateKey, PublicKey, PublishKey};
use saltgate_proto::id::MinionId;

use super::{PublishKeys, RotationSettings, SecretError, Secrets, SessionKeys};
use crate::audit::{Actor, By};
use crate::state::Disk;
use crate::telemetry::Telemetry;

pub struct LocalSecrets {
    publish: Mutex<PublishKeys>,
    /// Who asked for the rotation that is due, if anyone did.
    demander: Mutex<Option<Actor>>,
    sessions: SessionKeys,
    state: Arc<Disk>,
    telemetry: Arc<Telemetry>,
}

impl LocalSecrets {
    pub fn new(
        master: &PrivateKey,
        state: Arc<Disk>,
        telemetry: Arc<Telemetry>,
    ) -> Result<Self, SecretError> {
        let publish = Mutex::new(PublishKeys::new(master, Instant::now())?);
        Ok(Self { publish, demander: None.into(), sessions: SessionKeys::new()?, state, telemetry })
    }

    /// First makes any rotation that is due, or that a revocation has made owed.
    fn keep_current(
        &self,
        publish: &mut PublishKeys,
        master: &PrivateKey,
        rotation: RotationSettings,
    ) -> Result<Arc<PublishKey>, SecretError> {
        if let Err(error) = self.telemetry.revocations.read_requests(&self.state) {
            self.telemetry.trouble("cannot read the request for a rotation", &error);
        }
        if self.telemetry.revocations.take_owed() {
            publish.note_revocation();
        }
        let rotated = publish.rotate_if_due(master, rotation, Instant::now());
        let rotated =
            rotated.inspect_err(|error| self.telemetry.trouble("cannot rotate", error))?;
        if let Some(cause) = rotated {
            let actor = self.demander.lock().take().unwrap_or(Actor::new(By::Saltgate));
            self.telemetry.audit_rotation(cause.name(), &actor);
            self.telemetry.rotated(cause.name());
        }
        Ok(publish.current())
    }
}

impl Secrets for LocalSecrets {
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

    fn own_sessions(&self) -> Option<&SessionKeys> {
        Some(&self.sessions)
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
        let (mut publish, revocations) = (self.publish.lock(), &self.telemetry.revocations);
        revocations.read_requests(&self.state)?;
        if revocations.are_under_way(&self.state)? {
            publish.note_revocation();
        }
        self.keep_current(&mut publish, master, rotation.at_once())
    }
}
