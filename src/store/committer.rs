//! The thread that makes the changes which sign-ins ask for, in groups and within the caps.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};

use super::{
    Action, Census, Change, ChangeError, Folder, KeyCache, Seen, Store, StoreError, StoredKey,
};
use crate::audit::Actor;
use crate::files::Identity;

/// The most changes that share a sync. More would only make the first of them wait.
const GROUP: usize = 512;
/// How long a count of pending or rejected keys may overlook what other processes add.
const COUNT_LIFETIME: Duration = Duration::from_secs(1);

/// How many keys sign-ins may bring the store to. Operators are not held to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caps {
    /// Accepted keys.
    pub accepted: Option<usize>,
    /// Pending keys, and separately rejected ones.
    pub waiting: usize,
}

impl Caps {
    /// Whether a change may be made. `has_room` says whether a folder is below a cap.
    fn admit(
        self,
        action: &Action,
        mut has_room: impl FnMut(Folder, usize) -> Result<bool, StoreError>,
    ) -> Result<(), CommitError> {
        let Some(target) = action.grows() else {
            return Ok(());
        };
        if let Some(cap) = self.accepted
            && target != Folder::Rejected
            && !has_room(Folder::Accepted, cap)?
        {
            return Err(CommitError::Full);
        }
        if target != Folder::Accepted && !has_room(target, self.waiting)? {
            return Err(CommitError::Crowded(target));
        }
        Ok(())
    }
}

impl Action {
    /// There is one denied record for each id at most, so those need no cap of their own.
    fn grows(&self) -> Option<Folder> {
        let stays = |target| self.source().is_some_and(|old| old.folder == target);
        self.target().filter(|&target| target != Folder::Denied && !stays(target))
    }
}

/// Why a sign-in's change was not made.
#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    /// Too many changes are waiting.
    #[error("the queue of key changes is full")]
    Busy,
    /// The cap on accepted keys is reached.
    #[error("max_accepted_keys is reached")]
    Full,
    /// The cap on pending or rejected keys is reached.
    #[error("there are too many {} keys; delete some, or raise max_pending_keys", .0.name())]
    Crowded(Folder),
    /// The store refused or failed.
    #[error(transparent)]
    Change(#[from] ChangeError),
    /// The thread panicked on this group.
    #[error("the key writer failed")]
    Lost,
}

impl From<StoreError> for CommitError {
    fn from(error: StoreError) -> Self {
        Self::Change(error.into())
    }
}

/// The id's state after a change, if that is at hand. Otherwise it has to be looked up anew.
type Committed = Result<Option<Arc<StoredKey>>, CommitError>;

/// Runs once a change is on disk, even if its minion has left. Otherwise it is dropped.
pub type Sequel = Box<dyn FnOnce() + Send>;

struct Request {
    change: Change,
    actor: Actor,
    caps: Caps,
    sequel: Option<Sequel>,
    reply: oneshot::Sender<Committed>,
}

/// A handle on the thread. Dropping it finishes the group in hand and stops the thread.
pub struct Committer {
    requests: Option<mpsc::Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

impl Committer {
    /// Starts the thread. `on_change` hears of each change, even if its minion has left.
    pub fn start(
        keys: Arc<KeyCache>,
        capacity: usize,
        on_change: impl Fn(&Change) + Send + 'static,
        on_panic: impl Fn() + Send + 'static,
    ) -> std::io::Result<Self> {
        let (requests, mut inbox) = mpsc::channel::<Request>(capacity);
        let thread = std::thread::Builder::new().name("key-writer".into()).spawn(move || {
            let mut tallies = Tallies::new();
            let mut group = Vec::new();
            while inbox.blocking_recv_many(&mut group, GROUP) > 0 {
                let group = std::mem::take(&mut group);
                let work = || commit(&keys, group, &mut tallies, &on_change);
                if catch_unwind(AssertUnwindSafe(work)).is_err() {
                    tallies = Tallies::new();
                    on_panic();
                }
            }
        })?;
        Ok(Self { requests: Some(requests), thread: Some(thread) })
    }

    /// Makes one change durably. If the future is dropped before its turn, nothing is written.
    pub async fn commit(
        &self,
        change: Change,
        actor: Actor,
        caps: Caps,
        sequel: Option<Sequel>,
    ) -> Committed {
        let (reply, result) = oneshot::channel();
        let requests = self.requests.as_ref().ok_or(CommitError::Lost)?;
        requests
            .try_send(Request { change, actor, caps, sequel, reply })
            .map_err(|_| CommitError::Busy)?;
        result.await.map_err(|_| CommitError::Lost)?
    }
}

impl Drop for Committer {
    fn drop(&mut self) {
        self.requests = None;
        self.thread.take().map(JoinHandle::join);
    }
}

fn commit(
    keys: &KeyCache,
    group: Vec<Request>,
    tallies: &mut Tallies,
    on_change: &impl Fn(&Change),
) {
    let (store, mut changes, mut terms, mut replies) = (keys.store(), vec![], vec![], vec![]);
    tallies.next_group();
    for Request { change, actor, caps, sequel, reply } in group {
        if reply.is_closed() {
            continue;
        }
        // Other nodes add keys too, so in a database the caps are held under its lock.
        match store.database().map_or_else(|| tallies.admit(store, &change, caps), |_| Ok(())) {
            Ok(()) => {
                changes.push(change);
                terms.push((actor, caps));
                replies.push((sequel, reply));
            }
            Err(error) => drop(reply.send(Err(error))),
        }
    }
    let started = Identity::now();
    let results = apply(store, &changes, &terms);
    for ((change, result), (sequel, reply)) in changes.iter().zip(results).zip(replies) {
        let committed = result.and_then(|left| {
            sequel.into_iter().for_each(|sequel| sequel());
            on_change(change);
            let left = left.filter(|_| store.database().is_none());
            let entry = left.map(|synced| keys.after_sync(&change.id, synced, started));
            Ok(entry.transpose()?.flatten())
        });
        let _ = reply.send(committed);
    }
}

fn apply(
    store: &Store,
    changes: &[Change],
    terms: &[(Actor, Caps)],
) -> Vec<Result<Option<Seen>, CommitError>> {
    let actor = |place: usize| &terms[place].0;
    #[cfg(feature = "postgres")]
    if let Some(database) = store.database() {
        return super::postgres::apply(store, database, changes, actor, |place, counts| {
            let has_room = |folder, cap| Ok(counts[folder as usize] < cap);
            terms[place].1.admit(&changes[place].action, has_room)
        });
    }
    store.apply_by(changes, actor).into_iter().map(|result| Ok(result?)).collect()
}

/// A running count of one folder, so that no sign-in needs a scan.
struct Tally {
    census: Census,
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
            self.count = self.census.count(store)? + self.promised;
            (self.counted_at, self.counted_in_group) = (Some(Instant::now()), true);
        }
        Ok(self.count < cap)
    }
}

struct Tallies([Tally; 4]);

impl Tallies {
    fn new() -> Self {
        Self(Folder::ALL.map(|folder| Tally {
            census: Census::new(folder),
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
