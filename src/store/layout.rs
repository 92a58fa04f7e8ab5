//! Where each key file lives: `keys/<shard>/<folder>/<id>`.

use sha2::{Digest, Sha256};

use crate::id::MinionId;
use crate::policy::KeyState;

/// The folder that holds the shards.
pub const KEYS: &str = "keys";
/// How many shards there are: one for each first byte of a hash.
pub(super) const SHARDS: usize = 256;

/// One of the four places where an id can have a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Folder {
    /// Keys that sign in.
    Accepted,
    /// Keys that wait for an operator.
    Pending,
    /// Keys that are refused.
    Rejected,
    /// The latest other key offered for an id. A side record, never consulted.
    Denied,
}

impl Folder {
    /// Every folder.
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

    /// The state of a key in this folder.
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

/// The part of the store that an id falls in. It is also the unit of locking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shard(u8);

impl Shard {
    /// The first byte of the id's SHA-256.
    pub fn of(id: &MinionId) -> Self {
        Self(Sha256::digest(id.as_str())[0])
    }

    /// Every shard.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Self)
    }

    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    /// The shard's own folder.
    pub fn path(self) -> String {
        format!("{KEYS}/{:02x}", self.0)
    }

    /// One of its four folders.
    pub fn folder(self, folder: Folder) -> String {
        format!("{KEYS}/{:02x}/{}", self.0, folder.name())
    }

    /// The file of an id in this shard.
    pub fn file(self, folder: Folder, id: &MinionId) -> String {
        let mut shard = [0; 2];
        let _ = hex::encode_to_slice([self.0], &mut shard);
        let shard = str::from_utf8(&shard).unwrap_or_default();
        [KEYS, shard, folder.name(), id.as_str()].join("/")
    }
}
