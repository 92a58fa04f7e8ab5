//! The audit log's part in a group of changes.
//!
//! A line is written just before its change, so a killed process leaves no change without one.

use crate::audit::{Actor, AuditBatch, AuditEvent, By, KeyEvent};
use crate::state::{Folder, StoreError};
use crate::store::{Action, Change, Store};

pub(super) struct Recording<'a> {
    store: &'a Store,
    batch: Option<AuditBatch<'a>>,
    /// Each line so far, with the place of its change in the group.
    written: Vec<(usize, &'a Actor, KeyEvent)>,
}

impl<'a> Recording<'a> {
    pub(super) fn new(store: &'a Store) -> Self {
        Self { store, batch: store.audit().map(|audit| audit.batch()), written: Vec::new() }
    }

    /// An error means that the change must not be made.
    pub(super) fn write(
        &mut self,
        place: usize,
        change: &Change,
        actor: &'a Actor,
    ) -> Result<(), StoreError> {
        let Some(batch) =
            self.batch.as_mut().filter(|_| !matches!(change.action, Action::Confirm(_)))
        else {
            return Ok(());
        };
        let old =
            change.action.source().and_then(|old| self.store.read(old.folder, &change.id).ok()?);
        let event = KeyEvent::of(change, old.as_ref().map(|(_, text)| text.as_slice()));
        let written = batch.write(actor, AuditEvent::Key(event.clone()));
        let must_go_on = is_urgent(actor, &event);
        self.written.extend(written.is_ok().then_some((place, actor, event)));
        self.excuse(written, must_go_on)
    }

    /// An error means that the changes must be taken back.
    pub(super) fn sync(&mut self) -> Result<(), StoreError> {
        let synced = self.batch.as_mut().map_or(Ok(()), AuditBatch::sync);
        self.excuse(synced, self.written.iter().all(|(_, actor, event)| is_urgent(actor, event)))
    }

    /// Adds a line for each change that has one and does not stand, if the disk still allows.
    pub(super) fn correct(self, stands: &[bool]) {
        let Some(mut batch) = self.batch else { return };
        for (_, actor, event) in self.written.into_iter().filter(|(place, ..)| !stands[*place]) {
            let _ = batch.write(actor, AuditEvent::KeyUndone(event));
        }
        let _ = batch.sync();
    }

    fn excuse(&self, result: Result<(), StoreError>, excused: bool) -> Result<(), StoreError> {
        match (result, self.store.audit()) {
            (Err(error), Some(audit)) if excused => audit.note_unrecorded(error),
            (result, _) => result?,
        }
        Ok(())
    }
}

/// A full disk must not keep an operator from shutting a minion out.
fn is_urgent(actor: &Actor, event: &KeyEvent) -> bool {
    actor.by == By::User && matches!(event.to, None | Some(Folder::Rejected))
}
