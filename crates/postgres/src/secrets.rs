//! The secrets of a node. All nodes derive the same ones from the master key and stored seeds.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use saltgate_core::audit::{Actor, By};
use saltgate_core::secrets::{
    KeyResult, PublishTerms, RotationCause, RotationSettings, SecretError, Secrets, SessionKeys,
};
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{KeyString, PrivateKey, PublishKey};

use crate::connection::Database;
use crate::keys::Follower;
use crate::tables::fleet::{self, Fleet, Seed};
use crate::tables::revocations;

pub(super) struct DerivedSecrets {
    database: Arc<Database>,
    follower: Arc<Follower>,
    sessions: SessionKeys,
    /// The last publish key that was derived, and its seed.
    publish: Mutex<Option<(Seed, Arc<PublishKey>)>>,
    telemetry: Arc<Telemetry>,
}

impl DerivedSecrets {
    pub(super) fn new(
        master: &PrivateKey,
        database: Arc<Database>,
        follower: Arc<Follower>,
        telemetry: Arc<Telemetry>,
    ) -> Result<Self, SecretError> {
        // The first round has a connection to make, and a start is in no hurry.
        let first =
            (0..2).fold(follower.catch_up(), |so_far, _| so_far.or_else(|_| follower.catch_up()));
        let (session_seed, _) = seeds(&*first?)?;
        let sessions = SessionKeys::from_secret(&*master.derive::<32>("session", &session_seed));
        let secrets = Self { database, follower, sessions, publish: None.into(), telemetry };
        secrets.latest(master).map(|_| secrets)
    }

    /// The publish key as the follower last saw it.
    fn latest(&self, master: &PrivateKey) -> KeyResult {
        // The row is read under the lock, so that no thread brings an older key back.
        let mut publish = self.publish.lock();
        let fleet = self.follower.latest().ok_or_else(unseeded)?;
        let (_, seed) = seeds(&fleet)?;
        if let Some((_, key)) = publish.as_ref().filter(|(known, _)| *known == seed) {
            return Ok(Arc::clone(key));
        }
        let secret = KeyString::new(&master.derive("publish", &seed));
        let key = Arc::new(PublishKey::sign(secret, master)?);
        if publish.replace((seed, Arc::clone(&key))).is_some() {
            self.telemetry.rotated(cause_of_last(&fleet).unwrap_or(RotationCause::Request).name());
        }
        Ok(key)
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
    fn publish_key(&self, terms: PublishTerms<'_>, asked: Instant) -> KeyResult {
        if !self.follower.was_trusted_since(asked) {
            self.follower.catch_up()?;
        }
        self.latest(terms.master)
    }

    fn own_sessions(&self) -> Option<&SessionKeys> {
        Some(&self.sessions)
    }

    fn keep_up(&self, PublishTerms { master, rotation }: PublishTerms<'_>) {
        if let Some(fleet) = self.follower.trusted() {
            let _ = self.rotate_if_due(fleet, rotation).and_then(|()| self.latest(master));
        }
    }

    fn rotate(&self, terms: PublishTerms<'_>, actor: Actor) -> KeyResult {
        self.replace(None, RotationCause::Request, &actor)?;
        self.latest(terms.master)
    }

    fn unexposed_key(&self, terms: PublishTerms<'_>) -> KeyResult {
        self.rotate_if_due(self.follower.catch_up()?, terms.rotation.at_once())?;
        self.latest(terms.master)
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
