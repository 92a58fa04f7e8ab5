//! When each key was last revoked, so that no older join token and no proof lets it back in.
//!
//! Each is an empty file, named by the key's mark, whose time of modification says when.

use saltgate_proto::crypto::KeyMark;

use super::{Disk, StoreError};
use crate::os::clock::{self, Time};

pub const REVOKED: &str = "revoked";
/// How many stay, besides those that are younger than a token.
const KEPT: usize = 1_000_000;

impl Disk {
    /// Notes revocations durably in this state folder.
    pub fn note_revoked(
        &self,
        revoked: impl IntoIterator<Item = (KeyMark, Time)>,
    ) -> Result<(), StoreError> {
        self.make_folder(REVOKED)?;
        for (key, time) in revoked {
            if self.revoked_at(key)? < Some(time) {
                let (path, time) = (file(key), clock::system_time(time));
                let stamped = self.open_marker(&path)?.set_modified(time);
                stamped.map_err(|cause| self.error(&path, cause))?;
            }
        }
        [REVOKED, "."].into_iter().try_for_each(|folder| self.sync(folder))
    }

    pub fn revoked_at(&self, key: KeyMark) -> Result<Option<Time>, StoreError> {
        Ok(self.stat(&file(key))?.map(|file| file.modified / 1000))
    }

    pub fn all_revoked(&self) -> Result<Vec<(KeyMark, Time)>, StoreError> {
        let mut keys = Vec::new();
        self.list(REVOKED, |name| keys.extend(<KeyMark as hex::FromHex>::from_hex(name)))?;
        let dated = |key| Ok(self.revoked_at(key)?.map(|time| (key, time)));
        keys.into_iter().filter_map(|key| dated(key).transpose()).collect()
    }

    /// Forgets the oldest if there are too many, but none that was revoked after a token was made.
    pub fn sweep_revoked(&self, oldest_token: Option<Time>) -> Result<(), StoreError> {
        let mut count = 0_usize;
        self.list(REVOKED, |_| count += 1)?;
        let Some(excess @ 1..) = count.checked_sub(KEPT) else { return Ok(()) };
        let mut all = self.all_revoked()?;
        all.sort_unstable_by_key(|(_, time)| *time);
        let old = all
            .into_iter()
            .take(excess)
            .filter(|(_, time)| oldest_token.is_none_or(|it| *time < it));
        old.map(|(key, _)| file(key)).try_for_each(|path| self.remove(&path))
    }
}

fn file(key: KeyMark) -> String {
    format!("{REVOKED}/{}", hex::encode(key))
}
