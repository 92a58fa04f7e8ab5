//! How another process tells a running node that it revoked keys.
//!
//! The file holds ids: between NUL bytes, which ask for a rotation, or between slashes, which do not.
//! No id has either. A start empties it, so no version reads what an older run left.

use std::fs::{File, TryLockError};
use std::io::Write;

use rustix::fs::{OFlags, fcntl_setfl};
use saltgate_proto::id::{MAX_ID_BYTES, MinionId};

use super::{Disk, ROTATE, StoreError};
use crate::os::files::FileLock;

/// Past this, ids are left out. No reader of events could keep up with so many at once.
const MAX_BYTES: usize = 32 << 20;

/// A request under way. The node takes it once this is dropped.
#[derive(Debug)]
pub struct RotationRequest(FileLock, char);

#[derive(Debug)]
pub struct RotationRequests {
    pub revoked: Vec<MinionId>,
    pub rotate: bool,
}

impl RotationRequest {
    /// Names an id that lost its accepted key. On a full disk only the rotation is asked for.
    pub fn name(&self, id: &MinionId) {
        let room = (MAX_BYTES - 64 * MAX_ID_BYTES) as u64;
        let mut marker = &self.0.0;
        if marker.metadata().is_ok_and(|file| file.len() < room) {
            let _ = marker.write_all(format!("{0}{1}{0}", self.1, id.as_str()).as_bytes());
        }
    }
}

impl Disk {
    /// Asks the daemon to rotate the publish key, as soon as the result is dropped.
    ///
    /// Take it before revoking keys and keep it meanwhile. The rotation then comes after the
    /// last revocation, and comes even if this process is killed half-way.
    pub fn request_rotation(&self) -> Result<RotationRequest, StoreError> {
        let marker = self.open_request()?;
        // A hole needs no block, so a full disk cannot stand in the way.
        let hole = |_| marker.set_len(marker.metadata()?.len() + 1);
        (&marker).write_all(b"\0").or_else(hole).map_err(|cause| self.error(ROTATE, cause))?;
        Ok(RotationRequest(FileLock(marker), '\0'))
    }

    /// The same, but the daemon only hears which ids were revoked.
    pub(crate) fn tell_without_rotation(&self) -> Result<RotationRequest, StoreError> {
        Ok(RotationRequest(FileLock(self.open_request()?), '/'))
    }

    fn open_request(&self) -> Result<File, StoreError> {
        let marker = self.lock(self.open_marker(ROTATE)?, ROTATE, File::try_lock_shared)?;
        fcntl_setfl(&marker, OFlags::APPEND).map_err(|cause| self.error(ROTATE, cause))?;
        Ok(marker)
    }

    /// The size of the requests, finished or not. Each makes it grow.
    pub fn size_of_rotation_requests(&self) -> Result<i64, StoreError> {
        Ok(self.stat(ROTATE)?.map_or(0, |marker| marker.size))
    }

    /// Takes the requests, if there are any and all are finished.
    pub fn take_rotation_request(&self) -> Result<Option<RotationRequests>, StoreError> {
        if self.size_of_rotation_requests()? == 0 {
            return Ok(None);
        }
        let marker = self.open_marker(ROTATE)?;
        match marker.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            result => result.map_err(|cause| self.error(ROTATE, cause))?,
        }
        // The rotation matters more than the names.
        let text = self.read(ROTATE, MAX_BYTES).ok().flatten().map(|file| file.bytes);
        marker.set_len(0).map_err(|cause| self.error(ROTATE, cause))?;
        let names = text.iter().flat_map(|text| text.split(|byte| b"\0/".contains(byte)));
        let revoked = names.filter_map(|name| MinionId::stored(name).ok()).collect();
        Ok(Some(RotationRequests { revoked, rotate: text.is_none_or(|text| text.contains(&0)) }))
    }
}
