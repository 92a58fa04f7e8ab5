//! The secrets of a node that stands alone, and so makes and rotates them itself.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::{KeyResult, PublishKeys, RotationSettings, SecretError, Secrets, SessionKeys};
use crate::audit::{Actor, By};
use crate::state::Disk;
use crate::telemetry::Telemetry;

pub struct LocalSecrets {
    publish: Mutex<PublishKeys>,
    /// Who asked for the rotation that is due, if anyone did.
    demander: Mutex<Option<Actor>>,
    sessions: Arc<SessionKeys>,
    state: Arc<Disk>,
    telemetry: Arc<Telemetry>,
}

impl LocalSecrets {
    pub fn new(state: Arc<Disk>, telemetry: Arc<Telemetry>) -> Result<Self, SecretError> {
        let publish = Mutex::new(PublishKeys::new(Instant::now())?);
        Ok(Self {
            publish,
            demander: None.into(),
            sessions: SessionKeys::new()?.into(),
            state,
            telemetry,
        })
    }

    /// First makes any rotation that is due, or that a revocation has made owed.
    fn keep_current(&self, publish: &mut PublishKeys, rotation: RotationSettings) -> KeyResult {
        if let Err(error) = self.telemetry.revocations.read_requests(&self.state) {
            self.telemetry.trouble("cannot read the request for a rotation", &error);
        }
        publish.owed |= self.telemetry.revocations.take_owed();
        let rotated = publish.rotate_if_due(rotation, Instant::now());
        let rotated =
            rotated.inspect_err(|error| self.telemetry.trouble("cannot rotate", error))?;
        if let Some(cause) = rotated {
            let actor = self.demander.lock().take().unwrap_or(Actor::new(By::Saltgate));
            self.telemetry.audit_rotation(cause.name(), &actor);
            self.telemetry.rotated(cause.name());
        }
        Ok(Arc::clone(&publish.current))
    }
}

impl Secrets for LocalSecrets {
    fn publish_key(&self, rotation: RotationSettings, _asked: Instant) -> KeyResult {
        self.keep_current(&mut self.publish.lock(), rotation)
    }

    fn own_sessions(&self) -> Result<Arc<SessionKeys>, SecretError> {
        Ok(Arc::clone(&self.sessions))
    }

    fn master_key_retired(&self) {
        self.publish.lock().demanded = true;
    }

    fn keep_up(&self, rotation: RotationSettings) {
        let _ = self.keep_current(&mut self.publish.lock(), rotation);
    }

    fn rotate(&self, rotation: RotationSettings, actor: Actor) -> KeyResult {
        let mut publish = self.publish.lock();
        *self.demander.lock() = Some(actor);
        publish.demanded = true;
        self.keep_current(&mut publish, rotation)
    }

    fn unexposed_key(&self, rotation: RotationSettings) -> KeyResult {
        let revocations = &self.telemetry.revocations;
        let (has_heard_all, mut publish) = (revocations.wait_for_own(), self.publish.lock());
        revocations.read_requests(&self.state)?;
        // While one command is at work, the requests of those that have ended cannot be read.
        publish.owed |= !has_heard_all || self.state.size_of_rotation_requests()? > 0;
        self.keep_current(&mut publish, rotation.at_once())
    }
}
