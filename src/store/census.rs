//! How many keys each folder holds. Only folders that have changed are counted again.

use super::layout::SHARDS;
use super::{Folder, Store, StoreError};
use crate::files::Identity;

/// A folder that changed this recently could change again without its time moving.
const CLOCK_TICK_NANOSECONDS: i64 = 20_000_000;

/// The size of one folder across all shards.
#[derive(Debug)]
pub struct Census {
    folder: Folder,
    /// Each shard's count, and the version of its folder for which that count is sure.
    shards: Vec<(Option<Identity>, usize)>,
}

impl Census {
    /// Counts nothing yet.
    pub fn new(folder: Folder) -> Self {
        Self { folder, shards: vec![(None, 0); SHARDS] }
    }

    /// Which folder it counts.
    pub fn folder(&self) -> Folder {
        self.folder
    }

    /// The number of keys now, whoever wrote them. Costs one `stat` for each shard.
    pub fn count(&mut self, store: &Store) -> Result<usize, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = store.database() {
            return super::postgres::count(database, self.folder);
        }
        for (shard, (counted, count)) in
            store.disk.layout().shards().into_iter().zip(&mut self.shards)
        {
            let path = shard.folder(self.folder);
            let version = store.disk.stat(&path)?;
            if version.is_none() {
                (*counted, *count) = (None, 0);
            } else if version != *counted {
                let settled = Identity::now() - CLOCK_TICK_NANOSECONDS;
                let mut names = 0;
                store.disk.list_keys(&path, |_| names += 1)?;
                (*counted, *count) = (version.filter(|version| version.changed < settled), names);
            }
        }
        Ok(self.shards.iter().map(|(_, count)| count).sum())
    }
}
