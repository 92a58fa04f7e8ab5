//! The route from a revocation to its effects, and the thread that finds keys removed by hand.
//!
//! 1. Whoever removes a key only commits the change to the store.
//! 2. The store first marks a rotation as owed, and records the key for join tokens and in the
//!    audit log. Then it removes the key. A database does all this in one transaction.
//! 3. The running node hears of it in one place, [`Revocations::keys_lost`], which publishes the
//!    `revocation` event. The news comes from the store itself, from a command's request file, or
//!    from the follower of a database.
//! 4. The node's `Secrets` make the rotation that is owed.
//!
//! A key that is removed by hand skips step 2. This thread finds it in the key folders, writes the
//! records and goes on with step 3. In a database, a trigger notes the key, and the next node to
//! look does step 2 for it.
//!
//! In Salt's folders, this thread finds every lost key, whoever removed it. For step 4 it asks the
//! master behind this node, but only after the key is gone, since a master rotates when it likes.
//! `saltgate key` asks that master too and fires `salt/key`, because no node may be running.
//! Where Salt's folders mirror a database, the module `mirror` takes the place of this thread.
//!
//! [`Revocations::keys_lost`]: crate::store::Revocations::keys_lost

mod audited;
mod dating;
mod holders;
mod look;
mod losses;
mod watch;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use saltgate_proto::id::MinionId;

pub use holders::Owed;
pub(crate) use holders::{Holders, UNKNOWN};
use look::FolderScanner;
pub(crate) use watch::KeyWatch;

use crate::os::thread::OwnedThread;
use crate::state::{Disk, Folder, Layout};
use crate::telemetry::Telemetry;

/// The folders whose files say whether an id gets in.
const DECIDED: [Folder; 2] = [Folder::Accepted, Folder::Rejected];
const TICK: Duration = Duration::from_millis(250);
/// The time between two looks while sign-ins wait for one. One look serves them all.
const SHORT_TICK: Duration = Duration::from_millis(10);
/// The same in a storm of joins, where more looks would take time from the RSA threads.
const STORM_TICK: Duration = Duration::from_millis(60);
/// A look that serves this many sign-ins is in such a storm.
const STORM: usize = 8;
/// How long a first start waits until the keys are on record.
const FIRST_LOOK: Duration = Duration::from_secs(1);

/// The master behind this node, which owns the key folders and the publish key.
pub trait MasterBehind: Send {
    /// Is called after each look, and says whether nothing is owed any more.
    fn rotate(&mut self, owed: Option<Owed>, is_stopping: bool) -> anyhow::Result<bool>;

    /// The file that the master removes as it rotates, if nothing else removes it.
    fn request_file(&self) -> Option<&Path>;

    /// Whether the master may have let the id in without saltgate.
    fn has_session(&self, id: &MinionId) -> bool;

    /// Drops what the master has cached of an id whose key was deleted on another master.
    fn forget(&self, _id: &MinionId) {}
}

/// A handle on the thread. Dropping it waits for one last look.
pub struct Revoker {
    _thread: OwnedThread,
}

impl Revoker {
    /// Watches the key folders in `keys_at`: those of a `master`, or else saltgate's own.
    pub fn start(
        keys_at: &Path,
        telemetry: Arc<Telemetry>,
        master: Option<Box<dyn MasterBehind>>,
    ) -> anyhow::Result<Self> {
        let layout = if master.is_some() { Layout::Flat } else { Layout::Hashed };
        let open =
            |path, layout| anyhow::Ok(Disk::open_as_it_is(path, layout)?.following_its_name()?);
        let (keys, state) =
            (open(keys_at, layout)?, open(telemetry.audit.disk().path(), Layout::Hashed)?);
        let (starting, started) = mpsc::sync_channel::<()>(0);
        let (inbox, mailbox) = (Arc::clone(&telemetry.revoker), Arc::clone(&telemetry.revoker));
        let stop = move || inbox.stop();
        let _thread = OwnedThread::start("revoker", stop, move || {
            let mut scanner = FolderScanner::new(keys, state, telemetry, master);
            let mut starting = (!scanner.has_baseline()).then_some(starting);
            let mut mail = mailbox.next(Duration::ZERO, Duration::ZERO);
            loop {
                let (began, is_last) = (Instant::now(), mail.stop);
                let shortest = if mail.waiting.len() < STORM { SHORT_TICK } else { STORM_TICK };
                // What a panic leaves undone, the next look finds again.
                let _ = catch_unwind(AssertUnwindSafe(|| scanner.look(mail, &mailbox)));
                drop(starting.take());
                if is_last {
                    return;
                }
                // Looking takes a small share of a core at most, however large the folders.
                let took = began.elapsed().min(TICK);
                mail = mailbox.next(shortest.max(took), TICK.max(took * 4));
            }
        })?;
        let _ = started.recv_timeout(FIRST_LOOK);
        Ok(Self { _thread })
    }
}

/// Spaces out work that grows with the fleet.
pub(crate) struct Pace {
    interval: Duration,
    next: Instant,
}

impl Pace {
    /// It is due at once, and then at this interval.
    pub(crate) fn seconds(interval: u64) -> Self {
        Self { interval: Duration::from_secs(interval), next: Instant::now() }
    }

    pub(crate) fn is_due(&self) -> bool {
        Instant::now() >= self.next
    }

    /// Work that is slow is done less often.
    pub(crate) fn done(&mut self, began: Instant) {
        self.next = Instant::now() + self.interval.max(began.elapsed() * 10);
    }
}
