//! Recording the history of sign-ins, and what the commands conclude from it.

mod diagnosis;
mod key_file;
mod recorder;
mod sightings_export;
mod similar;
mod sqlite;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use saltgate_core::history::{History, HistoryWriter};
use saltgate_core::state::Disk;
use saltgate_core::store::Store;
use saltgate_postgres::history::{self as tables, HistoryTables};
use saltgate_postgres::{Database, InDatabase};
use tokio::sync::watch::Receiver;

pub use diagnosis::{Diagnosis, diagnose};
pub use key_file::{KeyFile, LockedOut, MinionSummary, key_files, map_attempts};
pub use recorder::Recorder;
pub use sightings_export::SightingsExport;
pub use similar::similar_ids;
pub use sqlite::{DATABASE, HISTORY, HistoryFile, check_copy, copy_in, copy_out, copy_to};

/// Where an installation's history is. Nothing is opened yet.
#[derive(Clone)]
pub struct HistoryLocation {
    state: Arc<Disk>,
    database: Option<Arc<Database>>,
}

impl HistoryLocation {
    /// For saltgate's own keys, or a shared database. The history is where the keys are.
    pub fn with_keys(store: &Store) -> Self {
        Self { state: store.shared_disk(), database: store.database().cloned() }
    }

    /// For the state folder in front of a stock master.
    pub fn in_folder(state: Arc<Disk>) -> Self {
        Self { state, database: None }
    }

    pub fn open(&self) -> anyhow::Result<Box<dyn History>> {
        Ok(match self.database.clone() {
            Some(database) => Box::new(HistoryTables(database)),
            None => Box::new(HistoryFile::open(&self.state)?),
        })
    }

    /// Waits until it holds every sign-in so far. `flush` has this host's daemon write its own.
    pub fn catch_up(&self, flush: fn(&Disk) -> anyhow::Result<()>) -> anyhow::Result<()> {
        match &self.database {
            // Here `flush` only shortens the wait. The database tells whether it worked.
            Some(database) => tables::wait_for_nodes(database, || drop(flush(&self.state)))
                .context("the history is not up to date"),
            None => flush(&self.state).context("the daemon's history is not up to date"),
        }
    }

    /// `deadline` is set when the daemon stops, and ends any wait for a database.
    fn writer(&self, deadline: Receiver<Option<Instant>>) -> Box<dyn HistoryWriter> {
        match self.database.clone() {
            Some(database) => Box::new(tables::Writer::new(database, deadline)),
            None => Box::new(sqlite::Writer::new(Arc::clone(&self.state))),
        }
    }
}
