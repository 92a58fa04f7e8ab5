//! Parsed keys in an LRU. Absence is never cached.
//!
//! With files, each hit is checked against the disk. With a database, a follower drops what changes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use prometheus_client::metrics::counter::Counter;

use super::layout::SHARDS;
#[cfg(feature = "postgres")]
use super::postgres::{Follower, Onlooker, master_pin};
use super::{Census, Folder, Layout, Seen, Store, StoreError};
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
    /// In a database, the key on the id's denied record.
    denied: Option<Box<PublicKey>>,
}

#[cfg(feature = "postgres")]
impl StoredKey {
    pub(super) fn of_row(
        seen: Seen,
        text: &[u8],
        denied: Option<&[u8]>,
        unusable: impl FnOnce(crate::crypto::KeyError) -> StoreError,
    ) -> Self {
        let is_read = seen.folder != Folder::Rejected;
        Self {
            seen,
            key: is_read.then(|| PublicKey::from_pem(text).map_err(unusable)),
            durable: true.into(),
            denied: denied.and_then(|text| PublicKey::from_pem(text).ok()).map(Box::new),
        }
    }
}

type OnRead = Box<dyn Fn(&MinionId, &PublicKey) + Send + Sync>;

/// The store, as sign-ins read it.
pub struct KeyCache {
    store: Store,
    entries: Cache<MinionId, Arc<StoredKey>>,
    /// For each shard, a time such that all keys accepted before it are synced.
    synced_before: [AtomicI64; SHARDS],
    hits: Counter,
    misses: Counter,
    on_read: Option<OnRead>,
    #[cfg(feature = "postgres")]
    follower: Option<Arc<Follower>>,
}

impl KeyCache {
    /// Keeps up to `capacity` keys, and counts lookups that did and did not need a read.
    pub fn new(store: Store, capacity: u64, hits: Counter, misses: Counter) -> Self {
        // The default policy may turn a new entry away, which would make warm sign-ins cold.
        let entries =
            Cache::builder().max_capacity(capacity).eviction_policy(EvictionPolicy::lru());
        let synced_before = std::array::from_fn(|_| AtomicI64::new(i64::MIN));
        Self {
            store,
            entries: entries.build(),
            synced_before,
            hits,
            misses,
            on_read: None,
            #[cfg(feature = "postgres")]
            follower: None,
        }
    }

    /// The same, and `tell` hears of each accepted key that is read from a file.
    pub fn telling(self, tell: impl Fn(&MinionId, &PublicKey) + Send + Sync + 'static) -> Self {
        Self { on_read: Some(Box::new(tell)), ..self }
    }

    /// Starts to follow `database`, as the node that holds `master`.
    #[cfg(feature = "postgres")]
    pub fn follow(
        &mut self,
        database: Arc<crate::database::Database>,
        master: &PublicKey,
        onlooker: Arc<dyn Onlooker>,
    ) -> anyhow::Result<Arc<Follower>> {
        let audit = anyhow::Context::context(self.store.audit(), "there is no audit log")?.clone();
        let (pin, entries) = (master_pin(master), self.entries.clone());
        let follower = Follower::start(database, pin, entries, onlooker, audit)?;
        Ok(Arc::clone(self.follower.insert(follower.into())))
    }

    /// The fleet's admission policy as it was last read, if several nodes share the keys.
    pub fn fleet_policy(&self) -> Option<Option<String>> {
        #[cfg(feature = "postgres")]
        if let Some(follower) = &self.follower {
            return Some(follower.latest().and_then(|fleet| fleet.policy.clone()));
        }
        None
    }

    /// The store behind the cache.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The id's state and key. It never blocks on a database.
    pub async fn find(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
        match self.trusted(id) {
            Some(entry) => {
                self.hits.inc();
                Ok(Some(entry))
            }
            None => self.find_anew(id).await,
        }
    }

    /// The same after a change or a lost race, of which a follower may not have heard yet.
    pub async fn find_anew(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(follower) = &self.follower {
            return Ok(follower.ask(Some(id)).await?.1.inspect(|_| _ = self.misses.inc()));
        }
        self.lookup_file(id)
    }

    /// As [`KeyCache::find`], for a thread that may block.
    pub fn lookup(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
        self.store.wait_for(self.find(id))
    }

    /// Whether `seen` still gives the id its state. It may block.
    pub fn still_stands(&self, id: &MinionId, seen: Seen) -> Result<bool, StoreError> {
        if self.store.database().is_none() {
            return Ok(self.store.current(id)? == Some(seen));
        }
        let found = self.trusted(id).map_or_else(|| self.lookup(id), |entry| Ok(Some(entry)))?;
        Ok(found.is_some_and(|found| found.seen == seen))
    }

    /// Whether `key` is on the denied record of the id whose state is `found`.
    pub fn has_denied(&self, id: &MinionId, found: &StoredKey, key: &PublicKey) -> bool {
        match self.store.database() {
            Some(_) => found.denied.as_deref() == Some(key),
            None => self.store.copy_in(Folder::Denied, id, key).is_some(),
        }
    }

    /// Puts this process's own changes in force. It blocks. If the database does not answer, the
    /// cache is not trusted any more by the time that this returns.
    pub fn catch_up(&self) {
        #[cfg(feature = "postgres")]
        if let Some(follower) = &self.follower {
            let _ = follower.catch_up();
        }
    }

    /// Waits, without blocking, until the secrets that go with the keys can be had at once.
    pub async fn settled(&self) -> Result<(), StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(follower) = self.follower.as_ref().filter(|it| it.trusted().is_none()) {
            follower.ask(None).await?;
        }
        Ok(())
    }

    /// How many keys a folder has, if that is known. It makes no query.
    pub fn count(&self, census: &mut Census) -> Option<usize> {
        #[cfg(feature = "postgres")]
        if let Some(follower) = &self.follower {
            return follower.latest().map(|fleet| fleet.counts[census.folder() as usize]);
        }
        census.count(&self.store).ok()
    }

    /// Why no key can be looked up, if that is so.
    pub fn obstacle(&self) -> Option<&'static str> {
        #[cfg(feature = "postgres")]
        if let Some(follower) = &self.follower {
            return follower.is_lost().then_some("the database cannot be reached");
        }
        let disk = &self.store.disk;
        disk.open_folder(disk.layout().root()).err().map(|_| "the key store cannot be read")
    }

    /// A key from the database that can be used without asking.
    fn trusted(&self, id: &MinionId) -> Option<Arc<StoredKey>> {
        #[cfg(feature = "postgres")]
        if let Some(follower) = &self.follower {
            return follower.trusted().and_then(|_| self.entries.get(id));
        }
        let _ = id;
        None
    }

    fn lookup_file(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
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
        let entry =
            |seen, key| Arc::new(StoredKey { seen, key, durable: false.into(), denied: None });
        if seen.folder == Folder::Rejected {
            return Ok(Some(entry(seen, None)));
        }
        Ok(self.store.read(seen.folder, id)?.map(|(seen, text)| {
            let key = PublicKey::from_pem(&text).map_err(|cause| {
                let cause = io::Error::new(io::ErrorKind::InvalidData, cause);
                self.store.disk.error(&self.store.shard(id).file(seen.folder, id), cause)
            });
            if let (Folder::Accepted, Ok(key), Some(tell)) = (seen.folder, &key, &self.on_read) {
                tell(id, key);
            }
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
