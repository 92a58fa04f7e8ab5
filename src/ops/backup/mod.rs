//! One file that holds all state: taking it while a daemon serves, and mending the state from it.

mod archive;
mod audit_log;
mod encryption;
mod keys;
mod later_changes;
mod master;
mod members;
mod plan;
mod records;
mod restore;
mod review;
mod signing;
mod stale_store;
mod swap;
mod take;
mod tokens;

use std::path::Path;

use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::sign_in::KeyLocation;
use saltgate_stock_master::settings::MasterSettings;

pub use keys::{FleetMatch, KeptOut, KeptOutReason};
pub use restore::{Request, Restore};
pub use review::Review;
pub use signing::SIGNING_KEY;
pub use take::take;

/// Where the state is.
pub struct Site<'a> {
    pub state_dir: &'a Path,
    /// The stock master whose keys saltgate works on, if it is in front of one.
    pub master: Option<&'a MasterSettings>,
    /// The folder of that master's settings.
    pub salt_config: Option<&'a Path>,
    /// The database, if the state folder is a node's.
    pub location: &'a dyn KeyLocation,
    /// Whether that is a database.
    pub has_database: bool,
    pub master_key: &'a MasterKeySettings,
    /// Whether a revocation in the database calls for a new publish key.
    pub rotates: bool,
}
