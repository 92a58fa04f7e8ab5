//! What one side has for an id: the master's files, or the database's rows.

use std::io::ErrorKind;

use saltgate_proto::crypto::{Fingerprint, KeyMark, PublicKey, other_key_mark};
use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};

use crate::state::{Folder, StoreError};
use crate::store::{Action, KeyVersion, PRECEDENCE, Store};

/// One key file, or one row.
#[derive(Clone, Debug)]
pub struct KeyCopy {
    pub seen: KeyVersion,
    pub text: Vec<u8>,
    /// The same for each spelling of a key. For other text, it stands for that text.
    pub mark: KeyMark,
    pub is_key: bool,
}

/// A [`KeyCopy`] without its text and its version.
pub type Placed = (Folder, KeyMark);

/// An id's key and its denied key, in that order, as far as the two sides must agree on them.
pub type Marks = [Option<Placed>; 2];

#[derive(Clone, Debug, Default)]
pub struct Copies {
    /// The key that gives the id its state.
    pub own: Option<KeyCopy>,
    pub denied: Option<KeyCopy>,
    /// Further files, which `own` outranks. A database has none.
    pub outranked: Vec<KeyVersion>,
}

/// What stands for `text`, and whether that is a key.
pub(super) fn mark_of(text: &[u8]) -> (KeyMark, bool) {
    let key = PublicKey::from_pem(text).map_or_else(|_| other_key_mark(text), |it| Some(it.mark()));
    let of_text = || {
        let digest = Sha256::digest(text);
        std::array::from_fn(|place| digest[place])
    };
    (key.unwrap_or_else(of_text), key.is_some())
}

impl KeyCopy {
    pub fn new(seen: KeyVersion, text: Vec<u8>) -> Self {
        let (mark, is_key) = mark_of(&text);
        Self { seen, text, mark, is_key }
    }

    pub fn folder(&self) -> Folder {
        self.seen.folder
    }

    pub fn placed(&self) -> Placed {
        (self.folder(), self.mark)
    }

    /// The names under which it may be on record as revoked.
    pub fn revocation_marks(&self) -> [KeyMark; 2] {
        [self.mark, Fingerprint::of_file(&self.text).map_or(self.mark, Fingerprint::mark)]
    }

    /// Whether a file holds something other than it should. Any file rejects its id.
    pub fn is_damaged(&self) -> bool {
        !self.is_key && self.folder() != Folder::Rejected
    }

    /// Whether it is a key that anyone can have offered, and nobody has decided on.
    pub fn is_mere_offer(&self) -> bool {
        self.is_key && self.folder() == Folder::Pending
    }

    fn read(files: &Store, folder: Folder, id: &MinionId) -> Result<Option<Self>, StoreError> {
        let file = match files.read(folder, id) {
            Err(error) if error.is_odd_file() || error.kind() == ErrorKind::PermissionDenied => {
                files.seen(folder, id)?.map(|seen| (seen, Vec::new()))
            }
            file => file?,
        };
        Ok(file.map(|(seen, text)| Self::new(seen, text)))
    }
}

impl Copies {
    /// An id's files. One that cannot be read as a key counts as empty.
    pub fn read(files: &Store, id: &MinionId) -> Result<Self, StoreError> {
        let mut found =
            Self { denied: KeyCopy::read(files, Folder::Denied, id)?, ..Self::default() };
        for folder in PRECEDENCE {
            match found.own {
                None => found.own = KeyCopy::read(files, folder, id)?,
                Some(_) => found.outranked.extend(files.seen(folder, id)?),
            }
        }
        Ok(found)
    }

    /// In the order of [`Marks`].
    pub fn both(&self) -> [Option<&KeyCopy>; 2] {
        [self.own.as_ref(), self.denied.as_ref()]
    }

    pub fn marks(&self) -> Marks {
        self.both().map(|copy| copy.map(KeyCopy::placed))
    }

    /// The key that gets in, if there is one.
    pub fn accepted(&self) -> Option<&KeyCopy> {
        self.own.as_ref().filter(|own| own.is_key && own.folder() == Folder::Accepted)
    }

    /// A number that changes with either row: the sum of their versions and of the microseconds at
    /// which they were placed.
    pub(super) fn stamp(&self) -> i64 {
        let of = |copy: &KeyCopy| {
            let identity = copy.seen.identity;
            identity.inode.cast_signed().wrapping_add(identity.changed / 1000)
        };
        self.both().into_iter().flatten().map(of).fold(0, i64::wrapping_add)
    }
}

/// What puts `wanted` in the place of `held`, which differs from it.
pub fn replacing(held: Option<&KeyCopy>, wanted: Option<&KeyCopy>) -> Option<Action> {
    let Some(wanted) = wanted else { return held.map(|held| Action::Delete(held.seen)) };
    let text = || wanted.text.clone();
    Some(match (held, wanted.folder().state()) {
        (_, None) => Action::Deny(text()),
        (None, Some(state)) => Action::Create(state, text()),
        (Some(held), Some(state)) if held.text == wanted.text => Action::Move(held.seen, state),
        (Some(held), Some(state)) => Action::Replace(held.seen, state, text()),
    })
}
