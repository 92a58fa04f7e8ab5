//! Certificates, and who must show one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use saltgate_proto::text;
use tokio_rustls::TlsAcceptor;
use zeroize::Zeroizing;

use crate::os::files;

/// The largest certificate or key file. A system's whole bundle is a quarter of this.
const MAX_PEM_FILE_BYTES: usize = 1 << 20;

/// Whether minions show a certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientCertificates {
    /// None is asked for.
    #[default]
    None,
    /// One that is shown must be valid.
    Optional,
    /// Every minion must show a valid one.
    Required,
}

/// The `[tls]` table.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsSettings {
    /// The server's certificate, then any intermediates.
    pub certfile: PathBuf,
    /// The server's private key.
    pub keyfile: PathBuf,
    /// The authorities that sign minions' certificates.
    pub ca_certs: Option<PathBuf>,
    /// Whether minions show a certificate.
    #[serde(default)]
    pub client_certificates: ClientCertificates,
    /// Whether the port also serves connections without TLS.
    pub allow_plain: Option<bool>,
}

/// Loaded certificates.
#[derive(Clone)]
pub struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    pub(crate) allow_plain: bool,
    /// A hash of what a peer must do to connect. `None` if it need not even use TLS.
    pub(crate) terms: Option<u64>,
}

impl Tls {
    /// Reads and checks the files.
    pub fn load(settings: &TlsSettings) -> anyhow::Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut terms = DefaultHasher::new();
        settings.client_certificates.hash(&mut terms);
        let verifier = match (settings.client_certificates, &settings.ca_certs) {
            (ClientCertificates::None, _) => WebPkiClientVerifier::no_client_auth(),
            (wanted, path) => {
                let path = path.as_ref().context("tls.client_certificates needs tls.ca_certs")?;
                let mut roots = RootCertStore::empty();
                for certificate in certificates(path, "tls.ca_certs")? {
                    certificate.hash(&mut terms);
                    roots.add(certificate).with_context(|| named("tls.ca_certs", path))?;
                }
                let builder =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                let optional = wanted == ClientCertificates::Optional;
                if optional { builder.allow_unauthenticated() } else { builder }.build()?
            }
        };
        let chain = certificates(&settings.certfile, "tls.certfile")?;
        let key = private_key(&settings.keyfile, "tls.keyfile")?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .context("tls.keyfile and tls.certfile do not make a usable pair")?;
        // Minions never resume a session.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        // A plain connection would be a way round a required certificate.
        let plain_by_default = settings.client_certificates != ClientCertificates::Required;
        let allow_plain = settings.allow_plain.unwrap_or(plain_by_default);
        let terms = (!allow_plain).then(|| terms.finish());
        Ok(Self { acceptor: Arc::new(config).into(), allow_plain, terms })
    }
}

/// The private key in the file that `setting` names.
pub fn private_key(path: &Path, setting: &str) -> anyhow::Result<PrivateKeyDer<'static>> {
    // The parser's own error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(pem(path, setting)?.as_bytes()).ok();
    key.with_context(|| named(setting, path) + " holds no unencrypted PEM private key")
}

/// The certificates in the file that `setting` names. There is at least one.
pub fn certificates(path: &Path, setting: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(pem(path, setting)?.as_bytes()).collect();
    let all = all.unwrap_or_default();
    ensure!(!all.is_empty(), "{} is not a file of PEM certificates", named(setting, path));
    Ok(all)
}

/// The file's text without indentation, which the PEM parser does not take.
fn pem(path: &Path, setting: &str) -> anyhow::Result<Zeroizing<String>> {
    let file = files::read(path, MAX_PEM_FILE_BYTES);
    let bytes = Zeroizing::new(file.with_context(|| named(setting, path))?.bytes);
    Ok(Zeroizing::new(text::decode(&bytes).lines().flat_map(|line| [line.trim(), "\n"]).collect()))
}

fn named(setting: &str, path: &Path) -> String {
    format!("{setting} {}", path.display())
}
