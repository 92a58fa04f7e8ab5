//! What a host does while `saltgate rekey` changes the master's key.

use std::fmt;

use saltgate_core::rekey::{MINIONS_PER_JOB, PinJob, Record};

use super::{Error, Gate, MinionId};

/// A change of the master's key that is under way.
///
/// The gate answers each minion under the key that it pins, and signs its pillar with that key.
/// The host has the pins swapped, by publishing [`KeyChange::jobs`] until no minion is left.
pub struct KeyChange {
    record: Record,
    left: Vec<MinionId>,
}

impl Gate {
    /// The change that `saltgate rekey` has started or aborted, and not finished.
    pub async fn key_change(&self) -> Result<Option<KeyChange>, Error> {
        self.blocking(|auth| {
            let keys = auth.master_keys();
            let Some((record, _)) = keys.current().change.clone() else { return Ok(None) };
            let progress = keys.rekeying.progress(&record, auth.store());
            let left = progress.map_err(Error::unavailable)?.left;
            Ok(Some(KeyChange {
                record,
                left: left.into_iter().map(|(id, _)| MinionId(id)).collect(),
            }))
        })
        .await
    }
}

impl KeyChange {
    /// The key that minions should pin, as PEM. After an abort it is the old one.
    pub fn public_key(&self) -> &str {
        &self.record.half(self.record.wanted).pub_key
    }

    /// The accepted minions that have not signed in under that key. This is a hint: anyone who
    /// knows a minion's id and public key can sign in under either.
    pub fn minions_left(&self) -> &[MinionId] {
        &self.left
    }

    /// Jobs for [`Gate::publication`] that swap the pins of those minions, 200 in each. `jid` names
    /// each job.
    ///
    /// A minion with `master_finger`, `syndic_finger` or `sign_pub_messages` keeps its pin, and
    /// returns those names in `settings`. The others fetch pillar, and so sign in again.
    pub fn jobs<'a>(
        &'a self,
        mut jid: impl FnMut() -> String + 'a,
    ) -> impl Iterator<Item = Vec<u8>> + 'a {
        self.left.chunks(MINIONS_PER_JOB).map(move |group| {
            let minions = &Vec::from_iter(group.iter().map(|id| id.0.clone()));
            PinJob { jid: &jid(), minions, change: Some(&self.record), fetches_pillar: true }
                .packed(&[])
        })
    }
}

impl fmt::Debug for KeyChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyChange").field("minions_left", &self.left.len()).finish_non_exhaustive()
    }
}
