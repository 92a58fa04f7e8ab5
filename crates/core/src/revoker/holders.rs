//! Which keys may know the publish key, kept from one run to the next.
//!
//! The file is a line that names the format, and then a [`KeyMark`] for each key, in order.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use saltgate_proto::crypto::KeyMark;
use saltgate_proto::id::MinionId;

use crate::state::{Disk, KEY_RECORD, StoreError};

const FORMAT: &[u8] = b"saltgate accepted keys 1\n";
/// Room for eight million keys.
const MAX_BYTES: usize = 128 * 1024 * 1024;

/// Stands for keys that were never read. No key has it, so it never comes back.
pub(crate) const UNKNOWN: KeyMark = [0; 16];

/// When the first and the latest key went, of those that no rotation has followed.
#[derive(Clone, Copy)]
pub struct Owed {
    pub first: Instant,
    pub latest: Instant,
    /// No tool on this host is about to ask for the rotation itself.
    pub is_urgent: bool,
}

pub(crate) struct Holders {
    /// Each accepted key. Salt renames files into place, so names alone mislead.
    pub accepted: HashMap<MinionId, KeyMark>,
    /// The keys that went away and have not come back, of those that no rotation has followed.
    gone: HashSet<KeyMark>,
    pub owed: Option<Owed>,
}

impl Holders {
    /// Each key of the last run counts as gone until it is seen again.
    pub(crate) fn load(state: &Disk) -> Self {
        let (gone, now) = (load(state), Instant::now());
        let owed = (!gone.is_empty()).then_some(Owed { first: now, latest: now, is_urgent: false });
        Self { accepted: HashMap::new(), gone, owed }
    }

    /// Notes the keys that have left an id, and those that were found under one.
    pub(crate) fn update(&mut self, left: HashSet<KeyMark>, found: &HashSet<KeyMark>) {
        if !left.is_subset(found) {
            let now = Instant::now();
            let first = self.owed.map_or(now, |it| it.first);
            self.owed = Some(Owed { first, latest: now, is_urgent: false });
        }
        self.gone.extend(left);
        self.gone.retain(|key| !found.contains(key));
        self.owed = self.owed.filter(|_| !self.gone.is_empty());
    }

    pub(crate) fn gone(&self) -> impl Iterator<Item = KeyMark> {
        self.gone.iter().copied()
    }

    /// Notes that a rotation has been asked for.
    pub(crate) fn settle(&mut self) {
        (self.gone, self.owed) = Default::default();
    }

    pub(crate) fn save(&self, state: &Disk) -> Result<(), StoreError> {
        let mut marks = Vec::from_iter(self.accepted.values().copied().chain(self.gone()));
        marks.sort_unstable();
        state.replace_file(KEY_RECORD, &[FORMAT, marks.as_flattened()].concat())
    }
}

/// What the last run left. A record that cannot be read may have held anything.
fn load(state: &Disk) -> HashSet<KeyMark> {
    let parse = |bytes: &[u8]| {
        let (marks, rest) = bytes.strip_prefix(FORMAT)?.as_chunks();
        rest.is_empty().then(|| marks.iter().copied().collect())
    };
    let marks = match state.read(KEY_RECORD, MAX_BYTES) {
        Ok(None) => Some(HashSet::new()),
        Ok(Some(file)) => parse(&file.bytes),
        Err(_) => None,
    };
    marks.unwrap_or_else(|| {
        tracing::warn!("{KEY_RECORD} cannot be read, so a key may have been removed meanwhile");
        [UNKNOWN].into()
    })
}
