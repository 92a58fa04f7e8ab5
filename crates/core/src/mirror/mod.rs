//! A stock master's key folders as a mirror of a database that several masters share.
//!
//! Salt opens the key files itself, and its tools change them. So changes go both ways. The
//! `record` holds what both sides last agreed on, and `decide` says which side wins where they
//! differ. A sign-in's change goes to the database first, and is in the files before its reply.
//!
//! The mirror also does the revoker's work: it asks the master to rotate when a key has left.

mod copies;
mod decide;
mod folders;
mod inbox;
mod keeper;
mod levelling;
mod node_store;
mod outside;
mod record;
mod shared;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use saltgate_proto::crypto::KeyMark;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use copies::{Copies, KeyCopy, Marks, Placed, replacing};
use folders::KeyFolders;
pub use inbox::{Announcement, MirrorInbox};
use keeper::Keeper;
use node_store::MirroredKeys;
pub use record::MirrorRecord;
use record::{Entries, Loss};
pub use shared::{Reading, SharedStore, Wanted};

use crate::file_store::FileCache;
use crate::os::thread::OwnedThread;
use crate::revoker::MasterBehind;
use crate::state::{Disk, Folder, StoreError};
use crate::store::{NodeStore, Store};
use crate::telemetry::Telemetry;

/// The longest time between two looks at the key folders.
const TICK: Duration = Duration::from_millis(100);

/// How a master's key folders stand towards the database.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MirrorStatus {
    /// This master's name among the others.
    pub master: String,
    pub database_fault: Option<String>,
    pub file_fault: Option<String>,
    /// The ids whose files went at once, and wait for an operator's choice.
    pub missing: usize,
    /// The ids that have changed here, and not yet in the database.
    pub unsent: usize,
    /// The ids that are yet to be compared.
    pub behind: usize,
}

/// What becomes of key files that went at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MissingChoice {
    /// They come back from the database.
    Restore,
    /// They go from the database, and from every master.
    Revoke,
}

/// How far [`Mirror::catch_up`] goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// The keys that this master has are as in the database. New ones may still be on their way.
    Revocations,
    /// Nothing is left to do on either side.
    Everything,
}

/// A handle on the mirror's thread. Call [`Mirror::stop`] to end it.
pub struct Mirror {
    shared: Arc<dyn SharedStore>,
    telemetry: Arc<Telemetry>,
    entries: Entries,
    /// This and the next are `None` once it has stopped.
    keeper: Mutex<Option<Keeper>>,
    status: Mutex<Option<MirrorStatus>>,
    thread: Mutex<Option<OwnedThread>>,
}

impl Mirror {
    /// Starts to keep the key folders in `keys_at` and the database in step. The caller has claimed
    /// the state folder.
    pub fn start(
        keys_at: &Path,
        shared: Arc<dyn SharedStore>,
        telemetry: Arc<Telemetry>,
        master: Box<dyn MasterBehind>,
    ) -> anyhow::Result<Arc<Self>> {
        let keys = Disk::open_shared(keys_at)?.following_its_name()?;
        let folders = KeyFolders::open(keys, Arc::clone(&telemetry), master)?;
        let entries = Arc::clone(&folders.record.entries);
        let keeper = Keeper::new(folders, Arc::clone(&shared), Arc::clone(&telemetry));
        let (status, keeper) = (Some(keeper.status()).into(), Some(keeper).into());
        let this =
            Arc::new(Self { shared, telemetry, entries, keeper, status, thread: None.into() });
        let mirror = Arc::clone(&this);
        let work = move || {
            while let Some(is_behind) = mirror.round(Keeper::is_behind) {
                mirror.shared.inbox().wait(if is_behind { Duration::ZERO } else { TICK });
            }
        };
        *this.thread.lock() = Some(OwnedThread::start("mirror", || {}, work)?);
        Ok(this)
    }

    /// The keys for sign-ins. `files` is in the mirror's own folder.
    pub fn keys(self: &Arc<Self>, files: Store, capacity: u64) -> Arc<dyn NodeStore> {
        let metrics = &self.telemetry.metrics;
        let (hits, misses) = (metrics.cache_hits.clone(), metrics.cache_misses.clone());
        let files = FileCache::new(files, capacity, hits, misses);
        Arc::new(MirroredKeys { files, mirror: Arc::clone(self) })
    }

    /// Whether the database accepted this key for the id, when the mirror last heard.
    fn is_agreed(&self, id: &MinionId, mark: KeyMark) -> bool {
        let entry = self.entries.read().get(id).copied().unwrap_or_default();
        entry.marks[0] == Some((Folder::Accepted, mark)) && !entry.is_revoked()
    }

    /// Waits until the id's files agree with the database.
    async fn level(&self, id: &MinionId) -> Result<(), StoreError> {
        let (answer, answered) = oneshot::channel();
        match self.status.lock().is_some() {
            true => self.shared.inbox().ask((id.clone(), answer)),
            false => drop(answer),
        }
        answered.await.unwrap_or_else(|_| Err(keeper::waiting("it is busy, or has stopped")))
    }

    /// Whether the text that a minion offers is the id's accepted key, for a master whose key files
    /// sign-ins cannot use.
    pub fn accepts(&self, id: &MinionId, offered: &[u8]) -> bool {
        self.is_agreed(id, copies::mark_of(offered).0)
    }

    /// Does one round, and gives what `ask` finds then. `None` if the mirror has stopped.
    fn round<T>(&self, ask: impl FnOnce(&Keeper) -> T) -> Option<T> {
        let mut guard = self.keeper.lock();
        let keeper = guard.as_mut()?;
        if catch_unwind(AssertUnwindSafe(|| keeper.round())).is_err() {
            keeper.start_over();
            std::thread::sleep(TICK);
        }
        *self.status.lock() = Some(keeper.status());
        let found = ask(keeper);
        // A sign-in that waits to commit must not wait for a whole refill.
        parking_lot::MutexGuard::unlock_fair(guard);
        Some(found)
    }

    /// Waits until the files have what the database had at this call. It blocks.
    pub fn catch_up(&self, until: Until, patience: Duration) -> anyhow::Result<()> {
        let began = Instant::now();
        // The first try may have a connection to make.
        self.shared.catch_up().or_else(|_| self.shared.catch_up())?;
        while began.elapsed() < patience {
            let progress = self.round(|keeper| {
                let is_done = match until {
                    Until::Revocations => keeper.is_current(),
                    Until::Everything => {
                        !keeper.is_behind() && keeper.folders.outside.are_settled()
                    }
                };
                (keeper.status(), is_done, keeper.is_behind())
            });
            let (status, is_done, is_behind) = progress.context("the mirror has stopped")?;
            if let Some(fault) = status.database_fault.or(status.file_fault.filter(|_| is_done)) {
                bail!("{fault}");
            }
            if is_done {
                return Ok(());
            }
            std::thread::sleep(if is_behind { Duration::ZERO } else { TICK });
        }
        bail!("the mirror is still catching up with the database")
    }

    pub fn status(&self) -> Option<MirrorStatus> {
        self.status.lock().clone()
    }

    /// The ids whose files went at once. With a `choice`, the next rounds act on them.
    pub fn missing(&self, choice: Option<MissingChoice>) -> Vec<MinionId> {
        let loss = choice.map(|choice| match choice {
            MissingChoice::Restore => Loss::Overruled,
            MissingChoice::Revoke => Loss::revoked_now(),
        });
        let mut ids = self.keeper.lock().as_mut().map(|it| it.held(loss)).unwrap_or_default();
        ids.sort();
        ids
    }

    /// Asks for any rotation that is owed, and writes down what the next run needs.
    pub fn stop(&self) {
        if let Some(mut keeper) = self.keeper.lock().take() {
            *self.status.lock() = None;
            keeper.folders.look();
            keeper.folders.conclude(true);
        }
        self.shared.inbox().post(|mail| mail.questions.clear());
        drop(self.thread.lock().take());
    }
}

impl MirrorStatus {
    pub fn faults(&self) -> Vec<Fault> {
        let database = self.database_fault.iter().map(|fault| {
            Cause::Database.because(format_args!(
                "accepted minions are served, but no new key is accepted and no revocation \
                 spreads: {fault}"
            ))
        });
        let files = self.file_fault.iter().map(|fault| {
            Cause::Disk.because(format_args!("the key folders lag behind the database: {fault}"))
        });
        let missing = (self.missing > 0).then(|| {
            Cause::Missing.because(format_args!(
                "{} key files were removed at once with no salt/key event; their minions stay out \
                 on this master, and no other master has heard of it",
                self.missing
            ))
        });
        database.chain(files).chain(missing).collect()
    }
}
