//! TLS under the TCP and WebSocket transports.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use saltgate_core::os::files::read;
use saltgate_core::tls::client::trusting;
use saltgate_core::tls::{
    BadCertificate, MAX_PEM_FILE_BYTES, authorities, certificates, private_key,
};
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
        let unusable = |file: &Path| format!("cannot use {}", file.display());
        let authority = &files.authority;
        let roots =
            || authorities(&read(authority, MAX_PEM_FILE_BYTES)?.bytes, BadCertificate::Fail);
        let builder = trusting(roots().with_context(|| unusable(authority))?)?;
        let mut config = match &files.identity {
            Some((chain, key)) => builder
                .with_client_auth_cert(
                    certificates(chain, "--tls-cert")?,
                    private_key(key, "--tls-key")?,
                )
                .with_context(|| unusable(key))?,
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
