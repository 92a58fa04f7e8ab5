//! One change to one id's files: a comparison and a rename, under the shard's lock.

use saltgate_proto::id::MinionId;

use super::FileStore;
use crate::state::{Folder, Shard, StoreError};
use crate::store::{Action, Backend, Change, ChangeError, KeyVersion, PRECEDENCE};

/// A change that is visible, and not yet synced.
#[derive(Debug)]
pub(super) struct Made {
    pub result: Option<KeyVersion>,
    /// The file that it took away, and where that file is now.
    pub displaced: Option<(Folder, String)>,
}

impl FileStore {
    /// Makes a change whose key text, if it has one, is synced at `staged`.
    ///
    /// A file that is replaced moves to `spare`, so that the change can be taken back. `record` runs
    /// once nothing is in the change's way, and before anyone can see it.
    pub(super) fn make(
        &self,
        change: &Change,
        staged: &str,
        spare: &str,
        record: impl FnOnce() -> Result<(), ChangeError>,
    ) -> Result<Made, ChangeError> {
        let Change { id, action } = change;
        let shard = self.shard(id);
        let _lock = self.disk.lock_shard(shard)?;
        self.disk.check_still_home()?;
        let found = match action {
            Action::Deny(_) => None,
            Action::Delete(seen) => self.seen(seen.folder, id)?,
            _ => self.current(id)?,
        };
        if found != action.source() {
            return Err(ChangeError::Conflict);
        }
        record()?;
        let file = |folder| shard.file(folder, id);
        let Some(target) = action.target() else {
            if let Action::Delete(seen) = action {
                self.disk.remove(&file(seen.folder))?;
                return Ok(Made { result: None, displaced: None });
            }
            return Ok(Made { result: found, displaced: None });
        };
        self.disk.make_folder(&shard.folder(target))?;
        if matches!(target, Folder::Accepted | Folder::Pending) {
            // Made now, so that a full disk cannot stand in the way of a rejection later.
            self.disk.make_folder(&shard.folder(Folder::Rejected))?;
        }
        let displaced = match action {
            Action::Move(old, _) => {
                // Over, because damage may have left an outranked file there.
                self.disk.rename_over(&file(old.folder), &file(target))?;
                Some((old.folder, file(target)))
            }
            Action::Replace(old, ..) => {
                self.replace(shard, id, old.folder, target, staged, spare)?;
                Some((old.folder, spare.to_owned()))
            }
            Action::Deny(_) => self.disk.rename_over(staged, &file(target)).map(|()| None)?,
            _ => self.disk.rename(staged, &file(target)).map(|()| None)?,
        };
        Ok(Made { result: self.seen(target, id)?, displaced })
    }

    /// Swaps the key where it is, then moves it. At no moment is the id free or in two states.
    fn replace(
        &self,
        shard: Shard,
        id: &MinionId,
        old: Folder,
        target: Folder,
        staged: &str,
        spare: &str,
    ) -> Result<(), StoreError> {
        let (from, to) = (shard.file(old, id), shard.file(target, id));
        self.disk.link(&from, spare)?;
        if old == Folder::Accepted {
            // The other order would let the new key sign in for a moment.
            self.disk.rename_over(&from, &to)?;
            let swapped = self.disk.rename_over(staged, &to);
            return swapped.inspect_err(|_| drop(self.disk.rename_over(&to, &from)));
        }
        self.disk.rename_over(staged, &from)?;
        // Synced first, or a power cut could keep the move, lose the swap and accept the old key.
        self.disk
            .sync(&shard.folder(old))
            .and_then(|()| self.disk.rename_over(&from, &to))
            .inspect_err(|_| drop(self.disk.rename_over(spare, &from)))
    }

    /// Takes back a change that could not be synced, unless someone has built on it since.
    /// Says whether it did.
    pub(super) fn take_back(&self, change: &Change, made: &Made) -> Result<bool, StoreError> {
        let (Some(result), Some(target)) = (made.result, change.action.target()) else {
            return Ok(false);
        };
        let (id, shard) = (&change.id, self.shard(&change.id));
        let _lock = self.disk.lock_shard(shard)?;
        if !PRECEDENCE.contains(&target) || self.current(id)? != Some(result) {
            return Ok(false);
        }
        let placed = shard.file(target, id);
        let Some((folder, kept_at)) = &made.displaced else {
            return self.disk.remove(&placed).map(|()| true);
        };
        let home = shard.file(*folder, id);
        if *kept_at == placed || home == placed {
            return self.disk.rename_over(kept_at, &home).map(|()| true);
        }
        // Two renames, either of which may fail. In between, the id is taken and not accepted.
        let steps = match target {
            Folder::Accepted => [(&placed, &home), (kept_at, &home)],
            _ => [(kept_at, &placed), (&placed, &home)],
        };
        steps.into_iter().try_for_each(|(from, to)| self.disk.rename_over(from, to)).map(|()| true)
    }
}
