//! Opens sockets without running out of ports, or waiting for the kernel to find one.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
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
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{Dial, Socket, Stream};
use crate::backoff::REPLY_TIMEOUT;
use crate::failure::{Failure, Kind};
use crate::machine::Limits;

pub struct Dialer {
    address: SocketAddr,
    tls: Option<Tls>,
    /// Linux gives `connect` even ports and `bind` odd ones, and scans all of one kind before it
    /// tries the other. So once the even ones run low, sockets are bound first.
    even_ports: Arc<Semaphore>,
}

impl Dialer {
    /// Settles on the first address of `target` that answers. Like a starting minion, it tries
    /// by connecting and hanging up.
    pub async fn reach(target: &str, tls: Option<Tls>, limits: Limits) -> Result<Self, Failure> {
        let too_slow = |kind: Kind| kind.because("no answer within 5 s");
        let probe = timeout(REPLY_TIMEOUT, TcpStream::connect(target)).await;
        let unreachable = |error| Kind::Connect.because(error);
        let probe = probe.map_err(|_| too_slow(Kind::Connect))?.map_err(unreachable)?;
        let address = probe.peer_addr().map_err(unreachable)?;
        if let Some(tls) = &tls {
            timeout(REPLY_TIMEOUT, tls.secure(probe)).await.map_err(|_| too_slow(Kind::Tls))??;
        }
        let even_ports = Arc::new(Semaphore::new(limits.ports_of_one_parity()));
        Ok(Self { address, tls, even_ports })
    }

    async fn connect(&self, has_even_port: bool) -> io::Result<TcpStream> {
        let (socket, any) = match self.address {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        };
        socket.set_nodelay(true)?;
        // Closing with a reset frees the port at once; TIME_WAIT would hold it for a minute.
        socket.set_zero_linger()?;
        if !has_even_port {
            // With no port free for this, `connect` may still find one that it can share.
            let _ = socket.bind(SocketAddr::new(any, 0));
        }
        socket.connect(self.address).await
    }
}

impl Dial for Dialer {
    async fn dial(&self) -> Result<Socket, Failure> {
        let even_port = self.even_ports.clone().try_acquire_owned().ok();
        let stream = self.connect(even_port.is_some()).await;
        let stream = stream.map_err(|error| Kind::Connect.because(error))?;
        let stream = match &self.tls {
            // Boxed, or every minion's task would have room for a TLS handshake.
            Some(tls) => Box::pin(tls.secure(stream)).await?,
            None => Box::new(stream),
        };
        Ok(Socket { stream, _even_port: even_port })
    }
}

/// PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub authority: PathBuf,
    /// A certificate chain and its key, which all minions present.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// TLS under the TCP and WebSocket transports.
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
            Some((chain, key)) => {
                let chain = certificates(chain, "--tls-cert")?;
                let config = builder.with_client_auth_cert(chain, private_key(key, "--tls-key")?);
                config.with_context(|| unusable(key))?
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

    async fn secure(&self, stream: impl Stream + 'static) -> Result<Box<dyn Stream>, Failure> {
        match self.connector.connect(self.name.clone(), stream).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(Kind::Tls.because(error)),
        }
    }
}
