//! Turns each accepted key that leaves the key folders into its effects, whoever removed it: a line
//! in the audit log, a record for join tokens, an event and a rotation.
//!
//! A database needs no watching: its trigger notes each such key.

mod audited;
mod dating;
mod holders;
mod look;
mod losses;
mod watch;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use saltgate_proto::id::MinionId;

pub use holders::Owed;
use look::FolderScanner;

use crate::audit::Audit;
use crate::state::{Disk, Folder, Layout};
use crate::telemetry::Inbox;

/// The folders whose files say whether an id gets in.
const DECIDED: [Folder; 2] = [Folder::Accepted, Folder::Rejected];
/// The time between two looks.
const TICK: Duration = Duration::from_millis(250);
/// The same while sign-ins wait for one, which they then share.
const SHORT_TICK: Duration = Duration::from_millis(10);
/// How long a first start waits until the keys are on record.
const FIRST_LOOK: Duration = Duration::from_secs(1);

/// What differs between saltgate's own keys and a stock master's.
pub trait Effects: Send + 'static {
    /// An id has lost its accepted key, and `outside` says that saltgate did not take it.
    fn revoked(&mut self, id: &MinionId, outside: bool);

    /// Is called after each look, and says whether nothing is owed any more.
    fn rotate(&mut self, owed: Option<Owed>, is_stopping: bool) -> anyhow::Result<bool>;

    /// Logs a fault that may come again at each look.
    fn trouble(&self, what: &'static str, error: &anyhow::Error);

    /// The file that a stock master removes as it rotates.
    fn request_file(&self) -> Option<&Path> {
        None
    }

    /// Whether a stock master may have let the id in without saltgate.
    fn has_session(&self, _: &MinionId) -> bool {
        false
    }
}

/// A handle on the thread. Dropping it waits for one last look.
pub struct Revoker {
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
}

impl Revoker {
    /// Watches the key folders in `keys_at`. Its records go into the state folder of `audit`.
    pub fn start(
        keys_at: &Path,
        layout: Layout,
        audit: Arc<Audit>,
        inbox: Arc<Inbox>,
        effects: impl Effects,
    ) -> anyhow::Result<Self> {
        let open =
            |path, layout| anyhow::Ok(Disk::open_as_it_is(path, layout)?.following_its_name()?);
        let (keys, state) = (open(keys_at, layout)?, open(audit.disk().path(), Layout::Hashed)?);
        let (starting, started) = mpsc::sync_channel::<()>(0);
        let mailbox = Arc::clone(&inbox);
        let thread = std::thread::Builder::new().name("revoker".into()).spawn(move || {
            let mut looker =
                FolderScanner::new(keys, state, audit, Arc::clone(&mailbox), Box::new(effects));
            let mut starting = (!looker.has_baseline()).then_some(starting);
            let mut mail = mailbox.next(Duration::ZERO, Duration::ZERO);
            loop {
                let (began, is_last) = (Instant::now(), mail.stop);
                // What a panic leaves undone, the next look finds again.
                let _ = catch_unwind(AssertUnwindSafe(|| looker.look(mail, &mailbox)));
                drop(starting.take());
                if is_last {
                    return;
                }
                // Looking takes a small share of a core at most, however large the folders.
                let took = began.elapsed().min(TICK);
                mail = mailbox.next(SHORT_TICK.max(took), TICK.max(took * 4));
            }
        })?;
        let _ = started.recv_timeout(FIRST_LOOK);
        Ok(Self { inbox, thread: Some(thread) })
    }
}

impl Drop for Revoker {
    fn drop(&mut self) {
        self.inbox.stop();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Spaces out work that grows with the fleet.
struct Pace {
    interval: Duration,
    next: Instant,
}

impl Pace {
    /// It is due at once, and then at this interval.
    fn seconds(interval: u64) -> Self {
        Self { interval: Duration::from_secs(interval), next: Instant::now() }
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.next
    }

    /// Work that is slow is done less often.
    fn done(&mut self, began: Instant) {
        self.next = Instant::now() + self.interval.max(began.elapsed() * 10);
    }
}
