//! Files that hold an id whose key cannot be used.
//!
//! The id has a state, so nobody can claim it. The file is no key, so unless that state is
//! "rejected" its minion is told to retry, and stays alive until an operator has acted.

use std::io;

use saltgate_proto::crypto::KeyError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder {
    /// `saltgate import`, for a file that it could not use.
    Import,
    /// `saltgate fsck`, for a file that it set aside.
    Repair,
    /// `saltgate store move-in`, for an id about which two masters disagree.
    Conflict,
}

impl Placeholder {
    pub fn text(self) -> &'static [u8] {
        match self {
            Self::Import => b"Reserved by saltgate import. `saltgate key -d` releases this id.\n",
            Self::Repair => b"Reserved by saltgate fsck. `saltgate key -d` releases this id.\n",
            Self::Conflict => {
                b"Reserved by saltgate store move-in. `saltgate key -d` releases this id.\n"
            }
        }
    }

    /// Why a stored `file` lets nobody in, given what is wrong with it as a key.
    pub fn why_unusable(file: &[u8], fault: KeyError) -> io::Error {
        let reserved = Self::of(file).map(|it| String::from_utf8_lossy(it.text().trim_ascii()));
        io::Error::new(io::ErrorKind::InvalidData, reserved.map_or(fault.to_string(), Into::into))
    }

    pub fn of(file: &[u8]) -> Option<Self> {
        [Self::Import, Self::Repair, Self::Conflict]
            .into_iter()
            .find(|placeholder| placeholder.text() == file)
    }
}
