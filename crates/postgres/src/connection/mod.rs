//! Connections to the database, and its schema.

mod connector;
mod handle;
mod remedy;
mod schema;
mod url;

use std::path::PathBuf;

pub use handle::{
    Database, Listener, NO_ANSWER, PATIENCE, ask_task, each_result, in_transaction, no_answer,
};
pub use schema::VERSION;
pub use url::StoreUrl;

/// The environment variable that may hold the password.
pub const PASSWORD_VARIABLE: &str = "SALTGATE_STORE_PASSWORD";

/// Where the database is, and how to get in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatabaseSettings {
    /// The server, the user and the database.
    pub url: StoreUrl,
    pub password_file: Option<PathBuf>,
    /// The authorities that may vouch for the server, in place of the system's.
    pub ca_file: Option<PathBuf>,
}
