//! The keys and the history that a command works on.

use std::sync::Arc;

use saltgate_core::audit::Audit;
use saltgate_core::history::History;
use saltgate_core::state::Disk;
use saltgate_core::store::Store;
use saltgate_stock_master::KeyAdmin;

use super::{Location, note};
use crate::daemon::admin::control;
use crate::history::{HistoryFile, HistoryLocation};

/// The minion keys, saltgate's own or a stock master's, and the records that go with them.
pub(super) struct Fleet {
    pub store: Store,
    pub master: Option<KeyAdmin>,
    history: Option<HistoryLocation>,
}

impl Fleet {
    pub(super) fn open(location: &Location) -> anyhow::Result<Self> {
        let deployment = location.resolve()?;
        let store = deployment.open_keys()?;
        let master = deployment.master()?.cloned().map(KeyAdmin::new);
        if master.is_none() {
            return Ok(Self { history: Some(HistoryLocation::with_keys(&store)), store, master });
        }
        match Disk::open_state(&deployment.state_dir()).map(Arc::new) {
            Ok(state) => {
                let store = store.with_audit(Audit::new(Arc::clone(&state)));
                Ok(Self { store, master, history: Some(HistoryLocation::in_folder(state)) })
            }
            // A stock master's keys can be managed where saltgate was never set up.
            Err(error) => {
                note(format!("There is no audit log or history: {error:#}"));
                Ok(Self { store, master, history: None })
            }
        }
    }

    /// The history, with every sign-in that a running daemon has answered so far.
    pub(super) fn history(&self) -> anyhow::Result<Box<dyn History>> {
        let Some(location) = &self.history else { return Ok(empty_history()) };
        location.catch_up(control::flush_history)?;
        location.open()
    }

    /// The same for a command that only looks. It warns of a fault, and gives what can be read.
    pub(super) fn history_at_hand(&self) -> Box<dyn History> {
        self.history().unwrap_or_else(|error| {
            note(format!("warning: {error:#}"));
            self.history.as_ref().and_then(|it| it.open().ok()).unwrap_or_else(empty_history)
        })
    }
}

fn empty_history() -> Box<dyn History> {
    Box::new(HistoryFile::default())
}
