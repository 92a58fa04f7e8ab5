//! The PostgreSQL database that several nodes share. Each part keeps its own queries.

#[cfg(feature = "postgres")]
mod connector;
#[cfg(feature = "postgres")]
mod documents;
#[cfg(feature = "postgres")]
mod handle;
#[cfg(feature = "postgres")]
mod remedy;
#[cfg(feature = "postgres")]
mod schema;
mod url;

use std::path::PathBuf;

#[cfg(feature = "postgres")]
pub use handle::{Database, Listener, PATIENCE};
#[cfg(feature = "postgres")]
pub use schema::VERSION;
pub use url::StoreUrl;

/// The environment variable that may hold the password.
pub const PASSWORD_VARIABLE: &str = "SALTGATE_STORE_PASSWORD";

/// Where the database is, and how to get in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatabaseSettings {
    /// The server, the user and the database.
    pub url: StoreUrl,
    /// Holds the password.
    pub password_file: Option<PathBuf>,
    /// The authorities that may vouch for the server, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

/// This build has no driver, so there is never one.
#[cfg(not(feature = "postgres"))]
pub enum Database {}

#[cfg(not(feature = "postgres"))]
impl Database {
    /// Always fails.
    pub fn open(_: &DatabaseSettings) -> anyhow::Result<std::sync::Arc<Self>> {
        anyhow::bail!("store: this saltgate was built without the feature `postgres`")
    }

    /// Always fails.
    pub fn open_existing(settings: &DatabaseSettings) -> anyhow::Result<std::sync::Arc<Self>> {
        Self::open(settings)
    }

    /// Cannot be called.
    pub fn url(&self) -> &StoreUrl {
        match *self {}
    }

    /// Cannot be called.
    pub fn identity(&self) -> &str {
        match *self {}
    }
}
