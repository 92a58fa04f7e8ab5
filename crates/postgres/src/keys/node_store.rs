//! The keys in the database, as a running node uses them. A follower drops from the cache what changes.

use std::sync::Arc;

use saltgate_core::audit::Actor;
use saltgate_core::os::clock::Time;
use saltgate_core::state::{Lookup, StoreError};
use saltgate_core::store::{
    Applied, Caps, Change, CommitError, KeyCount, KeyLru, KeyVersion, NodeStore, SharedReplays,
    Store, StoredKey,
};
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{KeyMark, PublicKey};
use saltgate_proto::id::MinionId;

use super::{Follower, Following, write};
use crate::connection::Database;
use crate::replays::OpenedAnywhere;
use crate::tables::{fleet, revocations};

pub(crate) struct FollowedKeys {
    store: Store,
    database: Arc<Database>,
    entries: KeyLru,
    pub follower: Arc<Follower>,
    pub telemetry: Arc<Telemetry>,
}

impl FollowedKeys {
    /// Starts to follow `database`.
    pub(crate) fn start(
        store: Store,
        database: Arc<Database>,
        following: Following,
        telemetry: Arc<Telemetry>,
    ) -> anyhow::Result<Self> {
        let entries = following.entries.clone();
        let follower = Follower::start(database.clone(), following, telemetry.clone())?;
        Ok(Self { store, database, entries, follower: follower.into(), telemetry })
    }

    /// A key that can be used without asking.
    fn trusted(&self, id: &MinionId) -> Option<Arc<StoredKey>> {
        self.follower.trusted().and_then(|_| self.entries.get(id))
    }
}

impl NodeStore for FollowedKeys {
    fn store(&self) -> &Store {
        &self.store
    }

    fn find<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>> {
        let Some(entry) = self.trusted(id) else { return self.find_anew(id) };
        self.telemetry.metrics.cache_hits.inc();
        Box::pin(async { Ok(Some(entry)) })
    }

    fn remembered(&self, id: &MinionId) -> Option<Arc<StoredKey>> {
        self.trusted(id)
    }

    fn find_anew<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>> {
        Box::pin(async {
            let (_, found) = self.follower.ask(Some(id)).await?;
            Ok(found.inspect(|_| _ = self.telemetry.metrics.cache_misses.inc()))
        })
    }

    fn still_stands(&self, id: &MinionId, seen: KeyVersion) -> Result<bool, StoreError> {
        let found = self.trusted(id).map_or_else(|| self.lookup(id), |entry| Ok(Some(entry)))?;
        Ok(found.is_some_and(|found| found.seen == seen))
    }

    fn has_denied(&self, _: &MinionId, found: &StoredKey, key: &PublicKey) -> bool {
        found.denied.as_deref() == Some(key)
    }

    fn count(&self, key_count: &mut KeyCount) -> Option<usize> {
        self.follower.latest().map(|fleet| fleet.counts[key_count.folder as usize])
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.follower.loss().map(|_| "the database cannot be reached")
    }

    /// Other nodes add keys too, so the caps are held under the database's lock.
    fn commit(&self, changes: &[Change], terms: &[(Actor, Caps)]) -> Vec<Applied<CommitError>> {
        let actor = |place: usize| &terms[place].0;
        let applied =
            write::apply(&self.store, &self.database, changes.into(), actor, |place, counts| {
                let has_room = |folder, cap| Ok(counts[folder as usize] < cap);
                terms[place].1.admit(&changes[place].action, has_room)
            });
        if changes.iter().zip(&applied).any(|(it, result)| it.action.revokes() && result.is_ok()) {
            self.catch_up();
        }
        applied
    }

    fn catch_up(&self) {
        let _ = self.follower.catch_up();
    }

    fn settled(&self) -> Lookup<'_, ()> {
        Box::pin(async {
            if self.follower.trusted().is_none() {
                self.follower.ask(None).await?;
            }
            Ok(())
        })
    }

    fn revoked_anywhere(&self, key: KeyMark) -> Lookup<'_, Option<Time>> {
        Box::pin(revocations::revoked_at(&self.database, key))
    }

    fn rekey_serial(&self) -> Option<u64> {
        self.follower.trusted().map(|fleet| fleet.rekey_serial)
    }

    fn fleet_policy(&self) -> Option<Option<String>> {
        Some(self.follower.latest().and_then(|fleet| fleet.policy.clone()))
    }

    fn set_fleet_policy(&self, policy: &str, operator: Option<&Actor>) -> anyhow::Result<()> {
        Ok(fleet::set_policy(&self.database, &self.telemetry.audit, policy, operator)?)
    }

    fn shared_replays(&self, max_age: i64) -> Option<Box<dyn SharedReplays>> {
        Some(Box::new(OpenedAnywhere::new(Arc::clone(&self.database), max_age)))
    }
}
