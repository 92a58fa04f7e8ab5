//! A store as a running node uses it: parsed keys come from an LRU. Absence is never cached.

use std::hash::RandomState;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hashlink::LruCache;
use parking_lot::Mutex;
use saltgate_proto::crypto::{KeyMark, PublicKey};
use saltgate_proto::id::MinionId;

use super::{Applied, Caps, Change, CommitError, KeyCount, KeyVersion, Store};
use crate::audit::Actor;
use crate::os::clock::Time;
use crate::state::{Lookup, StoreError};

/// An id's current key, parsed.
#[derive(Debug)]
pub struct StoredKey {
    pub seen: KeyVersion,
    /// The key, or what is wrong with it. A rejected key is not read.
    pub key: Option<Result<PublicKey, StoreError>>,
    /// Whether it is known to survive a power cut.
    pub durable: AtomicBool,
    /// The key on the id's denied record, in a store that reads both at once.
    pub denied: Option<Box<PublicKey>>,
}

/// The keys that were used last. A clone is a handle on the same ones.
#[derive(Clone)]
pub struct KeyLru(Arc<Mutex<LruCache<MinionId, Arc<StoredKey>, RandomState>>>);

impl KeyLru {
    pub fn new(capacity: u64) -> Self {
        let capacity = capacity.try_into().unwrap_or(usize::MAX);
        // Minions choose their ids, so the hash must be one that they cannot aim at.
        Self(Arc::new(LruCache::with_hasher(capacity, RandomState::new()).into()))
    }

    pub fn get(&self, id: &MinionId) -> Option<Arc<StoredKey>> {
        self.0.lock().get(id).cloned()
    }

    pub fn insert(&self, id: MinionId, key: Arc<StoredKey>) {
        self.0.lock().insert(id, key);
    }

    pub fn invalidate(&self, id: &MinionId) {
        self.0.lock().remove(id);
    }

    pub fn invalidate_all(&self) {
        self.0.lock().clear();
    }
}

/// What sign-ins and requests ask of a store. Those that give a [`Lookup`] never block on a network.
pub trait NodeStore: Send + Sync {
    fn store(&self) -> &Store;

    /// Where the keys, the tokens and the audit log are kept, if `store` is only a mirror of that.
    fn records(&self) -> &Store {
        self.store()
    }

    /// The id's state and key.
    fn find<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>>;

    /// What is in the cache for the id. It waits for nothing, and may be out of date.
    fn remembered(&self, id: &MinionId) -> Option<Arc<StoredKey>>;

    /// As [`NodeStore::find`], after a change or a lost race, of which the cache may not have
    /// heard yet.
    fn find_anew<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>> {
        self.find(id)
    }

    /// As [`NodeStore::find`], for a sign-in that offers the key in this text. A mirror is enough
    /// to let that key in, and any other verdict needs the database.
    fn find_for<'a>(
        &'a self,
        id: &'a MinionId,
        _offered: &'a [u8],
    ) -> Lookup<'a, Option<Arc<StoredKey>>> {
        self.find(id)
    }

    /// As [`NodeStore::find`], for a thread that may block.
    fn lookup(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
        self.store().wait_for(self.find(id))
    }

    /// Whether `seen` still gives the id its state. It may block.
    fn still_stands(&self, id: &MinionId, seen: KeyVersion) -> Result<bool, StoreError>;

    /// Whether `key` is on the denied record of the id whose state is `found`.
    fn has_denied(&self, id: &MinionId, found: &StoredKey, key: &PublicKey) -> bool;

    /// Whether an accepted key is known to survive a power cut.
    fn is_durable(&self, _id: &MinionId, _found: &StoredKey) -> bool {
        true
    }

    /// How many keys a folder has, if that is known. It makes no query.
    fn count(&self, key_count: &mut KeyCount) -> Option<usize>;

    /// Why no key can be looked up, if that is so.
    fn obstacle(&self) -> Option<&'static str>;

    /// As [`Store::apply_by`], but each change must keep within its caps. A revocation is in force
    /// on this node when it returns. It blocks.
    fn commit(&self, changes: &[Change], terms: &[(Actor, Caps)]) -> Vec<Applied<CommitError>>;

    /// The id's state after a commit that began at `started` and left `left`, if that is at hand.
    fn after_commit(
        &self,
        _id: &MinionId,
        _left: KeyVersion,
        _started: i64,
    ) -> Result<Option<Arc<StoredKey>>, StoreError> {
        Ok(None)
    }

    // The rest concerns only a store that several nodes share.

    /// Puts this process's own changes in force. It blocks. If the store does not answer, the cache
    /// is not trusted any more by the time that this returns.
    fn catch_up(&self) {}

    /// Waits until the secrets that go with the keys can be had at once.
    fn settled(&self) -> Lookup<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// When any node last revoked the key.
    fn revoked_anywhere(&self, _key: KeyMark) -> Lookup<'_, Option<Time>> {
        Box::pin(async { Ok(None) })
    }

    /// The latest step of a change of the master key, while the database is in reach.
    fn rekey_serial(&self) -> Option<u64> {
        None
    }

    /// The nodes' admission policy as it was last read. The inner `None` is for no policy yet.
    fn fleet_policy(&self) -> Option<Option<String>> {
        None
    }

    /// Records it. Only an `operator` replaces one. It blocks.
    fn set_fleet_policy(&self, _policy: &str, _operator: Option<&Actor>) -> anyhow::Result<()> {
        anyhow::bail!(
            "only nodes that share a database have a policy on record; here the settings decide"
        )
    }

    /// The requests that any node has opened, of those whose time is within `max_age` seconds.
    fn shared_replays(&self, _max_age: i64) -> Option<Box<dyn SharedReplays>> {
        None
    }
}

/// All nodes have the same session keys, so one node's memory would not stop a replay.
pub trait SharedReplays: Send + Sync {
    /// Whether no node has been asked about this request before. `mark` is a hash that names it.
    fn is_first<'a>(&'a self, id: &'a MinionId, mark: [u8; 32]) -> Lookup<'a, bool>;
}
