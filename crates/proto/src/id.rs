//! Minion ids: checked once, and safe as a file name from then on.

use std::fmt;
use std::sync::Arc;

use crate::text::Escaped;

/// The longest id, in bytes: the longest file name on common file systems.
pub const MAX_ID_BYTES: usize = 255;

/// A minion's name. Case matters. `Display` escapes it; [`MinionId::as_str`] does not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MinionId(Arc<str>);

/// Why some bytes are not a minion id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdError {
    #[error("the id is not UTF-8")]
    NotText,
    #[error("the id holds a NUL byte")]
    Nul,
    #[error("the id is empty")]
    Empty,
    #[error("the id is longer than {MAX_ID_BYTES} bytes")]
    TooLong,
    #[error("the id holds a slash or a backslash")]
    Slash,
    #[error("the id starts with a dot")]
    Dot,
}

impl MinionId {
    /// Checks an id in a record or a log. It may start with a dot, which a stock master allows.
    pub fn stored(bytes: &[u8]) -> Result<Self, IdError> {
        match str::from_utf8(bytes).map_err(|_| IdError::NotText)? {
            id if id.contains('\0') => Err(IdError::Nul),
            "" => Err(IdError::Empty),
            "." | ".." => Err(IdError::Dot),
            id if id.len() > MAX_ID_BYTES => Err(IdError::TooLong),
            id if id.contains(['/', '\\']) => Err(IdError::Slash),
            id => Ok(Self(id.into())),
        }
    }

    /// Checks an id offered at sign-in. `salt-key` hides dot names, so none may sign in.
    pub fn offered(bytes: &[u8]) -> Result<Self, IdError> {
        let id = Self::stored(bytes)?;
        if id.0.starts_with('.') {
            return Err(IdError::Dot);
        }
        Ok(id)
    }

    /// The id as the minion spells it.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for MinionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(self.0.as_bytes()).fmt(f)
    }
}

impl<'de> serde::Deserialize<'de> for MinionId {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::stored(String::deserialize(input)?.as_bytes()).map_err(serde::de::Error::custom)
    }
}

impl serde::Serialize for MinionId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_id_names_a_path() {
        let long = [b'a'; 256];
        let cases: [(&[u8], IdError); 9] = [
            (b"", IdError::Empty),
            (b".", IdError::Dot),
            (b"..", IdError::Dot),
            (b"../x", IdError::Slash),
            (b"/etc", IdError::Slash),
            (b"a\\b", IdError::Slash),
            (b"a\0", IdError::Nul),
            (b"\xff\xfe", IdError::NotText),
            (&long, IdError::TooLong),
        ];
        for (bytes, error) in cases {
            assert_eq!(MinionId::stored(bytes), Err(error));
            assert_eq!(MinionId::offered(bytes), Err(error));
        }
        assert!(MinionId::offered(&long[1..]).is_ok());
    }

    #[test]
    fn a_dot_name_can_be_stored_but_not_offered() {
        assert!(MinionId::stored(b".hidden").is_ok());
        assert_eq!(MinionId::offered(b".hidden"), Err(IdError::Dot));
    }
}
