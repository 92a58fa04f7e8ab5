//! Asking a stock master for a new publish key, and noticing when it needs one.
//!
//! Removing a key file does not stop that minion reading jobs. Only a rotation does, and not
//! every tool that removes keys asks for one.

use std::collections::{HashMap, HashSet};
use std::fs::Permissions;
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::crypto::PublicKey;
use crate::id::MinionId;
use crate::store::{Disk, Folder, Store};

/// The file in `cachedir` that the master looks for in each round of maintenance.
const REQUEST: &str = ".dfn";
/// `salt-key` asks by itself after its last deletion, so it is given this long.
const QUIET: Duration = Duration::from_secs(2);
/// Deletions that never pause are still acted on after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// Leaves a request for a rotation, unless one is there. `master_id` must be the master's own:
/// from 3007 a request with another is never acted on, and blocks all later ones.
pub fn request(cachedir: &Path, master_id: &str) -> anyhow::Result<bool> {
    let disk = Disk::open_shared(cachedir)?;
    if disk.stat(REQUEST)?.is_some() {
        return Ok(false);
    }
    disk.sweep_staging()?;
    let staged = disk.staging_name();
    disk.create(&staged, master_id.as_bytes())?;
    // The master insists on this very mode.
    disk.as_owner(|| {
        std::fs::set_permissions(disk.short_path(&staged), Permissions::from_mode(0o400))
    })?;
    disk.rename_over(&staged, REQUEST)?;
    Ok(true)
}

/// Watches the accepted keys for any that go away.
pub struct Revocations {
    store: Store,
    inotify: OwnedFd,
    keys_watch: i32,
    /// A hash of each accepted key. Salt renames files into place, so names alone mislead.
    accepted: HashMap<MinionId, u64>,
    hasher: RandomState,
    /// When the first and the latest key went away, of those that no rotation has followed.
    owed: Option<(Instant, Instant)>,
}

impl Revocations {
    /// Starts from the keys as they are now.
    pub fn watch(pki_dir: &Path, cachedir: &Path) -> anyhow::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let keys_watch = watch_keys(&inotify, pki_dir)?;
        inotify::add_watch(&inotify, cachedir, WatchFlags::DELETE)?;
        let store = Store::new(Disk::open_shared(pki_dir)?);
        let (accepted, hasher, owed) = Default::default();
        let mut watch = Self { store, inotify, keys_watch, accepted, hasher, owed };
        watch.compare(watch.store.list(Folder::Accepted)?);
        Ok(watch)
    }

    /// Looks at what has happened, and says whether to ask for a rotation now.
    pub fn poll(&mut self, now: Instant) -> anyhow::Result<bool> {
        let (mut before, mut since) = (HashSet::new(), HashSet::new());
        let (mut rotated, mut lost_track) = (false, false);
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let name = event.file_name().map(std::ffi::CStr::to_bytes).unwrap_or_default();
            if event
                .events()
                .intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::MOVE_SELF | ReadFlags::IGNORED)
            {
                lost_track = true;
            } else if event.wd() == self.keys_watch {
                since.extend(MinionId::stored(name));
            } else if name == REQUEST.as_bytes() {
                // The master removes the request as it rotates, which settles all before it.
                rotated = true;
                before.extend(since.drain());
            }
        }
        if rotated {
            self.compare(before.difference(&since).cloned());
            self.owed = None;
        }
        if lost_track {
            // The folder itself may have been swapped.
            self.keys_watch = watch_keys(&self.inotify, self.store.disk().path())?;
            since.extend(self.accepted.keys().cloned().chain(self.store.list(Folder::Accepted)?));
        }
        if self.compare(since) {
            self.owed = Some((self.owed.map_or(now, |(first, _)| first), now));
        }
        Ok(self
            .owed
            .is_some_and(|(first, last)| now - last >= QUIET || now - first >= LONGEST_WAIT))
    }

    /// Notes that a rotation has been asked for.
    pub fn settle(&mut self) {
        self.owed = None;
    }

    /// Reads these ids' keys again, and says whether a key is now under none of them.
    fn compare(&mut self, ids: impl IntoIterator<Item = MinionId>) -> bool {
        let (mut old, mut new) = (HashSet::new(), HashSet::new());
        for id in ids {
            let file = self.store.read(Folder::Accepted, &id).ok().flatten();
            let key = file.and_then(|(_, text)| PublicKey::from_pem(&text).ok());
            old.extend(self.accepted.remove(&id));
            if let Some(hash) = key.map(|key| self.hasher.hash_one(key)) {
                new.insert(hash);
                self.accepted.insert(id, hash);
            }
        }
        !old.is_subset(&new)
    }
}

fn watch_keys(inotify: &OwnedFd, pki_dir: &Path) -> rustix::io::Result<i32> {
    let changes = WatchFlags::CLOSE_WRITE
        | WatchFlags::CREATE
        | WatchFlags::DELETE
        | WatchFlags::MOVE
        | WatchFlags::MOVE_SELF;
    inotify::add_watch(inotify, pki_dir.join(Folder::Accepted.salt_name()), changes)
}
