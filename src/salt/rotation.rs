//! Asking a stock master for a new publish key, and noticing when it needs one.
//!
//! Removing a key file does not stop that minion reading jobs. Only a rotation does, and not
//! every tool that removes keys asks for one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::key_record::{self, Mark};
use super::key_watch::{KeyWatch, Touch};
use super::sessions::SessionFiles;
use crate::crypto::PublicKey;
use crate::id::MinionId;
use crate::store::{Disk, Folder, Store};

/// The file in `cachedir` that the master looks for in each round of maintenance.
const REQUEST: &str = ".dfn";
/// The master insists on this very mode.
const REQUEST_MODE: u32 = 0o400;
/// `salt-key` asks by itself after its last deletion, so it is given this long.
const QUIET: Duration = Duration::from_secs(2);
/// Deletions that never pause are still acted on after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// The record of keys is written this often at most.
const RECORD_INTERVAL: Duration = Duration::from_secs(5);

/// Leaves a request for a rotation, unless one is there. `master_id` must be the master's own:
/// from 3007 a request with another is never acted on, and blocks all later ones.
pub fn request(cachedir: &Path, master_id: &str) -> anyhow::Result<bool> {
    let disk = Disk::open_shared(cachedir)?;
    if is_pending(&disk, master_id) {
        return Ok(false);
    }
    disk.sweep_staging()?;
    let staged = disk.staging_name();
    let place = || {
        disk.create(&staged, master_id.as_bytes())?;
        let mode = Permissions::from_mode(REQUEST_MODE);
        disk.as_owner(|| std::fs::set_permissions(disk.short_path(&staged), mode))?;
        anyhow::Ok(disk.rename_over(&staged, REQUEST)?)
    };
    place().inspect_err(|_| drop(disk.remove(&staged))).map(|()| true)
}

/// Whether a request is there that the master will act on. On 3006 it may name nobody.
fn is_pending(disk: &Disk, master_id: &str) -> bool {
    let mode = disk.short_path(REQUEST).metadata().map(|file| file.permissions().mode() & 0o7777);
    let file = disk.read(REQUEST, master_id.len()).ok().flatten();
    mode.is_ok_and(|mode| mode == REQUEST_MODE)
        && file.is_some_and(|file| file.bytes.is_empty() || file.bytes == master_id.as_bytes())
}

/// Watches the accepted keys for any that go away.
pub struct Revocations {
    keys: KeyWatch,
    /// Opened at each use, because it may be replaced whole.
    cachedir: PathBuf,
    /// Each accepted key. Salt renames files into place, so names alone mislead.
    accepted: HashMap<MinionId, Mark>,
    /// The keys that went away and have not come back, of those that no rotation has followed.
    gone: HashSet<Mark>,
    /// Ids whose files could not be read.
    unread: HashSet<MinionId>,

    /// When the first and the latest of `gone` went.
    owed: Option<(Instant, Instant)>,
    /// saltgate's own folder, which holds the record of `accepted` and `gone`.
    state: Disk,
    is_recorded: bool,
    next_record: Instant,
}

impl Revocations {
    /// Starts from the keys as they are now. One that the last run saw, and that is missing, may
    /// have gone after the latest rotation, so another is owed.
    pub fn watch(pki_dir: &Path, cachedir: &Path, state: Disk) -> anyhow::Result<Self> {
        let (keys, cachedir) = (KeyWatch::new(pki_dir, &[Folder::Accepted])?, cachedir.into());
        let (accepted, unread, is_recorded) = Default::default();
        let (gone, now) = (key_record::load(&state), Instant::now());
        let owed = (!gone.is_empty()).then_some((now, now));
        let mut watch = Self {
            keys,
            cachedir,
            accepted,
            gone,
            unread,
            owed,
            state,
            is_recorded,
            next_record: now,
        };
        watch.poll(now).map(|_| watch)
    }

    /// Writes down what the next run needs, if that is due or `at_once`.
    pub fn record(&mut self, now: Instant, at_once: bool) -> anyhow::Result<()> {
        if !self.is_recorded && (at_once || now >= self.next_record) {
            self.next_record = now + RECORD_INTERVAL;
            key_record::save(&self.state, self.accepted.values().chain(&self.gone).copied())?;
            self.is_recorded = true;
        }
        Ok(())
    }

    /// Looks at what has happened, and says whether to ask for a rotation now. After an error
    /// nothing is forgotten.
    pub fn poll(&mut self, now: Instant) -> anyhow::Result<bool> {
        let (mut before, mut since) = (HashSet::new(), std::mem::take(&mut self.unread));
        let mut rotated = false;
        self.keys.drain(|touch| match touch {
            Touch::Key(id) => drop(since.insert(id)),
            // The master removes the request as it rotates, which settles all before it.
            Touch::Deletion(name) if name == REQUEST.as_bytes() => {
                rotated = true;
                before.extend(since.drain());
            }
            Touch::Deletion(_) => {}
        });
        let lost_track = self.keys.has_lost(Folder::Accepted);
        if rotated {
            self.compare(before.difference(&since).cloned().collect(), now);
            self.settle();
        }
        if lost_track {
            since.extend(self.accepted.keys().cloned());
        }
        let found =
            if lost_track { self.keys.find_again(Folder::Accepted) } else { Ok(BTreeSet::new()) };
        since.extend(found.iter().flatten().cloned());
        self.compare(since, now);
        // Not only when track is lost: the folder may come back long after it went.
        self.keys.add_deletions(&self.cachedir);
        let is_due = |(first, last)| now - last >= QUIET || now - first >= LONGEST_WAIT;
        if self.owed.is_some_and(is_due) { Ok(true) } else { found.map(|_| false) }
    }

    /// Whether a key has gone, however lately, and no rotation has followed.
    pub fn is_owed(&self) -> bool {
        self.owed.is_some()
    }

    /// Notes that a rotation has been asked for.
    pub fn settle(&mut self) {
        (self.gone, self.owed, self.is_recorded) = Default::default();
    }

    /// Reads these ids' keys again, and notes each key that is now under none of them.
    fn compare(&mut self, ids: HashSet<MinionId>, now: Instant) {
        let Some(Ok(disk)) = (!ids.is_empty()).then(|| Disk::open_shared(&self.keys.pki_dir))
        else {
            return self.unread.extend(ids);
        };
        let (store, sessions) = (Store::new(disk), SessionFiles::open(&self.cachedir).ok());
        let has_session = |id: &MinionId| {
            sessions.as_ref().is_some_and(|files| matches!(files.read(id), Ok(Some(_))))
        };
        let (mut old, mut new) = (HashSet::new(), HashSet::new());
        self.is_recorded = false;
        for id in ids {
            let (exists, key) = match store.read(Folder::Accepted, &id) {
                Ok(None) => (false, None),
                Ok(Some((_, text))) => (true, PublicKey::from_pem(&text).ok()),
                Err(error) if error.is_odd_file() => (true, None),
                Err(_) => {
                    self.unread.insert(id);
                    continue;
                }
            };
            // A key may come and go between two looks. Only a minion, and no temporary file, has
            // a session.
            let unseen = || (!exists && has_session(&id)).then_some(key_record::UNKNOWN);
            let last = self.accepted.remove(&id);
            old.extend(last.or_else(unseen));
            if let Some(mark) = key.as_ref().map(key_record::mark) {
                new.insert(mark);
                self.accepted.insert(id, mark);
            }
        }
        if !old.is_subset(&new) {
            self.owed = Some((self.owed.map_or(now, |(first, _)| first), now));
        }
        self.gone.extend(old);
        self.gone.retain(|key| !new.contains(key));
        self.owed = self.owed.filter(|_| !self.gone.is_empty());
    }
}
