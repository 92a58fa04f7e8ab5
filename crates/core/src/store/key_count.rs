//! How many keys a folder holds.

use super::Store;
use crate::os::files::Identity;
use crate::state::{Folder, StoreError};

/// The size of one folder. Keep it, and the next count is quicker.
#[derive(Debug)]
pub struct KeyCount {
    folder: Folder,
    /// With files: each shard's count, and the version of its folder for which that count is sure.
    pub(crate) shards: Vec<(Option<Identity>, usize)>,
}

impl KeyCount {
    pub fn new(folder: Folder) -> Self {
        Self { folder, shards: Vec::new() }
    }

    pub fn folder(&self) -> Folder {
        self.folder
    }

    /// The number of keys now, whoever wrote them.
    pub fn count(&mut self, store: &Store) -> Result<usize, StoreError> {
        store.backend.count(self)
    }
}
