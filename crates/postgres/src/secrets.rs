//! The secrets of a node. All nodes derive the same ones from the master key and stored seeds.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use saltgate_core::audit::{Actor, By};
use saltgate_core::rekey::MasterKeys;
use saltgate_core::secrets::{
    KeyResult, RotationCause, RotationSettings, SecretError, Secrets, SessionKeys,
};
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{KeyString, PublishKey};

use crate::connection::Database;
use crate::keys::Follower;
use crate::tables::fleet::{self, Fleet, Seed};
use crate::tables::revocations;

pub(super) struct DerivedSecrets {
    database: Arc<Database>,
    follower: Arc<Follower>,
    master: Arc<MasterKeys>,
    derived: Mutex<Option<Derived>>,
    telemetry: Arc<Telemetry>,
}

/// The secrets that follow from one pair of seeds.
#[derive(Clone)]
struct Derived {
    seeds: (Seed, Seed),
    sessions: Arc<SessionKeys>,
    publish: Arc<PublishKey>,
}

impl DerivedSecrets {
    pub(super) fn new(
        master: Arc<MasterKeys>,
        database: Arc<Database>,
        follower: Arc<Follower>,
        telemetry: Arc<Telemetry>,
    ) -> Result<Self, SecretError> {
        // The first round has a connection to make, and a start is in no hurry.
        (0..2).fold(follower.catch_up(), |so_far, _| so_far.or_else(|_| follower.catch_up()))?;
        let secrets = Self { database, follower, master, derived: None.into(), telemetry };
        secrets.latest().map(|_| secrets)
    }

    fn latest(&self) -> KeyResult {
        self.derive().map(|derived| derived.publish)
    }

    /// The secrets as the follower last saw them. One row names the master key and the seeds, so
    /// nodes agree in the middle of a change of that key too.
    fn derive(&self) -> Result<Derived, SecretError> {
        // The row is read under the lock, so that no thread brings an older key back.
        let mut last = self.derived.lock();
        let fleet = self.follower.latest().ok_or_else(unseeded)?;
        let seeds = seeds(&fleet)?;
        if let Some(derived) = last.as_ref().filter(|last| last.seeds == seeds) {
            return Ok(derived.clone());
        }
        let other = || SecretError::Unavailable("the other nodes have another master key".into());
        let master = &fleet.secrets_key(&self.master.known()).ok_or_else(other)?.key;
        let derived = Derived {
            seeds,
            sessions: SessionKeys::from_secret(&*master.derive::<32>("session", &seeds.0)).into(),
            publish: PublishKey::new(KeyString::new(&master.derive("publish", &seeds.1))),
        };
        if last.replace(derived.clone()).is_some() {
            self.telemetry.rotated(cause_of_last(&fleet).unwrap_or(RotationCause::Request).name());
        }
        Ok(derived)
    }

    /// Each node sees a rotation fall due, and the first to ask makes it.
    fn rotate_if_due(
        &self,
        mut fleet: Arc<Fleet>,
        rotation: RotationSettings,
    ) -> Result<(), SecretError> {
        if fleet.has_removed {
            revocations::settle_removed(&self.database, &self.telemetry.audit)
                .inspect_err(|error| self.telemetry.trouble("cannot act on deleted keys", error))?;
            fleet = self.follower.catch_up()?;
        }
        match rotation.due(fleet.age, cause_of_last(&fleet), fleet.rotation_owed) {
            Some(cause) => self.replace(Some(seeds(&fleet)?.1), cause, &Actor::new(By::Saltgate)),
            None => Ok(()),
        }
    }

    fn replace(
        &self,
        only: Option<Seed>,
        cause: RotationCause,
        actor: &Actor,
    ) -> Result<(), SecretError> {
        fleet::rotate(&self.database, &self.telemetry.audit, only, cause.name(), actor)
            .inspect_err(|error| self.telemetry.trouble("cannot rotate", error))?;
        Ok(self.follower.catch_up().map(drop)?)
    }
}

impl Secrets for DerivedSecrets {
    fn publish_key(&self, _: RotationSettings, asked: Instant) -> KeyResult {
        if !self.follower.was_trusted_since(asked) {
            self.follower.catch_up()?;
        }
        self.latest()
    }

    fn own_sessions(&self) -> Result<Arc<SessionKeys>, SecretError> {
        self.derive().map(|derived| derived.sessions)
    }

    fn keep_up(&self, rotation: RotationSettings) {
        if let Some(fleet) = self.follower.trusted() {
            let _ = self.rotate_if_due(fleet, rotation).and_then(|()| self.latest());
        }
    }

    fn rotate(&self, _: RotationSettings, actor: Actor) -> KeyResult {
        self.replace(None, RotationCause::Request, &actor)?;
        self.latest()
    }

    fn unexposed_key(&self, rotation: RotationSettings) -> KeyResult {
        self.rotate_if_due(self.follower.catch_up()?, rotation.at_once())?;
        self.latest()
    }
}

fn seeds(fleet: &Fleet) -> Result<(Seed, Seed), SecretError> {
    fleet.seeds.ok_or_else(unseeded)
}

fn unseeded() -> SecretError {
    SecretError::Unavailable("the database holds no seeds for the fleet's keys".into())
}

fn cause_of_last(fleet: &Fleet) -> Option<RotationCause> {
    let causes = [RotationCause::Timer, RotationCause::Revocation, RotationCause::Request];
    causes.into_iter().find(|cause| fleet.rotated_for.as_deref() == Some(cause.name()))
}
