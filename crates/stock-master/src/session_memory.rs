//! The session keys that a master's workers may hold, in case their files are removed.
//!
//! Before 3007.15 and 3008.3, a worker keeps a key for `publish_session` and never looks at the
//! file again. It would refuse a new key. This lasts for one run of the master, as its workers do.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use saltgate_proto::crypto::KeyString;
use saltgate_proto::id::MinionId;

const MAX_SESSIONS: usize = 250_000;

/// Each id's latest key, and the time of its file.
pub struct SessionMemory {
    sessions: Mutex<HashMap<MinionId, (KeyString, SystemTime)>>,
    lifetime: Duration,
}

impl SessionMemory {
    /// For a master whose `publish_session` is `lifetime`.
    pub fn new(lifetime: Duration) -> Self {
        Self { sessions: Mutex::default(), lifetime }
    }

    pub(super) fn note(&self, id: &MinionId, key: &KeyString, written: SystemTime) {
        let mut sessions = self.sessions.lock();
        let has_room = sessions.len() < MAX_SESSIONS;
        match sessions.get_mut(id) {
            Some(known) if known.1 == written && known.0.expose() == key.expose() => {}
            Some(known) => *known = (key.clone(), written),
            None if has_room => drop(sessions.insert(id.clone(), (key.clone(), written))),
            None => {}
        }
    }

    /// The id's key, unless it has expired.
    pub(super) fn get(&self, id: &MinionId) -> Option<(KeyString, SystemTime)> {
        self.sessions.lock().get(id).filter(|(_, written)| self.is_live(*written)).cloned()
    }

    fn is_live(&self, written: SystemTime) -> bool {
        written.elapsed().unwrap_or_default() <= self.lifetime
    }
}
