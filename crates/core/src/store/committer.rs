//! The thread that makes the changes which sign-ins ask for, in groups and within the caps.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::{Action, Change, ChangeError, NodeStore, StoredKey};
use crate::audit::Actor;
use crate::os::files::Identity;
use crate::os::thread::OwnedThread;
use crate::state::{Folder, StoreError};

/// The most changes that share a sync. More would only make the first of them wait.
const GROUP: usize = 512;

/// How many keys sign-ins may bring the store to. Operators are not held to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caps {
    pub accepted: Option<usize>,
    /// Pending keys, and separately rejected ones.
    pub waiting: usize,
}

impl Caps {
    /// Whether a change may be made. `has_room` says whether a folder is below a cap.
    pub fn admit(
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
    pub(crate) fn grows(&self) -> Option<Folder> {
        let stays = |target| self.source().is_some_and(|old| old.folder == target);
        self.target().filter(|&target| target != Folder::Denied && !stays(target))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    #[error("the queue of key changes is full")]
    Busy,
    #[error("max_accepted_keys is reached")]
    Full,
    #[error("there are too many {} keys; delete some, or raise max_pending_keys", .0.name())]
    Crowded(Folder),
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
pub type OnCommit = Box<dyn FnOnce() + Send>;

struct Request {
    change: Change,
    actor: Actor,
    caps: Caps,
    on_commit: Option<OnCommit>,
    reply: oneshot::Sender<Committed>,
}

/// A handle on the thread. Dropping it finishes the group in hand and stops the thread.
pub struct Committer {
    /// Must be dropped first, since that is what ends the thread.
    requests: mpsc::Sender<Request>,
    _thread: OwnedThread,
}

impl Committer {
    /// Starts the thread. `on_change` hears of each change, even if its minion has left.
    pub fn start(
        keys: Arc<dyn NodeStore>,
        capacity: usize,
        on_change: impl Fn(&Change) + Send + 'static,
        on_panic: impl Fn() + Send + 'static,
    ) -> std::io::Result<Self> {
        let (requests, mut inbox) = mpsc::channel::<Request>(capacity);
        let write = move || {
            let mut group = Vec::new();
            while inbox.blocking_recv_many(&mut group, GROUP) > 0 {
                let group = std::mem::take(&mut group);
                let work = || commit(&*keys, group, &on_change);
                if catch_unwind(AssertUnwindSafe(work)).is_err() {
                    on_panic();
                }
            }
        };
        Ok(Self { requests, _thread: OwnedThread::start("key-writer", || {}, write)? })
    }

    /// Makes one change durably. If the future is dropped before its turn, nothing is written.
    pub async fn commit(
        &self,
        change: Change,
        actor: Actor,
        caps: Caps,
        on_commit: Option<OnCommit>,
    ) -> Committed {
        let (reply, result) = oneshot::channel();
        let request = Request { change, actor, caps, on_commit, reply };
        self.requests.try_send(request).map_err(|_| CommitError::Busy)?;
        result.await.map_err(|_| CommitError::Lost)?
    }
}

fn commit(keys: &dyn NodeStore, group: Vec<Request>, on_change: &impl Fn(&Change)) {
    let (changes, terms, replies): (Vec<_>, Vec<_>, Vec<_>) = (group.into_iter())
        .filter(|request| !request.reply.is_closed())
        .map(|it| (it.change, (it.actor, it.caps), (it.on_commit, it.reply)))
        .collect();
    let started = Identity::now();
    let results = keys.commit(&changes, &terms);
    for ((change, result), (on_commit, reply)) in changes.iter().zip(results).zip(replies) {
        let committed = result.and_then(|left| {
            on_commit.into_iter().for_each(|on_commit| on_commit());
            on_change(change);
            let entry = left.map(|left| keys.after_commit(&change.id, left, started));
            Ok(entry.transpose()?.flatten())
        });
        let _ = reply.send(committed);
    }
}
