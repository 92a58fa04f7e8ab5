//! When each key was last revoked, for as long as an older join token could let it back in.
//!
//! Each is an empty file, named by the key's mark, whose time of modification says when.

use saltgate_proto::crypto::KeyMark;

use super::{Disk, StoreError, TOKENS};
use crate::os::clock::{self, Time};

pub const REVOKED: &str = "revoked";
/// A file stays this much longer than it is needed, in microseconds, in case a clock is set back.
const MARGIN: Time = 86_400_000_000;

impl Disk {
    /// Notes revocations durably in this state folder. Without a token there is no need.
    pub fn note_revoked(
        &self,
        revoked: impl IntoIterator<Item = (KeyMark, Time)>,
    ) -> Result<(), StoreError> {
        let mut could_admit = false;
        self.list(TOKENS, |_| could_admit = true)?;
        if !could_admit {
            return Ok(());
        }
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

    /// Forgets the keys that were revoked before the oldest token was made.
    pub fn sweep_revoked(&self, oldest_token: Option<Time>) -> Result<(), StoreError> {
        let horizon = oldest_token.unwrap_or_else(clock::now);
        let all = self.all_revoked()?.into_iter();
        all.filter(|(_, time)| *time < horizon - MARGIN)
            .try_for_each(|(key, _)| self.remove(&file(key)))
    }
}

fn file(key: KeyMark) -> String {
    format!("{REVOKED}/{}", hex::encode(key))
}
