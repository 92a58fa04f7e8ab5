//! Keys in files: sharded in a state folder, or in Salt's flat folders.
//!
//! A writer holds the lock of the id's shard.

mod batch;
mod cache;
mod change;
mod recording;
mod survey;

use std::collections::BTreeSet;
use std::sync::Arc;

use saltgate_proto::crypto::MAX_KEY_FILE_BYTES;
use saltgate_proto::id::MinionId;

pub use cache::FileCache;

use crate::audit::{Actor, Audit};
use crate::os::files::Identity;
use crate::state::{Disk, Folder, Layout, Shard, StoreError};
use crate::store::{Applied, Backend, Change, KeyCount, KeyVersion, PRECEDENCE, Store, Visit};
use crate::tokens::Tokens;

/// A folder that changed this recently could change again without its time moving.
const CLOCK_TICK_NANOSECONDS: i64 = 20_000_000;

struct FileStore {
    disk: Arc<Disk>,
}

impl Store {
    /// The keys in an open folder. Changes go to its audit log, if it is a state folder.
    pub fn in_files(disk: impl Into<Arc<Disk>>) -> Self {
        let disk = disk.into();
        let audit = (disk.layout() == Layout::Hashed).then(|| Audit::new(Arc::clone(&disk)));
        Self::new(FileStore { disk: Arc::clone(&disk) }, disk, audit)
    }
}

impl FileStore {
    fn shard(&self, id: &MinionId) -> Shard {
        self.disk.layout().shard(id)
    }
}

impl Backend for FileStore {
    fn current(&self, id: &MinionId) -> Result<Option<KeyVersion>, StoreError> {
        let shard = self.shard(id);
        for folder in PRECEDENCE {
            if let Some(identity) = self.disk.stat_afresh(&shard.file(folder, id))? {
                return Ok(Some(KeyVersion { folder, identity }));
            }
        }
        Ok(None)
    }

    fn seen(&self, folder: Folder, id: &MinionId) -> Result<Option<KeyVersion>, StoreError> {
        let identity = self.disk.stat_file(&self.shard(id).file(folder, id))?;
        Ok(identity.map(|identity| KeyVersion { folder, identity }))
    }

    fn read(
        &self,
        folder: Folder,
        id: &MinionId,
    ) -> Result<Option<(KeyVersion, Vec<u8>)>, StoreError> {
        let file = self.disk.read(&self.shard(id).file(folder, id), MAX_KEY_FILE_BYTES)?;
        Ok(file.map(|file| (KeyVersion { folder, identity: file.identity }, file.bytes)))
    }

    fn list(&self, folder: Folder) -> Result<BTreeSet<MinionId>, StoreError> {
        let mut ids = Vec::new();
        for shard in self.disk.layout().shards() {
            self.disk.list_keys(&shard.folder(folder), |name| {
                ids.extend(MinionId::stored(name).ok().filter(|id| self.shard(id) == shard));
            })?;
        }
        Ok(ids.into_iter().collect())
    }

    /// Costs one `stat` for each shard, and lists only the folders that have changed.
    fn count(&self, key_count: &mut KeyCount) -> Result<usize, StoreError> {
        let (shards, folder) = (self.disk.layout().shards(), key_count.folder);
        key_count.shards.resize(shards.len(), (None, 0));
        for (shard, (counted, count)) in shards.into_iter().zip(&mut key_count.shards) {
            let path = shard.folder(folder);
            let version = self.disk.stat(&path)?;
            if version.is_none() {
                (*counted, *count) = (None, 0);
            } else if version != *counted {
                let settled = Identity::now() - CLOCK_TICK_NANOSECONDS;
                let mut names = 0;
                self.disk.list_keys(&path, |_| names += 1)?;
                (*counted, *count) = (version.filter(|version| version.changed < settled), names);
            }
        }
        Ok(key_count.shards.iter().map(|(_, count)| count).sum())
    }

    fn survey(&self, visit: &mut Visit<'_>) -> anyhow::Result<()> {
        self.survey_shards(visit)
    }

    fn apply<'a>(
        &self,
        store: &Store,
        changes: &[Change],
        actor: &dyn Fn(usize) -> &'a Actor,
    ) -> Vec<Applied> {
        self.apply_group(store, changes, actor)
    }

    fn tokens(&self, audit: Arc<Audit>) -> Tokens {
        Tokens::in_folder(audit)
    }

    fn document(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self.disk.read(name, limit)?.map(|file| file.bytes))
    }

    fn set_document(&self, name: &str, content: &[u8]) -> Result<(), StoreError> {
        self.disk.replace_file(name, content)
    }
}
