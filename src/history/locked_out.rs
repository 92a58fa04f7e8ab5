//! The minions whose key is accepted, and that cannot get in all the same.

use std::net::IpAddr;

use saltgate_core::history::History;
use saltgate_core::state::Folder;
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use serde::{Deserialize, Serialize};

use super::key_file::{KeyFile, LOCKING_OUT, map_attempts};

const NAMED: usize = 20;

/// How many there are, and the first few by id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LockedOut {
    pub count: usize,
    pub minions: Vec<LockedOutMinion>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockedOutMinion {
    pub id: MinionId,
    pub address: Option<IpAddr>,
    /// Of its latest sign-in.
    pub outcome: String,
}

impl LockedOut {
    /// It opens only the key files of ids that have had such a failure.
    pub fn find(store: &Store, history: &dyn History) -> anyhow::Result<Self> {
        let suspects = history.ids_with(&LOCKING_OUT)?;
        let (mut keys, mut found) = (Vec::new(), Self::default());
        store.each(&suspects, |store, id| {
            keys.extend(KeyFile::read(store, Folder::Accepted, id)?.map(|key| (id.clone(), key)));
            anyhow::Ok(())
        })?;
        let summaries = map_attempts(history, &keys, KeyFile::summary)?;
        for ((id, _), known) in keys.into_iter().zip(summaries).filter(|(_, it)| it.is_locked_out) {
            found.count += 1;
            if found.minions.len() < NAMED {
                let (address, outcome) = (known.address, known.outcome.unwrap_or_default());
                found.minions.push(LockedOutMinion { id, address, outcome });
            }
        }
        Ok(found)
    }
}

impl std::fmt::Display for LockedOutMinion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let why = match Outcome::ALL.into_iter().find(|it| it.name() == self.outcome) {
            Some(Outcome::BadToken) => "it knows another master key",
            Some(Outcome::TooOld) => "its protocol version is too old",
            _ => "its sign-in is refused",
        };
        write!(f, "{}: {why}", self.id)
    }
}
