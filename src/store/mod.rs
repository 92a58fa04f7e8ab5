//! The state folder, and the minion keys in it.
//!
//! They are in files, or in a database that several nodes share. Readers take no lock. Writers compare and set under a lock on the shard, so any number of
//! processes can share one store.

mod batch;
mod cache;
mod census;
mod change;
mod committer;
mod disk;
mod home;
mod layout;
mod links;
mod placeholder;
mod plan;
#[cfg(feature = "postgres")]
pub mod postgres;
mod probe;
mod recording;
mod revoked;
mod root;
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
pub use home::{JOINED, Joined, MASTER_RECORD, master_record, recorded_master};
pub use layout::{Folder, KEYS, Layout, Shard};
pub use placeholder::Placeholder;
pub use plan::{Plan, Refusal, Verb};
pub use revoked::REVOKED;
pub use rotation_request::{RotationRequest, Told};
pub use selection::Selection;
pub use state_dir::{
    AUTOSIGN_STUBS, FORMAT_FILE, IMPORTED, KEY_RECORD, REPLACED, ROTATE, SEEN_REVOCATIONS, SPOOL,
    STAGING, UNFINISHED_IMPORT, UNFINISHED_RESTORE, UPSTREAM_SPOOL,
};
pub use survey::Surveyed;

use crate::audit::Audit;
use crate::crypto::{Fingerprint, MAX_KEY_FILE_BYTES, PublicKey};
use crate::database::Database;
use crate::files::Identity;
use crate::id::MinionId;

/// If damage leaves an id in two states, the first of these counts.
const PRECEDENCE: [Folder; 3] = [Folder::Rejected, Folder::Accepted, Folder::Pending];

/// How many ids' keys one query reads.
#[cfg(feature = "postgres")]
const READ_AHEAD: usize = 2048;

/// One version of one key file. A change names it, and fails if the file has changed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    /// Where the file is.
    pub folder: Folder,
    /// Which version it is.
    pub identity: Identity,
}

/// Minion keys in a state folder, or in its database. A clone is a handle on the same ones.
#[derive(Clone)]
pub struct Store {
    disk: Arc<Disk>,
    audit: Option<Arc<Audit>>,
    database: Option<Arc<Database>>,
    /// Whether a revocation is written together with a call for a rotation.
    rotates: bool,
    /// Whether the daemon is in this process, and so needs no file to hear of revocations.
    is_daemons: bool,
    #[cfg(feature = "postgres")]
    ahead: Arc<postgres::Ahead>,
}

impl Store {
    /// The keys in an open folder. Changes go to its audit log, if it is a state folder.
    pub fn new(disk: impl Into<Arc<Disk>>) -> Self {
        let disk = disk.into();
        let audit = (disk.layout() == Layout::Hashed).then(|| Audit::new(Arc::clone(&disk)));
        Self {
            disk,
            audit,
            database: None,
            rotates: true,
            is_daemons: false,
            #[cfg(feature = "postgres")]
            ahead: Arc::default(),
        }
    }

    /// The keys in `database`, for the node or the command whose state folder is `disk`.
    pub fn in_database(disk: Arc<Disk>, database: Arc<Database>) -> Self {
        let audit = Audit::in_database(Arc::clone(&disk), Arc::clone(&database));
        Self { audit: Some(audit), database: Some(database), ..Self::new(disk) }
    }

    /// The same keys, whose revocation calls for a rotation only if `rotates`.
    pub fn rotating(self, rotates: bool) -> Self {
        Self { rotates, ..self }
    }

    /// The same keys, for the process that holds the publish key.
    pub fn of_daemon(self) -> Self {
        Self { is_daemons: true, ..self }
    }

    /// Where the keys are, unless they are in files.
    pub fn database(&self) -> Option<&Arc<Database>> {
        self.database.as_ref()
    }

    /// Runs a future that waits for nothing but this store. It blocks.
    pub fn wait_for<T>(&self, lookup: impl Future<Output = T>) -> T {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return database.block_on(lookup);
        }
        pollster::block_on(lookup)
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
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return Ok(self.held(database, id)?.own.map(|row| row.seen));
        }
        let shard = self.shard(id);
        for folder in PRECEDENCE {
            if let Some(identity) = self.disk.stat(&shard.file(folder, id))? {
                return Ok(Some(Seen { folder, identity }));
            }
        }
        Ok(None)
    }

    /// An id's file in one folder. No file is opened, and a folder of that name is none.
    pub fn seen(&self, folder: Folder, id: &MinionId) -> Result<Option<Seen>, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return Ok(self.held(database, id)?.take(folder).map(|row| row.seen));
        }
        let identity = self.disk.stat_file(&self.shard(id).file(folder, id))?;
        Ok(identity.map(|identity| Seen { folder, identity }))
    }

    /// The content of an id's file in one folder, whether or not it is a key.
    pub fn read(
        &self,
        folder: Folder,
        id: &MinionId,
    ) -> Result<Option<(Seen, Vec<u8>)>, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return Ok(self.held(database, id)?.take(folder).map(|row| (row.seen, row.text)));
        }
        let file = self.disk.read(&self.shard(id).file(folder, id), MAX_KEY_FILE_BYTES)?;
        Ok(file.map(|file| (Seen { folder, identity: file.identity }, file.bytes)))
    }

    /// The fingerprint of an id's file in one folder, if that can be read and is a key.
    pub fn fingerprint(&self, folder: Folder, id: &MinionId) -> Option<Fingerprint> {
        Fingerprint::of_file(&self.read(folder, id).ok()??.1)
    }

    /// An id's file in one folder, if that can be read and holds `key`.
    pub fn copy_in(&self, folder: Folder, id: &MinionId, key: &PublicKey) -> Option<Seen> {
        let (seen, text) = self.read(folder, id).ok()??;
        (PublicKey::from_pem(&text).as_ref() == Ok(key)).then_some(seen)
    }

    /// The ids in one folder. Only names are read; one that no lookup would find is left out.
    pub fn list(&self, folder: Folder) -> Result<BTreeSet<MinionId>, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return postgres::list(database, folder);
        }
        let mut ids = Vec::new();
        for shard in self.disk.layout().shards() {
            self.disk.list_keys(&shard.folder(folder), |name| {
                ids.extend(MinionId::stored(name).ok().filter(|id| self.shard(id) == shard));
            })?;
        }
        Ok(ids.into_iter().collect())
    }

    /// Calls `visit` with each id, and a store in which reading that id's keys costs no query.
    pub fn each<E: From<StoreError>>(
        &self,
        ids: &[MinionId],
        mut visit: impl FnMut(&Self, &MinionId) -> Result<(), E>,
    ) -> Result<(), E> {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return ids.chunks(READ_AHEAD).try_for_each(|group| {
                let store = self.read_ahead(database, group)?;
                group.iter().try_for_each(|id| visit(&store, id))
            });
        }
        ids.iter().try_for_each(|id| visit(self, id))
    }
}
