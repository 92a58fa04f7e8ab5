//! The minions whose key is accepted, and that cannot get in all the same.

use std::net::IpAddr;

use saltgate_core::state::Folder;
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use serde::{Deserialize, Serialize};

use super::standing::LOCKING_OUT;
use super::{History, KeyFile};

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
    pub fn find(store: &Store, history: &History) -> anyhow::Result<Self> {
        let suspects = history.ids_with(&LOCKING_OUT)?;
        let (mut keys, mut found) = (Vec::new(), Self::default());
        store.each(&suspects, |store, id| {
            keys.extend(KeyFile::read(store, Folder::Accepted, id)?.map(|key| (id.clone(), key)));
            anyhow::Ok(())
        })?;
        let mut each_key = keys.iter();
        history.each_of(&Vec::from_iter(keys.iter().map(|(id, _)| id)), |attempts| {
            let Some((id, key)) = each_key.next() else { return };
            let known = key.standing(attempts);
            found.count += usize::from(known.is_locked_out);
            if known.is_locked_out && found.minions.len() < NAMED {
                let (address, outcome) = (known.address, known.outcome.unwrap_or_default());
                found.minions.push(LockedOutMinion { id: id.clone(), address, outcome });
            }
        })?;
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
