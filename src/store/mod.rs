//! The state folder, and the minion keys in it.
//!
//! Readers take no lock. Writers compare and set under a lock on the shard, so any number of
//! processes can share one store.

mod batch;
mod cache;
mod census;
mod change;
mod committer;
mod disk;
mod home;
mod layout;
mod placeholder;
mod plan;
mod recording;
mod rotation_request;
mod selection;
mod state_dir;
mod survey;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use cache::{KeyCache, StoredKey};
pub use census::Census;
pub use change::{Action, Change, ChangeError};
pub use committer::{Caps, CommitError, Committer, Sequel};
pub use disk::{Disk, Step, StoreError, Watcher};
pub use home::{JOINED, Joined};
pub use layout::{Folder, KEYS, Layout, Shard};
pub use placeholder::Placeholder;
pub use plan::{Plan, Refusal, Verb};
pub use rotation_request::RotationRequest;
pub use selection::Selection;
pub use state_dir::{
    AUTOSIGN_STUBS, FORMAT_FILE, IMPORTED, KEY_RECORD, REPLACED, ROTATE, SPOOL, STAGING,
    UNFINISHED_IMPORT, UNFINISHED_RESTORE, UPSTREAM_SPOOL,
};
pub use survey::{KEY_CACHE, Surveyed};

use crate::audit::Audit;
use crate::crypto::{Fingerprint, MAX_KEY_FILE_BYTES};
use crate::database::Database;
use crate::files::Identity;
use crate::id::MinionId;

/// If damage leaves an id in two states, the first of these counts.
const PRECEDENCE: [Folder; 3] = [Folder::Rejected, Folder::Accepted, Folder::Pending];

/// One version of one key file. A change names it, and fails if the file has changed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    /// Where the file is.
    pub folder: Folder,
    /// Which version it is.
    pub identity: Identity,
}

/// Minion keys in a state folder.
pub struct Store {
    disk: Arc<Disk>,
    audit: Option<Arc<Audit>>,
    database: Option<Arc<Database>>,
}

impl Store {
    /// The keys in an open folder. Changes go to its audit log, if it is a state folder.
    pub fn new(disk: impl Into<Arc<Disk>>) -> Self {
        let disk = disk.into();
        let audit = (disk.layout() == Layout::Hashed).then(|| Audit::new(Arc::clone(&disk)));
        Self { disk, audit, database: None }
    }

    /// The keys in `database`, for the node or the command whose state folder is `disk`.
    pub fn in_database(disk: Arc<Disk>, database: Arc<Database>) -> Self {
        let audit = Audit::in_database(Arc::clone(&disk), Arc::clone(&database));
        Self { disk, audit: Some(audit), database: Some(database) }
    }

    /// Where the keys are, unless they are in files.
    pub fn database(&self) -> Option<&Arc<Database>> {
        self.database.as_ref()
    }

    /// The same keys, with their changes going to `audit`.
    pub fn with_audit(self, audit: Arc<Audit>) -> Self {
        Self { audit: Some(audit), ..self }
    }

    /// Where changes are recorded. A stock master's folder has no log of its own.
    pub fn audit(&self) -> Option<&Arc<Audit>> {
        self.audit.as_ref()
    }

    /// The state folder.
    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    fn shard(&self, id: &MinionId) -> Shard {
        self.disk.layout().shard(id)
    }

    /// The file that gives an id its state. No file is opened.
    pub fn current(&self, id: &MinionId) -> Result<Option<Seen>, StoreError> {
        let shard = self.shard(id);
        for folder in PRECEDENCE {
            if let Some(identity) = self.disk.stat(&shard.file(folder, id))? {
                return Ok(Some(Seen { folder, identity }));
            }
        }
        Ok(None)
    }

    /// An id's file in one folder. No file is opened.
    pub fn seen(&self, folder: Folder, id: &MinionId) -> Result<Option<Seen>, StoreError> {
        let identity = self.disk.stat(&self.shard(id).file(folder, id))?;
        Ok(identity.map(|identity| Seen { folder, identity }))
    }

    /// The content of an id's file in one folder, whether or not it is a key.
    pub fn read(
        &self,
        folder: Folder,
        id: &MinionId,
    ) -> Result<Option<(Seen, Vec<u8>)>, StoreError> {
        let file = self.disk.read(&self.shard(id).file(folder, id), MAX_KEY_FILE_BYTES)?;
        Ok(file.map(|file| (Seen { folder, identity: file.identity }, file.bytes)))
    }

    /// The fingerprint of an id's file in one folder, if that can be read and is a key.
    pub fn fingerprint(&self, folder: Folder, id: &MinionId) -> Option<Fingerprint> {
        Fingerprint::of_file(&self.read(folder, id).ok()??.1)
    }

    /// The ids in one folder. Only names are read; one that no lookup would find is left out.
    pub fn list(&self, folder: Folder) -> Result<BTreeSet<MinionId>, StoreError> {
        let mut ids = Vec::new();
        for shard in self.disk.layout().shards() {
            self.disk.list(&shard.folder(folder), |name| {
                ids.extend(MinionId::stored(name).ok().filter(|id| self.shard(id) == shard));
            })?;
        }
        Ok(ids.into_iter().collect())
    }
}
