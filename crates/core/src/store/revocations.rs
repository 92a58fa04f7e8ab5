//! The one place where a running node hears that an id has lost its accepted key.
//!
//! The module `revoker` describes the whole route.

use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use saltgate_proto::id::MinionId;

use crate::state::{Disk, RotationRequests, StoreError};

/// How long a rotation waits for a command or a thread that is still revoking keys.
const COMMAND_PATIENCE: Duration = Duration::from_secs(2);

/// Turns each lost key into an event, and remembers whether a rotation is owed.
pub struct Revocations {
    announce: Box<dyn Fn(&MinionId) + Send + Sync>,
    is_owed: Mutex<bool>,
    /// Each thread that is revoking keys holds it for reading.
    under_way: RwLock<()>,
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
pub(crate) struct Revoking<'a> {
    node: &'a Revocations,
    _under_way: RwLockReadGuard<'a, ()>,
}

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
        Revoking { node: self, _under_way: self.under_way.read() }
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

    /// Waits until `keys_lost` has heard of each revocation that this process has begun. Gives
    /// false if that takes too long.
    pub(crate) fn wait_for_own(&self) -> bool {
        self.under_way.try_write_for(COMMAND_PATIENCE).is_some()
    }

    /// Says whether a rotation has become owed since the last call.
    pub(crate) fn take_owed(&self) -> bool {
        std::mem::take(&mut self.is_owed.lock())
    }
}

impl Drop for Revoking<'_> {
    fn drop(&mut self) {
        // After a panic, nobody knows which keys are gone.
        self.node.keys_lost([], std::thread::panicking());
    }
}
