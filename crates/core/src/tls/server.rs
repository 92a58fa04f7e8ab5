//! The server's certificate, and whether minions must show one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::TlsAcceptor;

use super::pem::{BadCertificate, authorities, certificates, named, private_key, read};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientCertificates {
    #[default]
    None,
    /// One that is shown must be valid.
    Optional,
    Required,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsSettings {
    /// The server's certificate, then any intermediates.
    pub certfile: PathBuf,
    pub keyfile: PathBuf,
    /// The authorities that sign minions' certificates.
    pub ca_certs: Option<PathBuf>,
    #[serde(default)]
    pub client_certificates: ClientCertificates,
    pub allow_plain: Option<bool>,
}

#[derive(Clone)]
pub struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    pub(crate) allow_plain: bool,
    /// A hash of what a peer must do to connect. `None` if it need not even use TLS.
    pub(crate) terms: Option<u64>,
}

impl Tls {
    pub fn load(settings: &TlsSettings) -> anyhow::Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut terms = DefaultHasher::new();
        settings.client_certificates.hash(&mut terms);
        let verifier = match (settings.client_certificates, &settings.ca_certs) {
            (ClientCertificates::None, _) => WebPkiClientVerifier::no_client_auth(),
            (wanted, path) => {
                let path = path.as_ref().context("tls.client_certificates needs tls.ca_certs")?;
                let roots = authorities(&read(path, "tls.ca_certs")?, BadCertificate::Fail);
                let roots = roots.with_context(|| named("tls.ca_certs", path))?;
                roots.roots.hash(&mut terms);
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
