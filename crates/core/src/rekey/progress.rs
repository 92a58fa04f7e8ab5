//! How far a change has come.

use saltgate_proto::id::MinionId;

use super::{Pin, Record, Side};

#[derive(Default)]
pub struct Progress {
    pub on_old: usize,
    pub on_new: usize,
    pub unknown: usize,
    /// The accepted minions that are not known to pin the wanted key, or still lack their pillar.
    pub left: Vec<(MinionId, Pin)>,
}

impl Pin {
    /// The key that its minion counts for. With `needs_proof`, a sign-in moves no minion.
    pub fn counts_for(&self, record: &Record, needs_proof: bool) -> Option<Side> {
        let is_sure = !needs_proof || self.proven_at == Some(record.serial);
        self.key.filter(|&side| side != record.wanted || is_sure)
    }
}

impl Progress {
    pub fn of<'a>(
        record: &Record,
        accepted: impl IntoIterator<Item = &'a MinionId>,
        pin_of: impl Fn(&MinionId) -> Option<Pin>,
        needs_proof: bool,
    ) -> Self {
        let mut progress = Self::default();
        for id in accepted {
            let pin = pin_of(id).unwrap_or_default();
            let side = pin.counts_for(record, needs_proof);
            *match side {
                Some(Side::Old) => &mut progress.on_old,
                Some(Side::New) => &mut progress.on_new,
                None => &mut progress.unknown,
            } += 1;
            if side != Some(record.wanted) || pin.lacks_pillar {
                progress.left.push((id.clone(), pin));
            }
        }
        progress
    }

    pub fn total(&self) -> usize {
        self.on_old + self.on_new + self.unknown
    }
}
