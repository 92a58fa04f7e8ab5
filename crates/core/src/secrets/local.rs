//! The secrets of a gate that stands alone, and so makes and rotates them itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::crypto::{KeyString, PrivateKey, PublicKey, PublishKey};
use saltgate_proto::id::MinionId;

use super::{PublishKeys, RotationSettings, SecretError, Secrets, SessionKeys};
use crate::audit::{Actor, By};
use crate::revoker::{Effects, Owed};
use crate::state::{RotationRequests, StoreError};
use crate::store::NodeStore;
use crate::telemetry::Telemetry;

/// How long a rotation waits for a command that is still revoking keys.
const COMMAND_PATIENCE: Duration = Duration::from_secs(2);

/// The requests of commands that have not ended.
#[derive(Default)]
struct Unfinished {
    /// When the first was seen that no rotation has followed.
    since: Option<Instant>,
    /// Their size at the last rotation.
    honoured: i64,
}

pub struct LocalSecrets {
    unfinished: Mutex<Unfinished>,
    publish: Mutex<PublishKeys>,
    /// Who asked for the rotation that is due, if anyone did.
    demander: Mutex<Option<Actor>>,
    sessions: SessionKeys,
    keys: Arc<dyn NodeStore>,
    telemetry: Arc<Telemetry>,
}

impl LocalSecrets {
    pub fn new(
        master: &PrivateKey,
        keys: Arc<dyn NodeStore>,
        telemetry: Arc<Telemetry>,
    ) -> Result<Self, SecretError> {
        let publish = Mutex::new(PublishKeys::new(master, Instant::now())?);
        let (unfinished, demander) = Default::default();
        Ok(Self { unfinished, publish, demander, sessions: SessionKeys::new()?, keys, telemetry })
    }

    /// Tells of the ids that commands have revoked, and says whether a rotation is asked for.
    fn take_requests(&self) -> Result<bool, StoreError> {
        let (disk, mut unfinished) = (self.keys.store().disk(), self.unfinished.lock());
        let size = disk.size_of_rotation_requests()?;
        if size == 0 {
            return Ok(false);
        }
        if let Some(RotationRequests { revoked, rotate }) = disk.take_rotation_request()? {
            revoked.iter().for_each(|id| self.telemetry.revoked(id));
            *unfinished = Unfinished::default();
            return Ok(rotate);
        }
        // A command that is stopped half-way must not hold up the rotation for all others.
        let is_overdue = size != unfinished.honoured
            && unfinished.since.get_or_insert_with(Instant::now).elapsed() >= COMMAND_PATIENCE;
        if is_overdue {
            *unfinished = Unfinished { since: None, honoured: size };
        }
        Ok(is_overdue)
    }

    /// First makes any rotation that is due, or that another process has asked for.
    fn keep_current(
        &self,
        publish: &mut PublishKeys,
        master: &PrivateKey,
        rotation: RotationSettings,
    ) -> Result<Arc<PublishKey>, SecretError> {
        match self.take_requests() {
            Ok(true) => publish.note_revocation(),
            Ok(false) => {}
            Err(error) => self.telemetry.trouble("cannot read the request for a rotation", &error),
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
        if self.take_requests()? || self.keys.store().disk().size_of_rotation_requests()? > 0 {
            publish.note_revocation();
        }
        self.keep_current(&mut publish, master, rotation.at_once())
    }
}

/// saltgate's own changes ask for their rotation themselves, so only the others are left.
impl Effects for Arc<LocalSecrets> {
    fn revoked(&mut self, id: &MinionId, outside: bool) {
        if outside {
            self.telemetry.revoked(id);
            self.note_revocation();
        }
    }

    fn rotate(&mut self, _: Option<Owed>, _: bool) -> anyhow::Result<bool> {
        Ok(true)
    }

    fn trouble(&self, what: &'static str, error: &anyhow::Error) {
        self.telemetry.trouble(what, &format_args!("{error:#}"));
    }
}
