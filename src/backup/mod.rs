//! One file that holds all state: taking it while a daemon serves, and putting it back.

mod archive;
mod members;
mod reconcile;
mod restore;
mod swap;
mod take;

pub use restore::{Restore, Review};
pub use take::take;

use std::path::Path;

use crate::database::DatabaseSettings;
use crate::salt::settings::MasterSettings;
use crate::secrets::master_files::MasterKeySettings;

/// Where the state is.
pub struct Site<'a> {
    pub state_dir: &'a Path,
    /// The stock master whose keys saltgate works on, if it stands before one.
    pub master: Option<&'a MasterSettings>,
    /// The database, if the state folder is a node's.
    pub database: Option<&'a DatabaseSettings>,
    pub master_key: &'a MasterKeySettings,
}
