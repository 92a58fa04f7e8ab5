//! Where each pending key was first offered from, according to the audit log.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use saltgate_proto::id::MinionId;

use super::{Audit, AuditEvent, KeyEvent, Line, Reader};
use crate::os::clock::{self, Time};
use crate::state::{Folder, StoreError};

/// A line is written a little before its key shows, and nodes' clocks differ. In microseconds.
const SLACK: Time = 60_000_000;

/// The first reading goes through the whole log, and later ones through what is new.
pub struct Origins {
    place: Reader,
    /// When each was stored, and for whom.
    by_id: HashMap<MinionId, (Time, Option<IpAddr>)>,
}

impl Default for Origins {
    fn default() -> Self {
        Self { place: Reader::since(0), by_id: HashMap::new() }
    }
}

impl Origins {
    /// Each of the `pending` ids whose address is known, with the time of its key. It blocks.
    pub fn of(
        &mut self,
        audit: &Audit,
        pending: &BTreeSet<MinionId>,
    ) -> Result<Vec<(IpAddr, Time, MinionId)>, StoreError> {
        let (by_id, now) = (RefCell::new(&mut self.by_id), clock::now());
        // It keeps no line, since a flood leaves very many.
        let note = |line: &Line| {
            if let AuditEvent::Key(KeyEvent { id, to: Some(Folder::Pending), .. }) = &line.event
                && (pending.contains(id) || line.micros() > now - SLACK)
            {
                let (origin, mut by_id) = ((line.micros(), line.actor.address), by_id.borrow_mut());
                let latest = by_id.entry(id.clone()).or_insert(origin);
                *latest = origin.max(*latest);
            }
            false
        };
        audit.log().read(&mut self.place, &note)?;
        self.by_id.retain(|id, (time, _)| pending.contains(id) || *time > now - SLACK);
        let known = self.by_id.iter().filter(|(id, _)| pending.contains(id));
        Ok(known
            .filter_map(|(id, (time, address))| Some(((*address)?, *time, id.clone())))
            .collect())
    }
}
