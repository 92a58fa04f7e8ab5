//! One change to one id's keys.

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;

use super::KeyVersion;
use crate::audit::{Actor, By, KeyEvent};
use crate::state::{Folder, StoreError};

#[derive(Clone, Debug)]
pub struct Change {
    pub id: MinionId,
    pub action: Action,
}

/// What happens to an id's files. Each fails with a conflict unless things are as it names them.
#[derive(Clone, Debug)]
pub enum Action {
    /// Gives a state and a key text to an id that has no state.
    Create(KeyState, Vec<u8>),
    /// Moves the id's current file to another state.
    Move(KeyVersion, KeyState),
    /// Puts a key text, in a state, in place of the id's current file.
    Replace(KeyVersion, KeyState, Vec<u8>),
    /// Writes the id's denied record, over any older one.
    Deny(Vec<u8>),
    Delete(KeyVersion),
    /// Changes nothing, but makes sure that the id's current file would survive a power cut.
    Confirm(KeyVersion),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ChangeError {
    /// Someone else got there first. Look again and decide again.
    #[error("the key changed meanwhile")]
    Conflict,
    /// The disk failed. The old state stands, except that a deletion is never taken back.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Change {
    /// Whether it calls for a new publish key. Open mode replaces keys all day, and keeps nobody out.
    pub fn owes_rotation(&self, actor: &Actor) -> bool {
        match actor.by {
            By::User => self.action.revokes() || self.action.may_expose(),
            By::OpenMode => false,
            _ => self.action.revokes(),
        }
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

    pub fn text(&self) -> Option<&[u8]> {
        match self {
            Self::Create(_, text) | Self::Replace(_, _, text) | Self::Deny(text) => Some(text),
            Self::Move(..) | Self::Delete(_) | Self::Confirm(_) => None,
        }
    }

    /// The file that must be there beforehand.
    pub fn source(&self) -> Option<KeyVersion> {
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

impl KeyEvent {
    /// The line for a change, given the text of the file that it names.
    pub fn of(Change { id, action }: &Change, old: Option<&[u8]>) -> Self {
        let (from, old) =
            (action.source().map(|seen| seen.folder), old.and_then(Fingerprint::of_file));
        let (fingerprint, replaced) =
            action.text().map_or((old, None), |text| (Fingerprint::of_file(text), old));
        Self { id: id.clone(), from, to: action.target(), fingerprint, replaced }
    }
}
