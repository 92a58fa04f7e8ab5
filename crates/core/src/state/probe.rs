//! Whether a folder takes new files, found out without leaving one there.

use std::io::Write;

use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;

use super::{AUDIT, Disk, Folder, KEYS, Layout, STAGING, StoreError};

impl Disk {
    /// Fails if a folder that enrolment writes to is full, read-only or closed to this user.
    pub fn check_writable(&self) -> Result<(), StoreError> {
        let folders = match self.layout() {
            Layout::Hashed => [STAGING, KEYS, AUDIT],
            Layout::Flat => [".", Folder::Pending.salt_name(), Folder::Accepted.salt_name()],
        };
        folders.into_iter().try_for_each(|folder| self.check_folder_writable(folder))
    }

    /// The same for one folder. One that is missing passes.
    pub fn check_folder_writable(&self, folder: &str) -> Result<(), StoreError> {
        let probe = || {
            let error = match self.open_at(folder, OFlags::WRONLY | OFlags::TMPFILE) {
                // Too long to fit into the inode.
                Ok(mut nameless) => return nameless.write_all(&[0; 4096]),
                Err(error) => error,
            };
            if Errno::from_io_error(&error) != Some(Errno::OPNOTSUPP) {
                return Err(error);
            }
            // NFS has no files without a name.
            let folder = self.open_at(folder, OFlags::DIRECTORY)?;
            rustix::fs::accessat(&folder, ".", Access::WRITE_OK, AtFlags::EACCESS)?;
            let room = rustix::fs::fstatvfs(&folder)?;
            let is_full = room.f_bavail == 0 || (room.f_files > 0 && room.f_favail == 0);
            if is_full { Err(Errno::NOSPC.into()) } else { Ok(()) }
        };
        let probed = crate::os::files::optional(self.as_owner(probe));
        probed.map(drop).map_err(|cause| self.error(folder, cause))
    }
}
