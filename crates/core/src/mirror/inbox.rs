//! What the database, the master's event bus and sign-ins tell the mirror.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use saltgate_proto::id::MinionId;
use tokio::sync::oneshot;

use crate::state::StoreError;
use crate::store::Verb;

/// The most of each kind that wait between two rounds.
const CAPACITY: usize = 65_536;

/// What one of Salt's own tools says that it has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announcement {
    /// A `salt/key` event, which follows the change of the file.
    Key(Verb),
    /// salt-cloud has destroyed the machine, and is going to remove its key.
    Destroyed,
}

/// A sign-in that waits until its id's files agree with the database.
pub(super) type Question = (MinionId, oneshot::Sender<Result<(), StoreError>>);

#[derive(Default)]
pub struct MirrorInbox {
    mail: Mutex<Mail>,
    arrived: Condvar,
}

#[derive(Default)]
pub(super) struct Mail {
    pub changed: Vec<MinionId>,
    pub has_missed_changes: bool,
    pub announced: Vec<(MinionId, Announcement)>,
    pub questions: Vec<Question>,
    is_new: bool,
}

impl MirrorInbox {
    /// The rows of `id` have changed.
    pub fn changed(&self, id: MinionId) {
        self.post(|mail| match mail.changed.len() < CAPACITY {
            true => mail.changed.push(id),
            false => mail.has_missed_changes = true,
        });
    }

    /// Any row may have changed.
    pub fn missed_changes(&self) {
        self.post(|mail| mail.has_missed_changes = true);
    }

    pub fn announced(&self, id: MinionId, what: Announcement) {
        self.post(|mail| {
            let has_room = mail.announced.len() < CAPACITY;
            mail.announced.extend(has_room.then_some((id, what)));
        });
    }

    /// A question for which there is no room is dropped.
    pub(super) fn ask(&self, question: Question) {
        self.post(|mail| {
            let has_room = mail.questions.len() < CAPACITY;
            mail.questions.extend(has_room.then_some(question));
        });
    }

    pub(super) fn post(&self, add: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail.lock();
        add(&mut mail);
        mail.is_new = true;
        self.arrived.notify_all();
    }

    /// Waits until there is mail, but no longer than `longest`.
    pub(super) fn wait(&self, longest: Duration) {
        self.arrived.wait_while_for(&mut self.mail.lock(), |mail| !mail.is_new, longest);
    }

    pub(super) fn take(&self) -> Mail {
        std::mem::take(&mut self.mail.lock())
    }
}
