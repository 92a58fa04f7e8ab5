//! A mirror as sign-ins use it. A key that the database is known to accept needs only its file.

use std::sync::Arc;

use saltgate_proto::crypto::{KeyMark, PublicKey};
use saltgate_proto::id::MinionId;

use super::Mirror;
use super::copies::mark_of;
use crate::audit::Actor;
use crate::file_store::FileCache;
use crate::os::clock::Time;
use crate::state::{Folder, Lookup, StoreError};
use crate::store::{
    Action, Applied, Caps, Change, CommitError, KeyCount, KeyVersion, NodeStore, Store, StoredKey,
};

pub(super) struct MirroredKeys {
    pub files: FileCache,
    pub mirror: Arc<Mirror>,
}

impl MirroredKeys {
    fn rows(&self) -> &dyn NodeStore {
        self.mirror.shared.keys()
    }
}

impl NodeStore for MirroredKeys {
    fn store(&self) -> &Store {
        self.files.store()
    }

    fn records(&self) -> &Store {
        self.rows().store()
    }

    fn find<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>> {
        self.files.find(id)
    }

    fn remembered(&self, id: &MinionId) -> Option<Arc<StoredKey>> {
        self.files.remembered(id)
    }

    fn find_anew<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>> {
        Box::pin(async {
            self.mirror.level(id).await?;
            self.files.find(id).await
        })
    }

    fn find_for<'a>(
        &'a self,
        id: &'a MinionId,
        offered: &'a [u8],
    ) -> Lookup<'a, Option<Arc<StoredKey>>> {
        Box::pin(async {
            let (found, (mark, _)) = (self.files.find(id).await?, mark_of(offered));
            let is_in = |folder| found.as_ref().is_some_and(|it| it.seen.folder == folder);
            let parsed = found.as_ref().and_then(|it| it.key.as_ref()?.as_ref().ok());
            let is_same = parsed.is_none_or(|key| key.mark() == mark);
            if is_in(Folder::Accepted) && is_same && self.mirror.is_agreed(id, mark) {
                return Ok(found);
            }
            match self.find_anew(id).await {
                Err(_) if is_in(Folder::Rejected) => Ok(found),
                anew => anew,
            }
        })
    }

    fn still_stands(&self, id: &MinionId, seen: KeyVersion) -> Result<bool, StoreError> {
        self.files.still_stands(id, seen)
    }

    fn has_denied(&self, id: &MinionId, found: &StoredKey, key: &PublicKey) -> bool {
        self.files.has_denied(id, found, key)
    }

    /// A file that someone has put here lets nobody in until the database has its key.
    fn is_durable(&self, id: &MinionId, found: &StoredKey) -> bool {
        matches!(&found.key, Some(Ok(key)) if self.mirror.is_agreed(id, key.mark()))
    }

    fn count(&self, key_count: &mut KeyCount) -> Option<usize> {
        self.rows().count(key_count)
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.files.obstacle()
    }

    fn commit(&self, changes: &[Change], terms: &[(Actor, Caps)]) -> Vec<Applied<CommitError>> {
        // A sign-in deletes only a file that another outranks. The database has no such row.
        let is_tidying = |change: &Change| matches!(change.action, Action::Delete(_));
        let (of_rows, their_terms): (Vec<_>, Vec<_>) =
            changes.iter().zip(terms).filter(|(change, _)| !is_tidying(change)).unzip();
        let keeper = (!of_rows.is_empty()).then(|| self.mirror.keeper.lock());
        let made = keeper.and_then(|mut it| Some(it.as_mut()?.commit(&of_rows, &their_terms)));
        let mut made = made.into_iter().flatten();
        let result = |place: usize| match is_tidying(&changes[place]) {
            true => self.files.commit(&changes[place..=place], &terms[place..=place]).pop(),
            false => made.next(),
        };
        (0..changes.len()).map(result).map(|it| it.unwrap_or(Err(CommitError::Lost))).collect()
    }

    fn after_commit(
        &self,
        id: &MinionId,
        _: KeyVersion,
        _: i64,
    ) -> Result<Option<Arc<StoredKey>>, StoreError> {
        self.files.lookup(id)
    }

    fn catch_up(&self) {
        self.rows().catch_up();
    }

    fn revoked_anywhere(&self, key: KeyMark) -> Lookup<'_, Option<Time>> {
        self.rows().revoked_anywhere(key)
    }

    /// No new key is accepted without the database, so the policy matters only with it.
    fn fleet_policy(&self) -> Option<Option<String>> {
        let is_known =
            |policy: &Option<_>| policy.is_some() || self.mirror.shared.fault().is_none();
        self.rows().fleet_policy().filter(is_known)
    }

    fn set_fleet_policy(&self, policy: &str, operator: Option<&Actor>) -> anyhow::Result<()> {
        self.rows().set_fleet_policy(policy, operator)
    }
}
