//! The one place where a running node hears that an id has lost its accepted key.
//!
//! The module `revoker` describes the whole route.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::id::MinionId;

use crate::state::{Disk, RotationRequests, StoreError};

/// How long a rotation waits for a command that is still revoking keys.
const COMMAND_PATIENCE: Duration = Duration::from_secs(2);

/// Turns each lost key into an event, and remembers whether a rotation is owed.
pub struct Revocations {
    announce: Box<dyn Fn(&MinionId) + Send + Sync>,
    is_owed: Mutex<bool>,
    under_way: AtomicUsize,
    unfinished: Mutex<Unfinished>,
}

/// The requests of commands that have not ended.
#[derive(Default)]
struct Unfinished {
    /// When the first was seen that no rotation has followed.
    since: Option<Instant>,
    /// Their size at the last rotation.
    honoured: i64,
}

/// Exists while this process is revoking keys.
pub(crate) struct Revoking<'a>(&'a Revocations);

impl Revocations {
    /// `announce` publishes the `revocation` event of an id.
    pub fn new(announce: impl Fn(&MinionId) + Send + Sync + 'static) -> Self {
        let (is_owed, under_way, unfinished) = Default::default();
        Self { announce: Box::new(announce), is_owed, under_way, unfinished }
    }

    /// Call it once the keys are gone, whoever removed them. `owes_rotation` is false where the
    /// debt is kept elsewhere: in a database, or with the master behind this node.
    pub fn keys_lost<'a>(&self, ids: impl IntoIterator<Item = &'a MinionId>, owes_rotation: bool) {
        // Under one lock, so that the events come before the rotation, and yet a reader of an
        // event who asks for the publish key finds the rotation owed.
        let mut is_owed = self.is_owed.lock();
        ids.into_iter().for_each(&self.announce);
        *is_owed |= owes_rotation;
    }

    /// Call it before this process revokes keys, and keep the result until after `keys_lost`.
    pub(crate) fn begin(&self) -> Revoking<'_> {
        self.under_way.fetch_add(1, Ordering::SeqCst);
        Revoking(self)
    }

    /// Takes in what commands have revoked, from the request file in the state folder.
    pub(crate) fn read_requests(&self, state: &Disk) -> Result<(), StoreError> {
        let (mut unfinished, size) = (self.unfinished.lock(), state.size_of_rotation_requests()?);
        if size == 0 {
            return Ok(());
        }
        if let Some(RotationRequests { revoked, rotate }) = state.take_rotation_request()? {
            *unfinished = Unfinished::default();
            self.keys_lost(&revoked, rotate);
        } else if size != unfinished.honoured
            && unfinished.since.get_or_insert_with(Instant::now).elapsed() >= COMMAND_PATIENCE
        {
            // A command that is stopped half-way must not hold up the rotation for all others.
            *unfinished = Unfinished { since: None, honoured: size };
            self.keys_lost([], true);
        }
        Ok(())
    }

    /// Whether a key may be gone already that `keys_lost` has not heard of. While one command is
    /// at work, the requests of those that have ended cannot be read either.
    pub(crate) fn are_under_way(&self, state: &Disk) -> Result<bool, StoreError> {
        Ok(self.under_way.load(Ordering::SeqCst) > 0 || state.size_of_rotation_requests()? > 0)
    }

    /// Says whether a rotation has become owed since the last call.
    pub(crate) fn take_owed(&self) -> bool {
        std::mem::take(&mut self.is_owed.lock())
    }
}

impl Drop for Revoking<'_> {
    fn drop(&mut self) {
        // After a panic, nobody knows which keys are gone.
        self.0.keys_lost([], std::thread::panicking());
        self.0.under_way.fetch_sub(1, Ordering::SeqCst);
    }
}
