//! The setting `store`: where saltgate's own keys are.

use std::sync::Arc;

use saltgate_core::sign_in::{Auth, HostRule, KeyLocation, StateFolder, TestHooks};
use saltgate_core::telemetry::metrics::Metrics;
#[cfg(feature = "postgres")]
pub use saltgate_postgres::{DatabaseSettings, StoreUrl};

use super::Config;

impl Config {
    /// Starts sign-ins with saltgate's own keys. A `host_rule` helps decide which are accepted.
    pub fn start_auth(
        &self,
        host_rule: Option<HostRule>,
        metrics: Arc<Metrics>,
        hooks: TestHooks,
    ) -> anyhow::Result<Arc<Auth>> {
        Auth::start(&*self.key_location(), &self.auth(), (self.rules(), host_rule), metrics, hooks)
    }

    /// The database, or else the state folder.
    pub fn key_location(&self) -> Box<dyn KeyLocation> {
        #[cfg(feature = "postgres")]
        if let Some(database) = self.database() {
            return Box::new(database);
        }
        Box::new(StateFolder)
    }

    /// The database that holds the state, unless files do.
    #[cfg(feature = "postgres")]
    pub fn database(&self) -> Option<DatabaseSettings> {
        self.store.clone().map(|url| DatabaseSettings {
            url,
            password_file: self.store_password_file.clone(),
            ca_file: self.store_ca_file.clone(),
        })
    }
}

/// This build has no driver, so no text is a usable URL.
#[cfg(not(feature = "postgres"))]
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum StoreUrl {}

#[cfg(not(feature = "postgres"))]
impl TryFrom<String> for StoreUrl {
    type Error = &'static str;

    fn try_from(_: String) -> Result<Self, Self::Error> {
        Err("store: this saltgate was built without the feature `postgres`")
    }
}
