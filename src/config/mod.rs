//! saltgate's TOML file, and the settings that it gives each part.

#[cfg(feature = "server")]
mod daemon;
#[cfg(feature = "server")]
mod file;
mod parse;
#[cfg(feature = "server")]
pub mod recipients;
mod settings;
mod store;
mod validate;

use std::path::PathBuf;

use saltgate_core::joins::Join;
use saltgate_core::tls::TlsSettings;
use saltgate_proto::crypto::Backend;
use saltgate_proto::policy::ordered::OrderedRule;
use saltgate_proto::subnet::Subnet;
use saltgate_proto::wire::request::NEWEST_VERSION;
use serde::Deserialize;

#[cfg(feature = "server")]
pub use daemon::listen_address;
#[cfg(feature = "server")]
pub use file::{DEFAULT_FILE, Untrusted};
#[cfg(feature = "server")]
use saltgate_stock_master::front::Mode;
#[cfg(feature = "server")]
pub use settings::RESERVED_DESCRIPTORS;
pub use store::StoreUrl;

use crate::hook::HookSettings;

/// Every setting. `config/saltgate.toml` describes each.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub state_dir: Option<PathBuf>,
    pub store: Option<StoreUrl>,
    pub store_password_file: Option<PathBuf>,
    pub store_ca_file: Option<PathBuf>,
    #[serde(deserialize_with = "parse::one_or_many")]
    pub listen: Vec<String>,
    pub metrics_listen: Option<String>,
    pub proxy_protocol_from: Vec<Subnet>,
    pub salt_config: Option<PathBuf>,
    #[cfg(feature = "server")]
    pub mode: Mode,
    pub upstream: Option<String>,
    pub upstream_transport: UpstreamTransport,
    pub publish_port: u16,
    pub minimum_auth_version: u8,

    pub auto_accept: bool,
    pub open_mode: bool,
    pub autosign_file: Option<PathBuf>,
    pub autoreject_file: Option<PathBuf>,
    pub autosign_grains_dir: Option<PathBuf>,
    pub autosign_timeout: u32,
    pub permissive_pki_access: bool,
    pub max_accepted_keys: usize,
    pub max_pending_keys: usize,
    pub min_key_bits: usize,
    pub max_key_bits: usize,
    pub any_key_exponent: bool,

    pub keysize: usize,
    pub key_pass_file: Option<PathBuf>,
    pub master_sign_pubkey: Option<bool>,
    pub master_use_pubkey_signature: bool,
    pub signing_key_pass_file: Option<PathBuf>,

    pub publish_session: u32,
    pub rotate_aes_key: bool,
    pub rotation_merge_seconds: u32,

    pub history: bool,
    pub backup_recipients: Vec<String>,

    pub rsa_backend: Backend,
    pub rsa_threads: usize,
    pub io_threads: usize,

    pub rule: Vec<OrderedRule>,
    pub join: Vec<Join>,
    pub hook: Option<HookSettings>,
    pub tls: Option<TlsSettings>,
    pub limits: Limits,
    pub relay: RelayTable,
    pub log: Log,
}

/// The `[limits]` table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub connections: usize,
    pub queue: usize,
    pub message_bytes: Option<usize>,
    pub buffered_bytes: Option<usize>,
    pub stall_seconds: u32,
    pub sign_in_wait_seconds: u32,
    pub cached_keys: u64,
    pub sign_ins_per_second: u32,
    pub new_keys_per_second: u32,
    pub tls_handshakes_per_second: u32,
}

/// The `[relay]` table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RelayTable {
    pub window: usize,
    pub queued_bytes: usize,
    pub certfile: Option<PathBuf>,
    pub keyfile: Option<PathBuf>,
}

impl Default for RelayTable {
    fn default() -> Self {
        Self { window: 0, queued_bytes: 1 << 30, certfile: None, keyfile: None }
    }
}

/// What the master at `upstream` speaks, by Salt's name for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum UpstreamTransport {
    #[default]
    Zeromq,
    Tcp,
    Ws,
}

/// The `[log]` table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: LogLevel,
    pub format: LogFormat,
}

/// The least severe lines that are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    #[serde(alias = "warning")]
    #[cfg_attr(feature = "server", value(alias = "warning"))]
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "server", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            state_dir: None,
            store: None,
            store_password_file: None,
            store_ca_file: None,
            listen: Vec::new(),
            metrics_listen: None,
            proxy_protocol_from: Vec::new(),
            salt_config: None,
            #[cfg(feature = "server")]
            mode: Mode::default(),
            upstream: None,
            upstream_transport: UpstreamTransport::default(),
            publish_port: 4505,
            minimum_auth_version: NEWEST_VERSION,
            auto_accept: false,
            open_mode: false,
            autosign_file: None,
            autoreject_file: None,
            autosign_grains_dir: None,
            autosign_timeout: 120,
            permissive_pki_access: false,
            max_accepted_keys: 0,
            max_pending_keys: 100_000,
            min_key_bits: 2048,
            max_key_bits: 8192,
            any_key_exponent: false,
            keysize: 2048,
            key_pass_file: None,
            master_sign_pubkey: None,
            master_use_pubkey_signature: false,
            signing_key_pass_file: None,
            publish_session: 86_400,
            rotate_aes_key: true,
            rotation_merge_seconds: 5,
            history: true,
            backup_recipients: Vec::new(),
            rsa_backend: Backend::default(),
            rsa_threads: 0,
            io_threads: 0,
            rule: Vec::new(),
            join: Vec::new(),
            hook: None,
            tls: None,
            limits: Limits::default(),
            relay: RelayTable::default(),
            log: Log::default(),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 250_000,
            queue: 100_000,
            message_bytes: None,
            buffered_bytes: None,
            stall_seconds: 10,
            cached_keys: 200_000,
            sign_in_wait_seconds: 600,
            sign_ins_per_second: 0,
            new_keys_per_second: 5000,
            tls_handshakes_per_second: 2000,
        }
    }
}
