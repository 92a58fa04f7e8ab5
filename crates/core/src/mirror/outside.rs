//! Changes that other programs have made to the files, until the database has them.
//!
//! A file that goes may be a revocation, one step of a move, or the start of an accident. So it is
//! judged only after a moment, together with the others that went then.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use saltgate_proto::crypto::KeyMark;
use saltgate_proto::id::MinionId;

use super::record::Loss;
use super::{Announcement, Copies, KeyCopy, Marks};
use crate::limits::FixedTable;
use crate::state::Folder;
use crate::store::Verb;

/// How long a file must stay as it is, unless its change is announced.
pub(super) const MOMENT: Duration = Duration::from_millis(750);
/// This many keys that go at once, unannounced, are held back.
const MANY: usize = 10;
/// So are this many, if the master has no accepted key left.
const MANY_IF_ALL: usize = 5;
/// Keys that were judged within this time count as having gone at once.
const AT_ONCE: Duration = Duration::from_secs(1);
/// salt-cloud removes the keys only after it has destroyed all the machines.
const DESTROYED_FOR: Duration = Duration::from_secs(3600);
const DESTROYED_SLOTS: usize = 16_384;

#[derive(Clone, Copy)]
pub(super) struct OutsideChange {
    marks: Marks,
    since: Instant,
    /// Whether an accepted key or a rejection is gone.
    takes_away: bool,
    /// The accepted key that the last change had brought, and that the database never got.
    withdraws: Option<KeyMark>,
    pub is_announced: bool,
    pub is_settled: bool,
}

#[derive(Default)]
pub(super) struct OutsideChanges {
    changes: HashMap<MinionId, OutsideChange>,
    /// Oldest first. One whose id has changed again since is passed over.
    unsettled: VecDeque<(Instant, MinionId)>,
    /// When the latest unannounced losses were judged.
    losses: VecDeque<Instant>,
    destroyed: Option<FixedTable<Instant>>,
}

impl OutsideChanges {
    pub(super) fn get(&self, id: &MinionId) -> Option<OutsideChange> {
        self.changes.get(id).copied()
    }

    pub(super) fn count(&self) -> usize {
        self.changes.len()
    }

    pub(super) fn are_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    pub(super) fn forget(&mut self, id: &MinionId) {
        self.changes.remove(id);
    }

    /// Compares an id's files with what was `agreed`, and says whether they show a new change.
    pub(super) fn note(&mut self, id: &MinionId, files: &Copies, agreed: Marks) -> bool {
        let marks = files.marks();
        let withdraws = self.get(id).and_then(|last| match last.marks[0] {
            own if own == marks[0] => last.withdraws.filter(|_| !last.is_settled),
            own @ Some((Folder::Accepted, mark)) if own != agreed[0] => Some(mark),
            _ => None,
        });
        if marks == agreed && files.outranked.is_empty() && withdraws.is_none() {
            self.forget(id);
            return false;
        }
        let takes_away = match agreed[0] {
            _ if marks[0] == agreed[0] || files.own.as_ref().is_some_and(KeyCopy::is_damaged) => {
                false
            }
            Some((Folder::Accepted, _)) => true,
            Some((Folder::Rejected, _)) => files.own.as_ref().is_none_or(KeyCopy::is_mere_offer),
            _ => false,
        };
        // A denied key must not hold up a revocation, and anyone can change that.
        let known = self.changes.get_mut(id).filter(|known| {
            known.marks == marks || (known.marks[0] == marks[0] && marks[0] != agreed[0])
        });
        if let Some(known) = known {
            known.takes_away = takes_away;
            return std::mem::replace(&mut known.marks, marks) != marks;
        }
        let (since, is_announced, is_settled) = (Instant::now(), false, false);
        let change =
            OutsideChange { marks, since, takes_away, withdraws, is_announced, is_settled };
        self.changes.insert(id.clone(), change);
        self.unsettled.push_back((since, id.clone()));
        true
    }

    /// Settles the id's change if that is what was announced. If so, it gives any loss.
    pub(super) fn announce(&mut self, id: &MinionId, what: Announcement) -> Option<Option<Loss>> {
        let Announcement::Key(verb) = what else {
            let destroyed = self.destroyed.get_or_insert_with(|| FixedTable::new(DESTROYED_SLOTS));
            destroyed.with(id, |when| *when = Some(Instant::now()));
            return None;
        };
        let change = self.changes.get_mut(id)?;
        let done = match change.marks[0] {
            Some((Folder::Accepted, _)) => Verb::Accept,
            Some((Folder::Rejected, _)) => Verb::Reject,
            _ => Verb::Delete,
        };
        (done == verb).then(|| {
            (change.is_announced, change.is_settled) = (true, true);
            let withdrawn = change.withdraws.filter(|_| verb == Verb::Delete).map(Loss::Withdrawn);
            change.takes_away.then(Loss::revoked_now).or(withdrawn)
        })
    }

    /// The ids whose change has settled just now, each with the verdict if it takes a key away.
    /// `is_explained` says that a loss has its verdict already.
    pub(super) fn settle(
        &mut self,
        has_accepted_keys: bool,
        is_explained: impl Fn(&MinionId) -> bool,
    ) -> Vec<(MinionId, Option<Loss>)> {
        let now = Instant::now();
        let due = self.unsettled.partition_point(|(since, _)| now - *since >= MOMENT);
        if due == 0 {
            return Vec::new();
        }
        let is_open = |change: &OutsideChange, since| change.since == since && !change.is_settled;
        let is_destroyed = |id: &MinionId| {
            let when = self.destroyed.as_ref().and_then(|it| it.with(id, |when| *when));
            when.is_some_and(|when| now - when < DESTROYED_FOR)
        };
        let is_unexplained = |(since, id): &&(Instant, MinionId)| {
            self.changes.get(id).is_some_and(|it| is_open(it, *since) && it.takes_away)
                && !is_explained(id)
                && !is_destroyed(id)
        };
        self.losses.retain(|when| now - *when < AT_ONCE);
        let count =
            self.losses.len() + self.unsettled.iter().filter(is_unexplained).take(MANY).count();
        let is_many = count >= if has_accepted_keys { MANY } else { MANY_IF_ALL };
        let mut settled = Vec::new();
        for (since, id) in self.unsettled.drain(..due) {
            let Some(change) = self.changes.get_mut(&id).filter(|it| is_open(it, since)) else {
                continue;
            };
            change.is_settled = true;
            let loss = (change.takes_away && !is_explained(&id)).then(|| {
                if is_destroyed(&id) {
                    return Loss::revoked_now();
                }
                self.losses.push_front(now);
                self.losses.truncate(MANY);
                if is_many { Loss::Held } else { Loss::revoked_now() }
            });
            settled.push((id, loss));
        }
        settled
    }
}
