//! A stock master's session files, which are the only truth about session keys.
//!
//! The master's workers cache them, and on 3006 never look again. So a live file is never
//! removed, is replaced only where they notice, and no worker may ever see one half-written.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use saltgate_core::os::files::Identity;
use saltgate_core::secrets::{SecretError, random_key};
use saltgate_core::state::{Disk, Folder, StoreError};
use saltgate_core::store::Store;
use saltgate_proto::crypto::KeyString;
use saltgate_proto::id::MinionId;

const FOLDER: &str = "sessions";
const MAX_FILE_BYTES: usize = 1024;
const MAX_REMEMBERED: usize = 250_000;
/// A worker writes in place, so a file that is no key may be one in a moment. After this long it
/// is what a crash left.
const SETTLING: Duration = Duration::from_secs(10);

/// The files in a master's `cachedir`.
pub struct SessionFiles {
    pub(super) disk: Disk,
    memory: OnceLock<Arc<SessionMemory>>,
}

/// A session file's key, if it holds one, and its age.
pub struct Session {
    pub key: Option<KeyString>,
    age: Duration,
}

impl SessionFiles {
    /// Writes nothing yet.
    pub fn open(cachedir: &Path) -> anyhow::Result<Self> {
        let disk = Disk::open_shared(cachedir)?.following_its_name()?;
        Ok(Self { disk, memory: OnceLock::new() })
    }

    /// Notes every session in `memory`, now and whenever one is read. A second call does nothing.
    pub fn remember_in(&self, memory: &Arc<SessionMemory>) -> Result<(), StoreError> {
        if self.memory.set(Arc::clone(memory)).is_err() {
            return Ok(());
        }
        // A file that cannot be read is reported when its minion signs in.
        self.disk.list(FOLDER, |name| drop(MinionId::stored(name).map(|id| self.read(&id))))
    }

    /// Makes the folders that writing needs.
    pub fn prepare(&self) -> Result<(), StoreError> {
        self.disk.make_folder(FOLDER)?;
        self.disk.sweep_staging()
    }

    /// The id's file as it is now.
    pub fn read(&self, id: &MinionId) -> Result<Option<Session>, StoreError> {
        Ok(self.disk.read(&path(id), MAX_FILE_BYTES)?.map(|file| {
            let age = file.identity.age();
            let key = KeyString::parse(&zeroize::Zeroizing::new(file.bytes));
            if let Some((memory, key)) = self.memory.get().zip(key.as_ref()) {
                memory.note(id, key, time(file.identity.modified));
            }
            Session { key, age }
        }))
    }

    /// As `read`, but a removed file whose key the workers may still hold is written back.
    ///
    /// If the id's key has changed since, the file stays away, so that the master's next start
    /// ends a session that the last holder knows.
    pub fn recall(&self, id: &MinionId, keys: &Store) -> Result<Option<Session>, SecretError> {
        let found = self.read(id)?;
        let memory = self.memory.get().filter(|_| found.is_none());
        let Some((key, written)) = memory.and_then(|memory| memory.get(id)) else {
            return Ok(found);
        };
        let accepted = keys.seen(Folder::Accepted, id)?;
        if accepted.is_none_or(|accepted| time(accepted.identity.changed) > written) {
            return Ok(Some(Session { key: Some(key), age: Duration::ZERO }));
        }
        self.write(id, &key, Some(written), Disk::rename)?;
        Ok(self.read(id)?)
    }

    /// Which version of the id's file is there, if any.
    pub fn identity(&self, id: &MinionId) -> Result<Option<Identity>, StoreError> {
        self.disk.stat(&path(id))
    }

    /// The id's key, made if there is none and renewed if it has expired.
    ///
    /// Workers renew too, without a lock. So `while_idle` must run a renewal only while the
    /// master has no request of this minion's, and give `None` otherwise.
    pub fn current(
        &self,
        id: &MinionId,
        keys: &Store,
        lifetime: Duration,
        while_idle: impl FnOnce(&dyn Fn() -> Result<(), SecretError>) -> Option<Result<(), SecretError>>,
    ) -> Result<KeyString, SecretError> {
        let is_spent = |session: &Session| {
            session.age > if session.key.is_some() { lifetime } else { SETTLING }
        };
        match self.recall(id, keys)? {
            Some(Session { key: Some(key), age }) if age <= lifetime => return Ok(key),
            Some(session) if is_spent(&session) => {
                // Looked at again, since a worker or another thread may have just renewed it.
                let renew = || match self.read(id)?.as_ref().is_some_and(is_spent) {
                    true => self.write(id, &random_key()?, None, Disk::rename_over),
                    false => Ok(()),
                };
                while_idle(&renew)
                    .ok_or_else(|| unavailable("the master is about to renew it"))??;
            }
            Some(_) => {}
            None => self.write(id, &random_key()?, None, Disk::rename)?,
        }
        self.read(id)?.and_then(|session| session.key).ok_or_else(|| unavailable("it holds no key"))
    }

    /// Replaces the id's file although it is live, and says whether there was one.
    pub(super) fn renew(&self, id: &MinionId) -> Result<bool, SecretError> {
        let Some(old) = self.identity(id)? else { return Ok(false) };
        // A worker notices only a later time, and some file systems keep whole seconds.
        let old = time(old.modified);
        let time = SystemTime::now().max(old + Duration::from_secs(1));
        self.write(id, &random_key()?, Some(time), Disk::rename_over).map(|()| true)
    }

    /// Needs no sync: the master only has to see the file.
    fn write(
        &self,
        id: &MinionId,
        key: &KeyString,
        time: Option<SystemTime>,
        place: fn(&Disk, &str, &str) -> Result<(), StoreError>,
    ) -> Result<(), SecretError> {
        // The cache may have been cleared, or swapped for another.
        self.disk.make_folder(FOLDER)?;
        self.disk.make_staging()?;
        let staged = self.disk.staging_name();
        let created = self.disk.create_as_of(&staged, key.expose(), time);
        let placed = created.and_then(|()| place(&self.disk, &staged, &path(id)));
        match placed.inspect_err(|_| drop(self.disk.remove(&staged))) {
            // Whoever won the race has the key to use.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            placed => Ok(placed?),
        }
    }
}

fn time(nanoseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds.max(0).unsigned_abs())
}

fn path(id: &MinionId) -> String {
    [FOLDER, id.as_str()].join("/")
}

fn unavailable(problem: &str) -> SecretError {
    SecretError::Unavailable(format!("no session key from its file: {problem}"))
}

/// Each id's latest key and the time of its file, in case the file is removed.
///
/// Before 3007.15 and 3008.3, a worker keeps a key for `publish_session` and never looks at the
/// file again. It would refuse a new key. This lasts for one run of the master, as its workers do.
pub struct SessionMemory {
    sessions: Mutex<HashMap<MinionId, (KeyString, SystemTime)>>,
    lifetime: Duration,
}

impl SessionMemory {
    /// For a master whose `publish_session` is `lifetime`.
    pub fn new(lifetime: Duration) -> Self {
        Self { sessions: Mutex::default(), lifetime }
    }

    fn note(&self, id: &MinionId, key: &KeyString, written: SystemTime) {
        let mut sessions = self.sessions.lock();
        let has_room = sessions.len() < MAX_REMEMBERED;
        match sessions.get_mut(id) {
            Some(known) if known.1 == written && known.0.expose() == key.expose() => {}
            Some(known) => *known = (key.clone(), written),
            None if has_room => drop(sessions.insert(id.clone(), (key.clone(), written))),
            None => {}
        }
    }

    /// The id's key, unless it has expired.
    fn get(&self, id: &MinionId) -> Option<(KeyString, SystemTime)> {
        let is_live = |written: &SystemTime| written.elapsed().unwrap_or_default() <= self.lifetime;
        self.sessions.lock().get(id).filter(|(_, written)| is_live(written)).cloned()
    }
}
