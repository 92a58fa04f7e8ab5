//! How a group of changes is made known: in the audit log, and to the running node.
//!
//! A line is written just before its change, so a killed process leaves no change without one.

use saltgate_proto::id::MinionId;

use crate::audit::{Actor, AuditBatch, AuditEvent, By, KeyEvent};
use crate::state::{Folder, Layout, RotationRequest, StoreError};
use crate::store::{Action, Change, Revocations, Revoking, Store};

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
        let is_change = !matches!(change.action, Action::Confirm(_));
        let Some(batch) = self.batch.as_mut().filter(|_| is_change) else { return Ok(()) };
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

/// Tells the running node which keys are revoked. It is begun before the changes are made, so that
/// a kill or a panic half-way still brings the rotation.
pub(super) enum Notice<'a> {
    /// The node is in this process. If that is killed, the next start makes a new publish key.
    InMemory { node: &'a Revocations, _under_way: Option<Revoking<'a>> },
    /// The node is another process, and reads the request file in the state folder.
    InFile(RotationRequest),
}

impl<'a> Notice<'a> {
    /// `owes` says of each change whether it calls for a rotation.
    ///
    /// Gives `None` if there is nothing to tell, or no way to. The changes go ahead all the same.
    pub(super) fn begin(store: &'a Store, changes: &[Change], owes: &[bool]) -> Option<Self> {
        // Salt's own tools tell nobody, so in Salt's folders the revoker finds every change itself.
        let audit = store.audit().filter(|_| store.disk().layout() == Layout::Hashed)?;
        let request = match &store.node {
            Some(node) => {
                let revokes =
                    changes.iter().zip(owes).any(|(it, owes)| *owes && it.action.revokes());
                let _under_way = revokes.then(|| node.begin());
                return Some(Self::InMemory { node, _under_way });
            }
            None if !owes.contains(&true) => return None,
            None if store.rotates => store.disk().request_rotation(),
            None => store.disk().tell_without_rotation(),
        };
        let note = |error| audit.note_unfinished("the daemon was not told; restart it", error);
        request.map(Self::InFile).map_err(note).ok()
    }

    /// Names each id that has lost its accepted key.
    pub(super) fn end(self, lost: &[&MinionId], owes_rotation: bool) {
        match &self {
            Self::InMemory { node, .. } => node.keys_lost(lost.iter().copied(), owes_rotation),
            Self::InFile(request) => lost.iter().for_each(|id| request.name(id)),
        }
    }
}
