//! TLS for minions, and for connections that saltgate opens.

pub mod client;
mod pem;
mod server;

use std::sync::Arc;

use parking_lot::RwLock;

pub use pem::{
    BadCertificate, MAX_PEM_FILE_BYTES, authorities, certificates, certificates_in, private_key,
    revocation_lists_in,
};
pub use server::{ClientCertificates, Tls, TlsSettings};

/// The TLS settings for new connections. Open ones stay, unless a reload changes who may connect.
pub type SharedTls = Arc<RwLock<Option<Tls>>>;

/// What a minion has shown in a handshake, its own certificate first.
pub type ClientChain = std::sync::Arc<[rustls::pki_types::CertificateDer<'static>]>;
