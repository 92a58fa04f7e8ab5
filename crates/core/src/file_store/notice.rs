//! How the running node hears of the keys that a group of changes revokes.

use crate::state::{Layout, RotationRequest};
use crate::store::{Change, Revocations, Revoking, Store};

/// Begun before the changes are made, so that a kill or a panic half-way still brings the rotation.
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

    /// Names each change that took an accepted key away, and whether it owes a rotation.
    pub(super) fn end(self, revoked: &[(&Change, bool)]) {
        let ids = revoked.iter().map(|(change, _)| &change.id);
        match &self {
            Self::InMemory { node, .. } => {
                node.keys_lost(ids, revoked.iter().any(|(_, owes)| *owes));
            }
            Self::InFile(request) => ids.for_each(|id| request.name(id)),
        }
    }
}
