//! One change to one id: a comparison and a rename, under the shard's lock.

use std::fs::File;

use super::{Folder, PRECEDENCE, Seen, Shard, Store, StoreError};
use crate::audit::{Actor, By};
use crate::id::MinionId;
use crate::policy::KeyState;

/// A change to one id's files.
#[derive(Clone, Debug)]
pub struct Change {
    /// Whose files.
    pub id: MinionId,
    /// What happens to them.
    pub action: Action,
}

/// What happens to an id's files. Each fails with a conflict unless things are as it names them.
#[derive(Clone, Debug)]
pub enum Action {
    /// Gives a state and a key text to an id that has no state.
    Create(KeyState, Vec<u8>),
    /// Moves the id's current file to another state.
    Move(Seen, KeyState),
    /// Puts a key text, in a state, in place of the id's current file.
    Replace(Seen, KeyState, Vec<u8>),
    /// Writes the id's denied record, over any older one.
    Deny(Vec<u8>),
    /// Removes a file.
    Delete(Seen),
    /// Changes nothing, but makes sure that the id's current file would survive a power cut.
    Confirm(Seen),
}

/// Why a change was not made.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ChangeError {
    /// Someone else got there first. Look again and decide again.
    #[error("the key changed meanwhile")]
    Conflict,
    /// The disk failed. The old state stands, except that a deletion is never taken back.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A change that is visible, and not yet synced.
#[derive(Debug)]
pub(super) struct Made {
    /// The file that the change left.
    pub result: Option<Seen>,
    /// The file that it took away, and where that file is now.
    pub displaced: Option<(Folder, String)>,
}

impl Change {
    /// Whether it calls for a new publish key. Open mode replaces keys all day, and keeps nobody out.
    pub(super) fn owes_rotation(&self, actor: &Actor) -> bool {
        match actor.by {
            By::User => self.action.revokes() || self.action.may_expose(),
            By::OpenMode => false,
            _ => self.action.revokes(),
        }
    }

    /// Whether the id may have lost its accepted key, given how this change ended.
    pub fn revoked<T>(&self, result: &Result<T, ChangeError>) -> bool {
        // After a fault of the disk, a change may stand all the same.
        self.action.revokes() && !matches!(result, Err(ChangeError::Conflict))
    }
}

impl Action {
    /// Whether it takes an accepted key away.
    pub fn revokes(&self) -> bool {
        !matches!(self, Self::Confirm(_))
            && self.source().is_some_and(|old| old.folder == Folder::Accepted)
    }

    /// Whether an operator who does this shuts out a key that may know the publish key.
    pub fn may_expose(&self) -> bool {
        match self {
            Self::Delete(seen) => seen.folder != Folder::Denied,
            Self::Replace(..) => true,
            _ => self.target() == Some(Folder::Rejected),
        }
    }

    /// The key text to write, if there is one.
    pub fn text(&self) -> Option<&[u8]> {
        match self {
            Self::Create(_, text) | Self::Replace(_, _, text) | Self::Deny(text) => Some(text),
            Self::Move(..) | Self::Delete(_) | Self::Confirm(_) => None,
        }
    }

    /// The file that must be there beforehand.
    pub fn source(&self) -> Option<Seen> {
        match self {
            Self::Create(..) | Self::Deny(_) => None,
            Self::Move(seen, _) | Self::Replace(seen, ..) => Some(*seen),
            Self::Delete(seen) | Self::Confirm(seen) => Some(*seen),
        }
    }

    /// The folder that gets a file.
    pub fn target(&self) -> Option<Folder> {
        match self {
            Self::Create(state, _) | Self::Move(_, state) | Self::Replace(_, state, _) => {
                Some((*state).into())
            }
            Self::Deny(_) => Some(Folder::Denied),
            Self::Delete(_) | Self::Confirm(_) => None,
        }
    }
}

impl Store {
    /// Keeps other writers out of a shard, for as long as the result is kept.
    pub fn lock_shard(&self, shard: Shard) -> Result<File, StoreError> {
        let path = shard.path();
        self.disk.make_folder(&path)?;
        self.disk.lock(self.disk.open_folder(&path)?, &path, File::try_lock)
    }

    /// The same, but it makes no folder, and gives up in silence.
    pub fn lock_if_there(&self, shard: Shard) -> Option<File> {
        let path = shard.path();
        self.disk.lock(self.disk.open_folder(&path).ok()?, &path, File::try_lock).ok()
    }

    /// Makes a change whose key text, if it has one, is synced at `staged`.
    ///
    /// A file that is replaced moves to `spare`, so that the change can be taken back. `record` runs
    /// once nothing is in the change's way, and before anyone can see it.
    pub(super) fn make(
        &self,
        change: &Change,
        staged: &str,
        spare: &str,
        record: impl FnOnce() -> Result<(), StoreError>,
    ) -> Result<Made, ChangeError> {
        let Change { id, action } = change;
        let shard = self.shard(id);
        let _lock = self.lock_shard(shard)?;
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
            return self.move_then_swap(&from, &to, staged);
        }
        self.disk.rename_over(staged, &from)?;
        // Synced first, or a power cut could keep the move, lose the swap and accept the old key.
        self.disk
            .sync(&shard.folder(old))
            .and_then(|()| self.disk.rename_over(&from, &to))
            .inspect_err(|_| drop(self.disk.rename_over(spare, &from)))
    }

    fn move_then_swap(&self, from: &str, to: &str, staged: &str) -> Result<(), StoreError> {
        self.disk.rename_over(from, to)?;
        self.disk.rename_over(staged, to).inspect_err(|_| drop(self.disk.rename_over(to, from)))
    }

    /// Takes back a change that could not be synced, unless someone has built on it since.
    /// Says whether it did.
    pub(super) fn take_back(&self, change: &Change, made: &Made) -> Result<bool, StoreError> {
        let (Some(result), Some(target)) = (made.result, change.action.target()) else {
            return Ok(false);
        };
        let (id, shard) = (&change.id, self.shard(&change.id));
        let _lock = self.lock_shard(shard)?;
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
