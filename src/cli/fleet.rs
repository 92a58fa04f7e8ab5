//! The keys and the history that a command works on.

use saltgate_core::audit::Audit;
use saltgate_core::state::Disk;
use saltgate_core::store::Store;
use saltgate_stock_master::KeyAdmin;

use super::{Location, note};
use crate::daemon::admin::control;
use crate::history::History;

/// The minion keys, saltgate's own or a stock master's, and the record that goes with them.
pub(super) struct Fleet {
    pub store: Store,
    pub master: Option<KeyAdmin>,
}

impl Fleet {
    pub(super) fn open(location: &Location) -> anyhow::Result<Self> {
        let deployment = location.resolve()?;
        let store = deployment.open_keys()?;
        let Some(master) = deployment.master()?.cloned().map(KeyAdmin::new) else {
            return Ok(Self { store, master: None });
        };
        let state = Disk::open_state(&deployment.state_dir());
        let store = match state {
            Ok(state) => store.with_audit(Audit::new(state)),
            // A stock master's keys can be managed where saltgate was never set up.
            Err(error) => {
                note(format_args!("There is no audit log or history: {error:#}"));
                store
            }
        };
        Ok(Self { store, master: Some(master) })
    }

    /// The history, with every sign-in that a running daemon has answered so far.
    pub(super) fn history(&self) -> anyhow::Result<History> {
        let Some(audit) = self.store.audit() else { return Ok(History::default()) };
        History::catch_up(audit, control::flush_history)?;
        History::beside(audit)
    }

    /// The same for a command that only looks, which says what is wrong and makes do.
    pub(super) fn history_at_hand(&self) -> History {
        self.history().unwrap_or_else(|error| {
            note(format_args!("warning: {error:#}"));
            self.store.audit().and_then(|audit| History::beside(audit).ok()).unwrap_or_default()
        })
    }
}
