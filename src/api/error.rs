//! Why a call failed.

use std::fmt::Display;

/// Why a call failed. The message is for people, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an argument cannot be used.
    Invalid,
    /// There is no such key, or it is no longer the one that was meant.
    NotFound,
    /// Another key or another change is in the way.
    Conflict,
    /// The state folder, the database, the master key or the system failed.
    Unavailable,
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self { kind, message: format!("{cause:#}") }
    }

    pub(super) fn invalid(cause: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, cause)
    }

    pub(super) fn unavailable(cause: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }
}
