//! TLS for minions, and towards a master.

pub mod client;
mod server;

use std::sync::Arc;

use parking_lot::RwLock;

pub use server::{ClientCertificates, Tls, TlsSettings, certificates, private_key};

/// The TLS settings for new connections. Open ones go on, unless who may connect changes.
pub type SharedTls = Arc<RwLock<Option<Tls>>>;
