//! Parsed key files. Each hit is checked against the disk, so a change by another process holds at once.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use crate::audit::Actor;
use crate::state::{Folder, Layout, Lookup, Placeholder, SHARDS, Shard, StoreError};
use crate::store::{
    Action, Applied, Caps, Change, ChangeError, CommitError, KeyCount, KeyLru, KeyVersion,
    NodeStore, Store, StoredKey,
};

/// How far a file's time may lag the clock, on the coarsest file systems.
const TIME_STAMP_LAG: i64 = 2_000_000_000;
/// How often a lookup follows a file that is renamed under it.
const ATTEMPTS: usize = 4;

type OnRead = Box<dyn Fn(&MinionId, &PublicKey) + Send + Sync>;

/// Keys in files, as a running node uses them.
pub struct FileCache {
    store: Store,
    entries: KeyLru,
    /// For each shard, a time such that all keys accepted before it are synced.
    synced_before: [AtomicI64; SHARDS],
    /// Taken out during a commit, so that a panic leaves no wrong count.
    tallies: Mutex<Option<Tallies>>,
    hits: Counter,
    misses: Counter,
    on_read: Option<OnRead>,
}

impl FileCache {
    /// Keeps up to `capacity` keys, and counts lookups that did and did not need a read.
    pub fn new(store: Store, capacity: u64, hits: Counter, misses: Counter) -> Self {
        let synced_before = std::array::from_fn(|_| AtomicI64::new(i64::MIN));
        let (entries, tallies) = (KeyLru::new(capacity), Mutex::default());
        Self { store, entries, synced_before, tallies, hits, misses, on_read: None }
    }

    /// The same, and `tell` hears of each accepted key that is read from a file.
    pub fn telling(self, tell: impl Fn(&MinionId, &PublicKey) + Send + Sync + 'static) -> Self {
        Self { on_read: Some(Box::new(tell)), ..self }
    }

    fn shard(&self, id: &MinionId) -> Shard {
        self.store.disk().layout().shard(id)
    }

    fn lookup_file(&self, id: &MinionId) -> Result<Option<Arc<StoredKey>>, StoreError> {
        for _ in 0..ATTEMPTS {
            let Some(seen) = self.store.current(id)? else {
                // Or its minion would go on being queued among the known ones.
                self.entries.invalidate(id);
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
        let path = self.shard(id).path();
        Err(self.store.disk().error(&path, io::Error::other("the key keeps changing")))
    }

    fn load(&self, id: &MinionId, seen: KeyVersion) -> Result<Option<Arc<StoredKey>>, StoreError> {
        let entry =
            |seen, key| Arc::new(StoredKey { seen, key, durable: false.into(), denied: None });
        if seen.folder == Folder::Rejected {
            return Ok(Some(entry(seen, None)));
        }
        Ok(self.store.read(seen.folder, id)?.map(|(seen, text)| {
            let key = PublicKey::from_pem(&text).map_err(|cause| {
                let cause = Placeholder::why_unusable(&text, cause);
                self.store.disk().error(&self.shard(id).file(seen.folder, id), cause)
            });
            if let (Folder::Accepted, Ok(key), Some(tell)) = (seen.folder, &key, &self.on_read) {
                tell(id, key);
            }
            entry(seen, Some(key))
        }))
    }
}

impl NodeStore for FileCache {
    fn store(&self) -> &Store {
        &self.store
    }

    fn find<'a>(&'a self, id: &'a MinionId) -> Lookup<'a, Option<Arc<StoredKey>>> {
        Box::pin(async { self.lookup_file(id) })
    }

    fn remembered(&self, id: &MinionId) -> Option<Arc<StoredKey>> {
        self.entries.get(id)
    }

    fn still_stands(&self, id: &MinionId, seen: KeyVersion) -> Result<bool, StoreError> {
        Ok(self.store.current(id)? == Some(seen))
    }

    fn has_denied(&self, id: &MinionId, _: &StoredKey, key: &PublicKey) -> bool {
        self.store.copy_in(Folder::Denied, id, key).is_some()
    }

    /// Being visible is not enough: its writer may not have synced yet, or may have been killed.
    fn is_durable(&self, id: &MinionId, entry: &StoredKey) -> bool {
        let synced_before = || self.synced_before[self.shard(id).index()].load(Ordering::Acquire);
        entry.durable.load(Ordering::Acquire) || entry.seen.identity.changed < synced_before()
    }

    fn count(&self, key_count: &mut KeyCount) -> Option<usize> {
        key_count.count(&self.store).ok()
    }

    fn obstacle(&self) -> Option<&'static str> {
        let disk = self.store.disk();
        disk.open_folder(disk.layout().root()).err().map(|_| "the key store cannot be read")
    }

    fn commit(&self, changes: &[Change], terms: &[(Actor, Caps)]) -> Vec<Applied<CommitError>> {
        let mut tallies = self.tallies.lock().take().unwrap_or_else(Tallies::new);
        tallies.next_group();
        let (mut results, mut admitted, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for (place, (change, (_, caps))) in changes.iter().zip(terms).enumerate() {
            results.push(tallies.admit(&self.store, change, *caps).map(|()| {
                admitted.push(change.clone());
                places.push(place);
                None
            }));
        }
        let applied = self.store.apply_by(&admitted, |nth| &terms[places[nth]].0);
        for (place, result) in places.into_iter().zip(applied) {
            results[place] = result.map_err(CommitError::from);
        }
        *self.tallies.lock() = Some(tallies);
        results
    }

    fn after_commit(
        &self,
        id: &MinionId,
        synced: KeyVersion,
        started: i64,
    ) -> Result<Option<Arc<StoredKey>>, StoreError> {
        // A synced folder vouches for the files in it only if their writers synced them first.
        if synced.folder == Folder::Accepted && self.store.disk().layout() == Layout::Hashed {
            let shard = &self.synced_before[self.shard(id).index()];
            shard.store(started - TIME_STAMP_LAG, Ordering::Release);
        }
        Ok(self.lookup_file(id)?.inspect(|entry| {
            entry.durable.fetch_or(entry.seen == synced, Ordering::Release);
        }))
    }
}

/// How long a count of pending or rejected keys may overlook what other processes add.
const COUNT_LIFETIME: Duration = Duration::from_secs(1);

/// A running count of one folder, so that no sign-in needs a scan.
struct Tally {
    key_count: KeyCount,
    count: usize,
    counted_at: Option<Instant>,
    counted_in_group: bool,
    /// Admitted in this group, and so not on disk yet.
    promised: usize,
}

impl Tally {
    /// Whether the folder is below `cap`. A refusal always rests on this group's count.
    fn has_room(
        &mut self,
        store: &Store,
        cap: usize,
        lifetime: Duration,
    ) -> Result<bool, StoreError> {
        let stale = self.counted_at.is_none_or(|at| at.elapsed() >= lifetime);
        if !self.counted_in_group && (stale || self.count >= cap) {
            self.count = self.key_count.count(store)? + self.promised;
            (self.counted_at, self.counted_in_group) = (Some(Instant::now()), true);
        }
        Ok(self.count < cap)
    }
}

/// Holds sign-ins to the caps on key files.
struct Tallies([Tally; 4]);

impl Tallies {
    fn new() -> Self {
        Self(Folder::ALL.map(|folder| Tally {
            key_count: KeyCount::new(folder),
            count: 0,
            counted_at: None,
            counted_in_group: false,
            promised: 0,
        }))
    }

    fn next_group(&mut self) {
        self.0.iter_mut().for_each(|tally| (tally.counted_in_group, tally.promised) = (false, 0));
    }

    fn admit(&mut self, store: &Store, change: &Change, caps: Caps) -> Result<(), CommitError> {
        let admitted = caps.admit(&change.action, |folder, cap| {
            let lifetime = if folder == Folder::Accepted { Duration::ZERO } else { COUNT_LIFETIME };
            self.0[folder as usize].has_room(store, cap, lifetime)
        });
        admitted.map_err(|refusal| self.unless_taken(store, change, refusal))?;
        if let Some(target) = change.action.grows() {
            self.0[target as usize].count += 1;
            self.0[target as usize].promised += 1;
        }
        Ok(())
    }

    /// A resend must not be refused for want of the very place that its first copy took.
    fn unless_taken(&self, store: &Store, change: &Change, refusal: CommitError) -> CommitError {
        let taken = matches!(change.action, Action::Create(..) | Action::Move(..))
            && store.current(&change.id).is_ok_and(|now| now != change.action.source());
        if taken { ChangeError::Conflict.into() } else { refusal }
    }
}
