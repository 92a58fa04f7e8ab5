//! Parsed keys in an LRU. Each hit is checked against the disk, and absence is never cached.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use prometheus_client::metrics::counter::Counter;

use super::layout::SHARDS;
use super::{Folder, Layout, Seen, Store, StoreError};
use crate::crypto::PublicKey;
use crate::id::MinionId;

/// How far a file's time may lag the clock, on the coarsest file systems.
const TIME_STAMP_LAG: i64 = 2_000_000_000;
/// How often a lookup follows a file that is renamed under it.
const ATTEMPTS: usize = 4;

/// An id's current file, parsed.
#[derive(Debug)]
pub struct StoredKey {
    /// The version that was read.
    pub seen: Seen,
    /// The key, or what is wrong with the file. A rejected key is not read.
    pub key: Option<Result<PublicKey, StoreError>>,
    durable: AtomicBool,
}

/// The store, as sign-ins read it.
pub struct KeyCache {
    store: Store,
    entries: Cache<MinionId, Arc<StoredKey>>,
    /// For each shard, a time such that all keys accepted before it are synced.
    synced_before: [AtomicI64; SHARDS],
    hits: Counter,
    misses: Counter,
}

impl KeyCache {
    /// Keeps up to `capacity` keys, and counts lookups that did and did not need a read.
    pub fn new(store: Store, capacity: u64, hits: Counter, misses: Counter) -> Self {
        // The default policy may turn a new entry away, which would make warm sign-ins cold.
        let entries =
            Cache::builder().max_capacity(capacity).eviction_policy(EvictionPolicy::lru());
        let synced_before = std::array::from_fn(|_| AtomicI64::new(i64::MIN));
        Self { store, entries: entries.build(), synced_before, hits, misses }
    }

    /// The store behind the cache.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The id's state and key as they are on disk now.
    pub fn lookup(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
        for _ in 0..ATTEMPTS {
            let Some(seen) = self.store.current(id)? else {
                return Ok(None);
            };
            if let Some(entry) = self.entries.get(id).filter(|entry| entry.seen == seen) {
                self.hits.inc();
                return Ok(Some(entry));
            }
            if let Some(entry) = self.load(id, seen)? {
                self.misses.inc();
                // An entry that is stale by now does no harm: it carries its own version.
                self.entries.insert(id.clone(), Arc::clone(&entry));
                return Ok(Some(entry));
            }
        }
        let path = self.store.shard(id).path();
        Err(self.store.disk.error(&path, io::Error::other("the key keeps changing")))
    }

    fn load(&self, id: &MinionId, seen: Seen) -> Result<Option<Arc<StoredKey>>, StoreError> {
        let entry = |seen, key| Arc::new(StoredKey { seen, key, durable: false.into() });
        if seen.folder == Folder::Rejected {
            return Ok(Some(entry(seen, None)));
        }
        Ok(self.store.read(seen.folder, id)?.map(|(seen, text)| {
            let key = PublicKey::from_pem(&text).map_err(|cause| {
                let cause = io::Error::new(io::ErrorKind::InvalidData, cause);
                self.store.disk.error(&self.store.shard(id).file(seen.folder, id), cause)
            });
            entry(seen, Some(key))
        }))
    }

    /// Whether an accepted key is known to survive a power cut.
    ///
    /// Being visible is not enough: its writer may not have synced yet, or may have been killed.
    pub fn is_durable(&self, id: &MinionId, entry: &StoredKey) -> bool {
        let synced_before =
            || self.synced_before[self.store.shard(id).index()].load(Ordering::Acquire);
        entry.durable.load(Ordering::Acquire) || entry.seen.identity.changed < synced_before()
    }

    /// Looks an id up after a change that began at `started` and left `synced` on disk.
    pub(super) fn after_sync(
        &self,
        id: &MinionId,
        synced: Seen,
        started: i64,
    ) -> Result<Option<Arc<StoredKey>>, StoreError> {
        // A synced folder vouches for the files in it only if their writers synced them first.
        if synced.folder == Folder::Accepted && self.store.disk.layout() == Layout::Hashed {
            let shard = &self.synced_before[self.store.shard(id).index()];
            shard.store(started - TIME_STAMP_LAG, Ordering::Release);
        }
        Ok(self.lookup(id)?.inspect(|entry| {
            entry.durable.fetch_or(entry.seen == synced, Ordering::Release);
        }))
    }
}
