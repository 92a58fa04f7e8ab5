//! The keys and the history that a command works on.

use std::sync::Arc;

use saltgate_core::audit::Audit;
use saltgate_core::history::History;
use saltgate_core::state::{Disk, StoreError};
use saltgate_core::store::Store;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::KeyAdmin;

use super::{Location, note};
use crate::daemon::admin::control;
use crate::deployment::Deployment;
use crate::history::{HistoryFile, HistoryLocation};
use crate::ops::masters;
use crate::ops::rekey::KnownPins;

/// The minion keys, saltgate's own or a stock master's, and the records that go with them.
pub(super) struct Fleet {
    pub store: Store,
    pub master: Option<KeyAdmin>,
    history: Option<HistoryLocation>,
    /// There if `store` is a database, which the master's key folders mirror.
    mirrored: Option<Deployment>,
}

impl Fleet {
    pub(super) fn open(location: &Location) -> anyhow::Result<Self> {
        let deployment = location.resolve()?;
        Self::of(deployment.open_keys()?, deployment)
    }

    /// The same, but a master that cannot reach its database gives its own key folders. The mirror
    /// spreads what is changed there, as it does for `salt-key`.
    pub(super) fn open_even_if_cut_off(deployment: Deployment) -> anyhow::Result<Self> {
        match deployment.open_keys() {
            Err(error) if deployment.shared_master()?.is_some() && error.is::<StoreError>() => {
                note(format!("warning: this works on this master's key folders alone: {error}"));
                let master = deployment.master()?.cloned().map(KeyAdmin::new);
                Ok(Self {
                    store: deployment.open_key_files()?,
                    master,
                    history: None,
                    mirrored: None,
                })
            }
            store => Self::of(store?, deployment),
        }
    }

    fn of(store: Store, deployment: Deployment) -> anyhow::Result<Self> {
        let master = deployment.master()?.cloned().map(KeyAdmin::new);
        if master.is_none() || store.is_shared() {
            let (history, mirrored) = (Some(HistoryLocation::with_keys(&store)), master.is_some());
            return Ok(Self { store, master, history, mirrored: mirrored.then_some(deployment) });
        }
        match Disk::open_state(&deployment.state_dir()).map(Arc::new) {
            Ok(state) => {
                let store = store.with_audit(Audit::new(Arc::clone(&state)));
                Ok(Self {
                    store,
                    master,
                    history: Some(HistoryLocation::in_folder(state)),
                    mirrored: None,
                })
            }
            // A stock master's keys can be managed where saltgate was never set up.
            Err(error) => {
                note(format!("There is no audit log or history: {error:#}"));
                Ok(Self { store, master, history: None, mirrored: None })
            }
        }
    }

    /// During a change of the master key: what is known of the minions' pins.
    pub(super) fn pins(&self) -> Option<KnownPins> {
        let state = match self.store.is_shared() {
            true => self.store.clone(),
            false => Store::in_files(Disk::open_state(self.store.audit()?.disk().path()).ok()?),
        };
        let known = KnownPins::read(&state, self.master.is_some());
        let known = known.inspect_err(|error| note(format!("warning: {error:#}"))).ok()?;
        known.filter(|known| !known.record.is_finished)
    }

    /// Puts the database's changes in force on this host's master, with any rotation.
    pub(super) fn update_mirror(&self) -> anyhow::Result<()> {
        let Some(deployment) = &self.mirrored else { return Ok(()) };
        let lag = masters::catch_up(deployment, None).map(|caught_up| caught_up.lag);
        let lag = lag.unwrap_or_else(|error| Some(format!("{error:#}")));
        let Some(lag) = lag else { return Ok(()) };
        anyhow::bail!(
            "the database has the changes, and this master's key folders may not yet: {}",
            Escaped(lag.as_bytes())
        )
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
