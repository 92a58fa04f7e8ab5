//! The policy hook, and its `[hook]` table. Only the daemon calls it.

#[cfg(feature = "server")]
pub mod call;
#[cfg(feature = "server")]
mod http;
#[cfg(feature = "server")]
mod program;

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

/// Whom to ask about new keys. `config/saltgate.toml` describes each setting.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HookSettings {
    pub program: Option<PathBuf>,
    pub arguments: Vec<String>,
    pub url: Option<Url>,
    pub ca_certs: Option<PathBuf>,
    pub bearer_file: Option<PathBuf>,
    pub timeout_ms: u64,
    pub concurrency: usize,
}

/// Its query may hold a password, so it is never shown.
#[derive(Clone, PartialEq, Eq, Deserialize)]
pub struct Url(pub(super) String);

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Url")
    }
}

impl Default for HookSettings {
    fn default() -> Self {
        Self {
            program: None,
            arguments: Vec::new(),
            url: None,
            ca_certs: None,
            bearer_file: None,
            timeout_ms: 2000,
            concurrency: 8,
        }
    }
}
