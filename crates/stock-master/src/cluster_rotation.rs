//! One rotation for a whole cluster, although the saltgate of each member sees the same revocation.
//!
//! Two members that rotate at the same moment can each end up with the other's key. A member that
//! starts removes any request and keeps the old key, so only a new key shows that one was acted on.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_core::revoker::{MasterBehind, Owed};
use saltgate_core::state::Disk;
use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};

use crate::rotation::{self, REQUEST, RotationTerms};

/// The members' publish key, in their shared folder.
const KEY_FILE: &str = ".aes";
const LOCK_FILE: &str = ".saltgate-rotation";
/// Long enough for a member to rotate, and for its peers to hear of it.
const TURN: Duration = Duration::from_secs(3);
/// Another member's request is left to that member for this long. It may be down.
const PATIENCE_WITH_A_PEER: Duration = Duration::from_secs(7);

/// Has this member rotate when a key has left the shared folder, unless another member does.
pub(crate) struct ClusterRotation {
    shared: SharedKey,
    cachedir: PathBuf,
    terms: Arc<Mutex<RotationTerms>>,
    asked_at: Option<Instant>,
}

impl ClusterRotation {
    pub fn new(pki_dir: &Path, cachedir: &Path, terms: Arc<Mutex<RotationTerms>>) -> Self {
        Self { shared: SharedKey::new(pki_dir), cachedir: cachedir.into(), terms, asked_at: None }
    }

    /// Whether another member has a request there, and may be about to act on it.
    fn is_left_to_a_peer(&self, master_id: &str) -> bool {
        let disk = Disk::open_shared(&self.cachedir).ok();
        disk.and_then(|disk| disk.read(REQUEST, 1024).ok()?).is_some_and(|file| {
            file.bytes != master_id.as_bytes() && file.identity.age() < PATIENCE_WITH_A_PEER
        })
    }
}

impl MasterBehind for ClusterRotation {
    fn rotate(&mut self, owed: Option<Owed>, is_stopping: bool) -> anyhow::Result<bool> {
        let RotationTerms { is_wanted, engine, merge_window, .. } = self.terms.lock().clone();
        self.shared.look();
        let owed = owed.filter(|owed| is_wanted && !self.shared.has_rotated_since(owed.latest));
        let Some(owed) = owed else { return Ok(true) };
        let may_ask = is_stopping || self.asked_at.is_none_or(|at| at.elapsed() >= merge_window);
        // A request for a master that is down would only replace that of one which runs.
        let engine =
            engine.filter(|it| may_ask && rotation::is_due(owed, is_stopping) && it.is_live());
        let Some(engine) = engine else { return Ok(false) };
        if self.is_left_to_a_peer(&engine.hello.id) || !self.shared.take_turn()? {
            return Ok(false);
        }
        rotation::ask(&self.cachedir, &engine.hello.id)?;
        self.asked_at = Some(Instant::now());
        engine.hurry()?;
        // If the key cannot be read, to wait for a new one would mean rotating without end.
        Ok(self.shared.key.is_none())
    }

    fn request_file(&self) -> Option<&Path> {
        None
    }

    fn has_session(&self, id: &MinionId) -> bool {
        rotation::has_session(&self.cachedir, id)
    }
}

/// The publish key in the shared folder, and whose turn it is to replace it.
struct SharedKey {
    pki_dir: PathBuf,
    /// A digest of the publish key, and when that was last read.
    key: Option<([u8; 32], Instant)>,
    /// The latest rotation came after this.
    rotated_after: Option<Instant>,
    turn: Option<(File, Instant)>,
}

impl SharedKey {
    fn new(pki_dir: &Path) -> Self {
        Self { pki_dir: pki_dir.into(), key: None, rotated_after: None, turn: None }
    }

    /// Reads the shared key, and gives up a turn that is over.
    fn look(&mut self) {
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

    fn has_rotated_since(&self, then: Instant) -> bool {
        self.rotated_after >= Some(then)
    }

    /// Whether this member may start a rotation now. No other may for the next few seconds.
    fn take_turn(&mut self) -> anyhow::Result<bool> {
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
        let [mut one, mut other] = [(); 2].map(|()| SharedKey::new(folder.path()));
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
