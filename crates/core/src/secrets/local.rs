//! The secrets of a node that stands alone, and so makes and rotates them itself.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use saltgate_proto::crypto::PrivateKey;

use super::{KeyResult, PublishKeys, PublishTerms, SecretError, Secrets, SessionKeys};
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
    fn keep_current(&self, publish: &mut PublishKeys, terms: PublishTerms<'_>) -> KeyResult {
        if let Err(error) = self.telemetry.revocations.read_requests(&self.state) {
            self.telemetry.trouble("cannot read the request for a rotation", &error);
        }
        publish.owed |= self.telemetry.revocations.take_owed();
        let rotated = publish.rotate_if_due(terms.master, terms.rotation, Instant::now());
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
    fn publish_key(&self, terms: PublishTerms<'_>, _asked: Instant) -> KeyResult {
        self.keep_current(&mut self.publish.lock(), terms)
    }

    fn own_sessions(&self) -> Option<&SessionKeys> {
        Some(&self.sessions)
    }

    fn keep_up(&self, terms: PublishTerms<'_>) {
        let _ = self.keep_current(&mut self.publish.lock(), terms);
    }

    fn rotate(&self, terms: PublishTerms<'_>, actor: Actor) -> KeyResult {
        let mut publish = self.publish.lock();
        *self.demander.lock() = Some(actor);
        publish.demanded = true;
        self.keep_current(&mut publish, terms)
    }

    fn unexposed_key(&self, terms: PublishTerms<'_>) -> KeyResult {
        let revocations = &self.telemetry.revocations;
        let (has_heard_all, mut publish) = (revocations.wait_for_own(), self.publish.lock());
        revocations.read_requests(&self.state)?;
        // While one command is at work, the requests of those that have ended cannot be read.
        publish.owed |= !has_heard_all || self.state.size_of_rotation_requests()? > 0;
        let terms = PublishTerms { rotation: terms.rotation.at_once(), ..terms };
        self.keep_current(&mut publish, terms)
    }
}
