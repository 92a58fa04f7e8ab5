//! The paths that a backup can hold, and the size of each. No other is written or unpacked.

use saltgate_core::audit::{GENERATIONS, Stream};
use saltgate_core::secrets::master_files::{self, MAX_FILE_BYTES};
use saltgate_core::state::{
    AUDIT, AUTOSIGN_STUBS, Disk, FORMAT_FILE, Folder, Layout, REKEY_RECORD, REVOKED, TOKENS,
};
use saltgate_core::tokens::TokenName;
use saltgate_proto::crypto::MAX_KEY_FILE_BYTES;
use saltgate_proto::id::MinionId;

use crate::daemon::admin::control::SOCKET;
use crate::history::DATABASE;
use crate::ops::state_files::{RECORDS, is_saltgates};

const SMALL: u64 = MAX_FILE_BYTES as u64;
const LARGE: u64 = 2 << 30;

/// Where a file belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// saltgate's state folder.
    State,
    /// A stock master's key folder.
    Pki,
}

impl Part {
    pub(super) const ALL: [Self; 2] = [Self::State, Self::Pki];

    /// What its members' names start with.
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::State => "state/",
            Self::Pki => "pki/",
        }
    }

    pub(super) fn layout(self) -> Layout {
        match self {
            Self::State => Layout::Hashed,
            Self::Pki => Layout::Flat,
        }
    }

    /// The largest file that this part can have at `path`, if it can have one.
    pub(super) fn limit(self, path: &str) -> Option<u64> {
        let steps: Vec<_> = path.split('/').collect();
        let ids = steps.iter().map(|step| MinionId::stored(step.as_bytes()).ok());
        let id = ids.collect::<Option<Vec<_>>>()?.pop()?;
        let is_key = |folder| self.layout().shard(&id).file(folder, &id) == path;
        match (self, &steps[..]) {
            _ if Folder::ALL.into_iter().any(is_key) => Some(MAX_KEY_FILE_BYTES as u64),
            (_, [AUTOSIGN_STUBS, _]) => Some(0),
            (Self::Pki, [name]) if !name.starts_with('.') && !is_key_folder(name) => Some(SMALL),
            (Self::Pki, _) => None,
            (_, [FORMAT_FILE]) => Some(SMALL),
            (_, [name]) if master_files::FILES.contains(name) => Some(SMALL),
            (_, [REKEY_RECORD]) => Some(2 * SMALL),
            (_, [name]) if RECORDS.contains(name) => Some(LARGE),
            (_, [REVOKED, key]) => hex::decode(key).is_ok().then_some(0),
            (_, [TOKENS, token, _]) => TokenName::parse(token.as_bytes()).map(|_| SMALL),
            (_, [AUDIT, _]) => audit_paths().any(|known| known == path).then_some(LARGE),
            _ => (path == DATABASE).then_some(LARGE),
        }
    }

    /// Whether an entry at the top of `disk` is neither saltgate's nor the master's.
    pub(super) fn is_foreign(self, disk: &Disk, name: &[u8]) -> bool {
        let Ok(name) = str::from_utf8(name) else { return true };
        match self {
            Self::Pki if name.starts_with(".saltgate-") || is_key_folder(name) => false,
            Self::Pki => self.limit(name).is_none() || disk.short_path(name).is_dir(),
            Self::State => self.limit(name).is_none() && !is_saltgates(name) && name != SOCKET,
        }
    }
}

/// Whether this is one of the folders in a stock master's key folder that hold ids.
fn is_key_folder(name: &str) -> bool {
    name == AUTOSIGN_STUBS || Folder::ALL.map(Folder::salt_name).contains(&name)
}

/// The files of an audit log, the oldest of each stream first.
pub(super) fn audit_paths() -> impl Iterator<Item = String> {
    Stream::ALL.into_iter().flat_map(|it| (0..GENERATIONS).rev().map(move |older| it.path(older)))
}
