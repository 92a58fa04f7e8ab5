//! Files that hold an id whose key cannot be used.
//!
//! The id has a state, so nobody can claim it. The file is no key, so unless that state is
//! "rejected" its minion is told to retry, and stays alive until an operator has acted.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder {
    /// `saltgate import`, for a file that it could not use.
    Import,
    /// `saltgate fsck`, for a file that it set aside.
    Repair,
}

impl Placeholder {
    pub fn text(self) -> &'static [u8] {
        match self {
            Self::Import => b"Reserved by saltgate import. `saltgate key -d` releases this id.\n",
            Self::Repair => b"Reserved by saltgate fsck. `saltgate key -d` releases this id.\n",
        }
    }

    pub fn of(file: &[u8]) -> Option<Self> {
        [Self::Import, Self::Repair].into_iter().find(|placeholder| placeholder.text() == file)
    }
}
