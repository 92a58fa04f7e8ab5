//! TLS under the TCP and WebSocket transports.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::Resumption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::Stream;
use crate::failure::{Failure, Kind};

/// PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub authority: PathBuf,
    /// A certificate chain and its key, which all minions present.
    pub identity: Option<(PathBuf, PathBuf)>,
}

pub struct Tls {
    connector: TlsConnector,
    name: ServerName<'static>,
}

impl Tls {
    /// The server's certificate must name the host of `target`.
    pub fn load(files: &TlsFiles, target: &str) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(&files.authority)? {
            roots.add(certificate).with_context(|| unusable(&files.authority))?;
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match &files.identity {
            Some((chain, key_file)) => {
                let key = PrivateKeyDer::from_pem_file(key_file);
                let key = key.with_context(|| unusable(key_file))?;
                let config = builder.with_client_auth_cert(certificates(chain)?, key);
                config.with_context(|| unusable(key_file))?
            }
            None => builder.with_no_client_auth(),
        };
        // Real minions share no session cache, so each costs the server a full handshake.
        config.resumption = Resumption::disabled();
        let host = target.rsplit_once(':').map_or(target, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let name = name.with_context(|| format!("no certificate can name {host}"))?;
        Ok(Self { connector: Arc::new(config).into(), name })
    }

    pub async fn secure(&self, stream: impl Stream + 'static) -> Result<Box<dyn Stream>, Failure> {
        match self.connector.connect(self.name.clone(), stream).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(Kind::Tls.because(error)),
        }
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    let found: Vec<_> = found.with_context(|| unusable(file))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(found)
}

fn unusable(file: &Path) -> String {
    format!("cannot use {}", file.display())
}
