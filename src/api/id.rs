//! A minion's name, as hosts see it.

use std::fmt;
use std::str::FromStr;

use super::Error;

/// A minion's name: up to 255 bytes of UTF-8 that are safe as a file name. Case matters.
///
/// Minions choose their own, so it may hold line breaks and terminal escapes. `Display` escapes
/// those; [`MinionId::as_str`] does not.
///
/// ```
/// let id: saltgate::MinionId = "web\n1".parse()?;
/// assert_eq!(id.to_string(), r"web\n1");
/// assert!("../web1".parse::<saltgate::MinionId>().is_err());
/// # Ok::<(), saltgate::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MinionId(pub(super) saltgate_proto::id::MinionId);

impl MinionId {
    /// The id as the minion spells it.
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for MinionId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        saltgate_proto::id::MinionId::stored(text.as_bytes()).map(Self).map_err(Error::invalid)
    }
}

impl fmt::Display for MinionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for MinionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
