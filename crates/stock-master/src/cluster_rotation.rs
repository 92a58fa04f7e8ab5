//! One rotation for a whole cluster, although the saltgate of each member sees the same revocation.
//!
//! Two members that rotate at the same moment can each end up with the other's key.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use saltgate_core::state::Disk;
use sha2::{Digest, Sha256};

/// The members' publish key, in their shared folder.
const KEY_FILE: &str = ".aes";
const LOCK_FILE: &str = ".saltgate-rotation";
/// Long enough for a member to rotate, and for its peers to hear of it.
const TURN: Duration = Duration::from_secs(3);

pub(crate) struct ClusterRotation {
    pki_dir: PathBuf,
    /// A digest of the publish key, and when that was last read.
    key: Option<([u8; 32], Instant)>,
    /// The latest rotation came after this.
    rotated_after: Option<Instant>,
    turn: Option<(File, Instant)>,
}

impl ClusterRotation {
    pub fn new(pki_dir: &Path) -> Self {
        Self { pki_dir: pki_dir.into(), key: None, rotated_after: None, turn: None }
    }

    /// Reads the shared key, and gives up a turn that is over.
    pub fn look(&mut self) {
        self.turn.take_if(|(_, since)| since.elapsed() >= TURN);
        let now = Instant::now();
        // The file is missing or empty for a moment in each rotation.
        let file = self.disk().ok().and_then(|disk| disk.read(KEY_FILE, 1024).ok()?);
        let text = file.map(|file| zeroize::Zeroizing::new(file.bytes));
        let Some(text) = text.filter(|text| !text.is_empty()) else { return };
        let digest = Sha256::digest(&text).into();
        if let Some((_, read_at)) = self.key.replace((digest, now)).filter(|last| last.0 != digest)
        {
            self.rotated_after = Some(read_at);
        }
    }

    pub fn has_rotated_since(&self, then: Instant) -> bool {
        self.rotated_after >= Some(then)
    }

    /// Whether this member may start a rotation now. No other may for the next few seconds.
    pub fn take_turn(&mut self) -> anyhow::Result<bool> {
        if self.turn.is_some() {
            return Ok(false);
        }
        let lock = self.disk()?.open_marker(LOCK_FILE)?;
        // On a file system without locks, a rotation matters more than its order.
        let is_taken = matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock));
        self.turn = (!is_taken).then(|| (lock, Instant::now()));
        Ok(!is_taken)
    }

    fn disk(&self) -> anyhow::Result<Disk> {
        Disk::open_shared(&self.pki_dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_take_turns_and_only_a_later_key_counts_as_a_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let rotate = |key: &str| std::fs::write(folder.path().join(KEY_FILE), key).unwrap();
        let [mut one, mut other] = [(); 2].map(|()| ClusterRotation::new(folder.path()));
        assert_eq!([one.take_turn().unwrap(), other.take_turn().unwrap()], [true, false]);
        rotate("first");
        other.look();
        // This rotation may have come before the loss.
        rotate("second");
        let lost = Instant::now();
        for key in ["second", "", "second"] {
            rotate(key);
            other.look();
            assert!(!other.has_rotated_since(lost));
        }
        rotate("third");
        other.look();
        assert!(other.has_rotated_since(lost));
    }
}
