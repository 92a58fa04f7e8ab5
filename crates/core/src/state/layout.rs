//! Where each key file lives.

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;
use sha2::{Digest, Sha256};

pub const KEYS: &str = "keys";
/// How many shards there are: one for each first byte of a hash.
pub const SHARDS: usize = 256;

/// One of the four places where an id can have a file.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize, serde::Serialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Folder {
    Accepted,
    Pending,
    Rejected,
    /// The latest other key offered for an id. A side record, never consulted.
    Denied,
}

impl Folder {
    pub const ALL: [Self; 4] = [Self::Accepted, Self::Pending, Self::Rejected, Self::Denied];

    /// The name on disk, in logs and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Pending => "pending",
            Self::Rejected => "rejected",
            Self::Denied => "denied",
        }
    }

    /// The name in a Salt master's key folder, and in `salt-key`'s JSON.
    pub fn salt_name(self) -> &'static str {
        match self {
            Self::Accepted => "minions",
            Self::Pending => "minions_pre",
            Self::Rejected => "minions_rejected",
            Self::Denied => "minions_denied",
        }
    }

    pub fn state(self) -> Option<KeyState> {
        match self {
            Self::Accepted => Some(KeyState::Accepted),
            Self::Pending => Some(KeyState::Pending),
            Self::Rejected => Some(KeyState::Rejected),
            Self::Denied => None,
        }
    }
}

impl From<KeyState> for Folder {
    fn from(state: KeyState) -> Self {
        match state {
            KeyState::Accepted => Self::Accepted,
            KeyState::Pending => Self::Pending,
            KeyState::Rejected => Self::Rejected,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// saltgate's own: `keys/<shard>/<folder>/<id>`.
    Hashed,
    /// Salt's, which a master opens itself: `minions/<id>` and so on, as one shard.
    Flat,
}

impl Layout {
    pub fn shard(self, id: &MinionId) -> Shard {
        if self == Self::Hashed { Shard::of(id) } else { Shard(None) }
    }

    pub fn shards(self) -> Vec<Shard> {
        if self == Self::Hashed { Shard::all().collect() } else { vec![Shard(None)] }
    }

    pub fn root(self) -> &'static str {
        if self == Self::Hashed { KEYS } else { "." }
    }
}

/// A part of the store. It is also the unit of locking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shard(Option<u8>);

impl Shard {
    /// An id's shard in the hashed layout: the first byte of its SHA-256.
    pub fn of(id: &MinionId) -> Self {
        Self(Some(Sha256::digest(id.as_str())[0]))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Some).map(Self)
    }

    pub(crate) fn index(self) -> usize {
        self.0.unwrap_or_default().into()
    }

    pub fn path(self) -> String {
        self.0.map_or_else(|| ".".into(), |byte| format!("{KEYS}/{byte:02x}"))
    }

    pub fn folder(self, folder: Folder) -> String {
        match self.0 {
            Some(byte) => format!("{KEYS}/{byte:02x}/{}", folder.name()),
            None => folder.salt_name().into(),
        }
    }

    pub fn file(self, folder: Folder, id: &MinionId) -> String {
        [&self.folder(folder), id.as_str()].join("/")
    }
}
