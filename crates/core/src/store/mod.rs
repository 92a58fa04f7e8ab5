//! Minion keys and the records that go with them, wherever they are kept.
//!
//! Readers take no lock. Writers compare and set, so any number of processes can share one store.

mod change;
mod committer;
mod node_store;
mod plan;
mod rekey_table;
mod revocations;
mod selection;
mod survey;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use saltgate_proto::crypto::{Fingerprint, PublicKey};
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

pub use change::{Action, Change, ChangeError};
pub use committer::{Caps, CommitError, Committer, OnCommit};
pub use node_store::{KeyLru, NodeStore, SharedReplays, StoredKey};
pub use plan::{OperatorPlan, SkipReason, Verb};
pub use rekey_table::RekeyTable;
pub use revocations::Revocations;
pub(crate) use revocations::Revoking;
pub use selection::Selection;
pub use survey::{KeyText, Surveyed, Visit};

use crate::audit::{Actor, Audit};
use crate::instances::{InstanceFile, InstanceStore};
use crate::os::files::Identity;
use crate::state::{Disk, Folder, StoreError};
use crate::tokens::Tokens;

/// If damage leaves an id in two states, the first of these counts.
pub const PRECEDENCE: [Folder; 3] = [Folder::Rejected, Folder::Accepted, Folder::Pending];
/// How many ids' keys are read ahead at once.
const READ_AHEAD: usize = 2048;

/// One version of one key file. A change names it, and fails if the file has changed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyVersion {
    pub folder: Folder,
    pub identity: Identity,
}

/// What became of a change: the key that it left, if any.
pub type Applied<E = ChangeError> = Result<Option<KeyVersion>, E>;

/// One way to keep keys. All its methods block.
pub trait Backend: Any + Send + Sync {
    /// The key that gives an id its state. No file is read.
    fn current(&self, id: &MinionId) -> Result<Option<KeyVersion>, StoreError>;
    /// An id's key in one folder. No file is opened, and a folder of that name is no key.
    fn seen(&self, folder: Folder, id: &MinionId) -> Result<Option<KeyVersion>, StoreError>;
    /// The content of an id's file in one folder, whether or not it is a key.
    fn read(
        &self,
        folder: Folder,
        id: &MinionId,
    ) -> Result<Option<(KeyVersion, Vec<u8>)>, StoreError>;
    /// The ids in one folder. Only names are read; one that no lookup would find is left out.
    fn list(&self, folder: Folder) -> Result<BTreeSet<MinionId>, StoreError>;
    fn count(&self, key_count: &mut KeyCount) -> Result<usize, StoreError>;
    /// Visits each id once, in a state that it had meanwhile. None that stays is missed.
    fn survey(&self, visit: &mut Visit<'_>) -> anyhow::Result<()>;
    /// Does the work of [`Store::apply_by`].
    /// `store` has the audit log, and says whether a revocation calls for a rotation.
    fn apply<'a>(
        &self,
        store: &Store,
        changes: &[Change],
        actor: &dyn Fn(usize) -> &'a Actor,
    ) -> Vec<Applied>;
    fn tokens(&self, audit: Arc<Audit>) -> Tokens;
    /// A record that goes with the keys: a file of the state folder, or a row that all nodes see.
    fn document(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>, StoreError>;
    /// Writes such a record durably and whole.
    fn set_document(&self, name: &str, content: &[u8]) -> Result<(), StoreError>;

    /// Fails for a shared store that no node has joined, and that has no key. A revocation or a
    /// backup there would seem to succeed.
    fn ensure_in_use(&self) -> anyhow::Result<()> {
        Ok(())
    }

    /// The same keys with those of `ids` in memory, if that is quicker than a read for each.
    fn read_ahead(&self, _ids: &[MinionId]) -> Result<Option<Arc<dyn Backend>>, StoreError> {
        Ok(None)
    }

    fn instances(&self, audit: Arc<Audit>) -> Box<dyn InstanceStore> {
        Box::new(InstanceFile::new(audit))
    }

    /// There if several hosts share it.
    fn rekey_table(&self, _audit: Arc<Audit>) -> Option<Arc<dyn RekeyTable>> {
        None
    }

    /// What drives its connections, if several nodes share it over a network.
    fn runtime(&self) -> Option<&tokio::runtime::Handle> {
        None
    }
}

/// Minion keys: a handle on a [`Backend`], whose methods it also has. A clone shares the backend.
#[derive(Clone)]
pub struct Store {
    backend: Arc<dyn Backend>,
    disk: Arc<Disk>,
    audit: Option<Arc<Audit>>,
    /// Whether a revocation is written together with a call for a rotation.
    pub rotates: bool,
    /// There if the node is in this process, and so needs no file to hear of revocations.
    pub(crate) node: Option<Arc<Revocations>>,
}

impl Store {
    /// The keys in `backend`, for the node or the command whose folder is `disk`.
    pub fn new(backend: impl Backend, disk: Arc<Disk>, audit: Option<Arc<Audit>>) -> Self {
        Self { backend: Arc::new(backend), disk, audit, rotates: true, node: None }
    }

    /// The same keys, whose revocation calls for a rotation only if `rotates`.
    pub fn rotating(self, rotates: bool) -> Self {
        Self { rotates, ..self }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Whether several nodes share the keys. They are not in files then.
    pub fn is_shared(&self) -> bool {
        self.backend.runtime().is_some()
    }

    /// Runs a future that waits for nothing but this store. It blocks.
    pub fn wait_for<T>(&self, lookup: impl Future<Output = T>) -> T {
        let _timers = self.backend.runtime().map(tokio::runtime::Handle::enter);
        pollster::block_on(tokio::task::unconstrained(lookup))
    }

    pub fn with_audit(self, audit: Arc<Audit>) -> Self {
        Self { audit: Some(audit), ..self }
    }

    /// Where changes are recorded. Salt's folders have no log of their own.
    pub fn audit(&self) -> Option<&Arc<Audit>> {
        self.audit.as_ref()
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn shared_disk(&self) -> Arc<Disk> {
        Arc::clone(&self.disk)
    }

    /// How many keys each folder has, by its name.
    pub fn counts(&self) -> Result<BTreeMap<&'static str, usize>, StoreError> {
        Folder::ALL.into_iter().map(|it| Ok((it.name(), KeyCount::new(it).count(self)?))).collect()
    }

    /// The join tokens, which are where the audit log is.
    pub fn tokens(&self) -> Option<Tokens> {
        self.audit.clone().map(|audit| self.backend.tokens(audit))
    }

    /// The machines that have joined on a proof, which are there too.
    pub fn instances(&self) -> Option<Box<dyn InstanceStore>> {
        self.audit.clone().map(|audit| self.backend.instances(audit))
    }

    pub fn rekey_table(&self) -> Option<Arc<dyn RekeyTable>> {
        self.backend.rekey_table(self.audit.clone()?)
    }

    /// The fingerprint of an id's file in one folder, if that can be read and is a key.
    pub fn fingerprint(&self, folder: Folder, id: &MinionId) -> Option<Fingerprint> {
        Fingerprint::of_file(&self.read(folder, id).ok()??.1)
    }

    /// An id's file in one folder, if that can be read and holds `key`.
    pub fn copy_in(&self, folder: Folder, id: &MinionId, key: &PublicKey) -> Option<KeyVersion> {
        let (seen, text) = self.read(folder, id).ok()??;
        (PublicKey::from_pem(&text).as_ref() == Ok(key)).then_some(seen)
    }

    /// Calls `visit` with each id, and a store in which reading that id's keys costs no query.
    pub fn each<E: From<StoreError>>(
        &self,
        ids: &[MinionId],
        mut visit: impl FnMut(&Self, &MinionId) -> Result<(), E>,
    ) -> Result<(), E> {
        ids.chunks(READ_AHEAD).try_for_each(|group| {
            let ahead = self.backend.read_ahead(group)?;
            let ahead = ahead.map(|backend| Self { backend, ..self.clone() });
            group.iter().try_for_each(|id| visit(ahead.as_ref().unwrap_or(self), id))
        })
    }

    /// [`Store::apply_by`], in the name of whoever runs this process.
    pub fn apply(&self, changes: &[Change]) -> Vec<Applied> {
        let user = Actor::this_user("library");
        self.apply_by(changes, |_| &user)
    }

    /// Makes changes in order, each in the name of the actor for its place. Each that succeeds is
    /// durable, with its line of the audit log.
    pub fn apply_by<'a>(
        &self,
        changes: &[Change],
        actor: impl Fn(usize) -> &'a Actor,
    ) -> Vec<Applied> {
        self.backend.apply(self, changes, &actor)
    }
}

impl Deref for Store {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.backend
    }
}

/// The size of one folder. Keep it, and the next count is quicker.
#[derive(Debug)]
pub struct KeyCount {
    pub folder: Folder,
    /// With files: each shard's count, and the version of its folder for which that count is sure.
    pub(crate) shards: Vec<(Option<Identity>, usize)>,
}

impl KeyCount {
    pub fn new(folder: Folder) -> Self {
        Self { folder, shards: Vec::new() }
    }

    /// The number of keys now, whoever wrote them.
    pub fn count(&mut self, store: &Store) -> Result<usize, StoreError> {
        store.backend.count(self)
    }
}

/// A pending key, as a daemon's status shows it.
#[derive(Debug, Serialize, Deserialize)]
pub struct PendingKey {
    pub id: MinionId,
    pub age_seconds: u64,
    pub address: Option<IpAddr>,
    pub fingerprint: Option<Fingerprint>,
}
