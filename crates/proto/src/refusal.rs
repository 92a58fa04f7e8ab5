//! Why a request that is not a sign-in, or a subscriber's greeting, is not believed.

/// Why a request or a subscriber's greeting was not believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// It lacks a field, or one has the wrong form.
    #[error("it is not well-formed")]
    Malformed,
    /// It is a command in clear text, such as `publish`. Anyone could have sent it.
    #[error("this clear-text command is not for minions")]
    ClearText,
    /// It is older than protocol version 3, in which any minion can speak for another.
    #[error("its protocol version is too old")]
    OldProtocol,
    /// The id has no accepted key: it is unknown, pending, rejected or deleted.
    #[error("its id has no accepted key")]
    NotAccepted,
    /// It was changed on the way, or is not under the key that this gate gives the id now. An
    /// honest minion meets this once after a restart and when its session ends, and signs in again.
    #[error("it is not encrypted with the right key")]
    WrongKey,
    /// The id inside is not the one outside.
    #[error("it names two ids")]
    IdMismatch,
    /// Its `tok` is missing, or was not made with the id's accepted key.
    #[error("its tok is not from the id's accepted key")]
    WrongTok,
    /// Its time is too far from this host's, in either direction.
    #[error("it is too old or too new; check both clocks")]
    Stale,
    /// It was opened before, or is so far behind its minion's others that it may have been.
    #[error("it repeats an earlier request")]
    Replayed,
    /// The store could not be read, which says nothing about the sender.
    #[error("the id's key cannot be read")]
    Unavailable,
}

impl Refusal {
    /// Every refusal, in order.
    #[doc(hidden)]
    pub const ALL: [Self; 10] = [
        Self::Malformed,
        Self::ClearText,
        Self::OldProtocol,
        Self::NotAccepted,
        Self::WrongKey,
        Self::IdMismatch,
        Self::WrongTok,
        Self::Stale,
        Self::Replayed,
        Self::Unavailable,
    ];

    /// The name used in logs and metrics.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::ClearText => "clear_text",
            Self::OldProtocol => "old_protocol",
            Self::NotAccepted => "not_accepted",
            Self::WrongKey => "wrong_key",
            Self::IdMismatch => "id_mismatch",
            Self::WrongTok => "wrong_tok",
            Self::Stale => "stale",
            Self::Replayed => "replayed",
            Self::Unavailable => "unavailable",
        }
    }
}

impl serde::Serialize for Refusal {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
