//! What saltgate needs from a stock master's own settings.

mod cluster;
mod crypto;
mod obstacles;
pub mod paths;
mod reactor;
mod read;
mod running;
pub mod sources;
mod tls;
mod transports;
pub mod value;
mod yaml;

use std::path::PathBuf;

use saltgate_core::autosign::AutosignSettings;
use saltgate_core::tls::TlsSettings;
use saltgate_proto::wire::framing::Transport;

pub use cluster::Cluster;
pub use crypto::CryptoSettings;
pub use reactor::AuthReactor;
pub use transports::OtherTransport;

/// The engine's socket, in the master's `sock_dir`.
pub const ENGINE_SOCKET: &str = "saltgate.ipc";

/// A master's settings, with Salt's defaults filled in and `root_dir` applied to the paths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MasterSettings {
    pub root_dir: PathBuf,
    pub pki_dir: PathBuf,
    pub cachedir: PathBuf,
    pub sock_dir: PathBuf,
    pub user: String,
    /// Only if it is set: otherwise Salt makes one from the host's name.
    pub id: Option<String>,

    pub interface: String,
    pub ret_port: u16,
    pub publish_port: u16,
    pub transport: Transport,
    /// From `transport_opts`.
    pub other_transports: Vec<OtherTransport>,
    /// From `ssl`, unless the transport is ZeroMQ, which ignores it.
    pub tls: Option<TlsSettings>,
    pub worker_threads: usize,
    /// The workers of all `worker_pools` together, or 0.
    pub pool_workers: usize,

    pub minimum_auth_version: u8,
    pub crypto: CryptoSettings,
    pub open_mode: bool,
    pub autosign: AutosignSettings,
    pub auth_reactor: AuthReactor,
    pub publish_session: u32,
    pub rotate_aes_key: bool,
    pub auth_events: bool,
    pub preserve_minion_cache: bool,
    /// Only if it is set. It is for the fingerprints that operators see, and not for sign-ins.
    pub hash_type: Option<String>,

    pub key_pass: Option<Passphrase>,
    pub signing_key_pass: Option<Passphrase>,
    pub master_sign_pubkey: bool,
    pub master_sign_key_name: String,
    pub master_use_pubkey_signature: bool,
    /// Only if it is set: the default differs between releases.
    pub master_pubkey_signature: Option<String>,

    /// There if `cluster_id` is set.
    pub cluster: Option<Cluster>,
    /// Whether the keys are files in key folders. They are not with another key driver.
    pub plain_key_files: bool,
    /// Each setting that saltgate cannot honour, as a sentence that names it.
    pub obstacles: Vec<String>,
    /// Each file that could not be read, as a sentence that says what came of that.
    pub unread: Vec<String>,
}

/// A secret from the master's settings.
#[derive(Clone, PartialEq, Eq)]
pub struct Passphrase(pub zeroize::Zeroizing<String>);

impl std::fmt::Debug for Passphrase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Passphrase(..)")
    }
}
