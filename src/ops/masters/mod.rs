//! A stock master that shares a database with others: its move in, its way back to plain files,
//! and what a command asks of its mirror.

mod merge;
mod moving;

use std::sync::Arc;

use anyhow::Context;
use saltgate_core::mirror::MissingChoice;
use saltgate_core::state::Disk;
use saltgate_core::telemetry::metrics::Metrics;
use saltgate_postgres::masters::MastersDatabase;
use saltgate_proto::id::MinionId;
use saltgate_stock_master::catch_up_once;

pub use merge::{Disagreement, Merged, Side};
pub use moving::{copy_records_out, join_if_nothing_is_new, move_in, move_out};

use crate::daemon::admin::control::{self, CaughtUp};
use crate::deployment::Deployment;

/// Puts the database's changes in this master's key folders: through the daemon, or else here. It
/// tells of the key files that went at once, and makes any `choice` about them.
pub fn catch_up(
    deployment: &Deployment,
    choice: Option<MissingChoice>,
) -> anyhow::Result<CaughtUp> {
    let state = Arc::new(Disk::open_state(&deployment.state_dir())?);
    if let Some(caught_up) = control::catch_up_mirror(&state, choice)? {
        return Ok(caught_up);
    }
    let _claim = state.claim()?;
    Ok(CaughtUp::new(catch_up_alone(deployment, state, choice)?, None))
}

/// The same, for a caller that has claimed the state folder.
fn catch_up_alone(
    deployment: &Deployment,
    state: Arc<Disk>,
    choice: Option<MissingChoice>,
) -> anyhow::Result<Vec<MinionId>> {
    let (master, settings) = deployment.shared_master()?.context("there is no database")?;
    let metrics = Arc::new(Metrics::register(&mut Default::default()));
    let (database, telemetry) = MastersDatabase::open(&settings, state, metrics)?;
    catch_up_once(database, master, &telemetry, choice)
}
