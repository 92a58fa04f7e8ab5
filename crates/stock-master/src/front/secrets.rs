//! The secrets of a node in front of a stock master, which are the master's own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_core::relay::Relay;
use saltgate_core::secrets::{KeyResult, RotationCause, RotationSettings, SecretError, Secrets};
use saltgate_core::store::NodeStore;
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{KeyString, PublicKey, PublishKey};
use saltgate_proto::id::MinionId;

use crate::engine::Engine;
use crate::session_holders::SessionHolders;
use crate::sessions::SessionFiles;

pub(super) struct MasterSecrets {
    pub engine: Arc<Engine>,
    pub keys: Arc<dyn NodeStore>,
    pub sessions: Arc<SessionFiles>,
    pub holders: Option<SessionHolders>,
    pub relay: Arc<Relay>,
    pub telemetry: Arc<Telemetry>,
    /// Saves signing the same key again. The key itself always comes from the engine.
    pub signed: Mutex<Option<Arc<PublishKey>>>,
}

impl Secrets for MasterSecrets {
    fn publish_key(&self, _: RotationSettings, asked: Instant) -> KeyResult {
        let mut signed = self.signed.lock();
        let secret = self.engine.publish_key(asked);
        let secret = secret.map_err(|error| {
            SecretError::Unavailable(format!("no publish key from the engine: {error}"))
        })?;
        match &*signed {
            Some(signed) if signed.secret.expose() == secret.expose() => {
                return Ok(Arc::clone(signed));
            }
            Some(_) => self.telemetry.rotated(RotationCause::Master.name()),
            None => {}
        }
        Ok(Arc::clone(signed.insert(PublishKey::new(secret))))
    }

    fn session_key(
        &self,
        id: &MinionId,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<KeyString, SecretError> {
        let current = || {
            self.sessions
                .current(id, self.keys.store(), lifetime, |it| self.relay.while_idle(id, it))
        };
        match &self.holders {
            Some(holders) => holders.hand_to(id, key, current),
            None => current(),
        }
    }
}
