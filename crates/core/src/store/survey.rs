//! What a walk over all keys hands on, for a backup, an export or a move.

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use crate::state::{Folder, Placeholder};

pub enum Surveyed<'a> {
    /// An id's one state, or its denied record. The text is a sound key or a placeholder.
    Key(Folder, &'a MinionId, &'a [u8]),
    /// A file that is not passed on as it is: its path, why, and what stands for it.
    Flaw(String),
}

pub type Visit<'a> = dyn FnMut(Surveyed<'_>) -> anyhow::Result<()> + 'a;

/// What is stored for an id, or why that is no key.
pub struct KeyText(Result<Vec<u8>, String>);

impl KeyText {
    /// Checks that `text` is a key or a placeholder.
    pub fn of(text: Vec<u8>) -> Self {
        match PublicKey::from_pem(&text) {
            Err(error) if Placeholder::of(&text).is_none() => Self::not_a_key(error),
            _ => Self(Ok(text)),
        }
    }

    pub(crate) fn not_a_key(cause: impl ToString) -> Self {
        Self(Err(cause.to_string()))
    }

    /// Hands it on. An id whose key is damaged stays reserved. `place` says where it is stored.
    pub fn pass_on(
        self,
        folder: Folder,
        id: &MinionId,
        place: impl Fn() -> String,
        visit: &mut Visit<'_>,
    ) -> anyhow::Result<()> {
        let flaw = |what| Surveyed::Flaw(format!("{}: {what}", place()));
        match self.0 {
            Ok(text) => visit(Surveyed::Key(folder, id, &text)),
            Err(cause) if folder == Folder::Denied => visit(flaw(format!("{cause}; left out"))),
            Err(cause) => {
                visit(flaw(format!("{cause}; the id counts as reserved")))?;
                visit(Surveyed::Key(folder, id, Placeholder::Repair.text()))
            }
        }
    }
}
