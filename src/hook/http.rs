//! A hook that is an HTTP service: one POST on a connection of its own.

use std::net::ToSocketAddrs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderValue};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use saltgate_core::os::files;
use saltgate_core::tls::{self, BadCertificate, MAX_PEM_FILE_BYTES};
use saltgate_proto::text;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::TlsConnector;

use super::HookSettings;
use super::call::MAX_ANSWER_BYTES;

const MAX_HEAD_BYTES: usize = 16 * 1024;

pub(super) struct Service {
    host: String,
    port: u16,
    target: Uri,
    headers: HeaderMap,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Service {
    pub(super) fn new(
        url: &str,
        settings: &HookSettings,
        state_owner: u32,
    ) -> anyhow::Result<Self> {
        const FORM: &str = "hook.url: write http://HOST[:PORT]/PATH, or the same with https";
        let url: Uri = url.parse().ok().context(FORM)?;
        let authority = url.authority().context(FORM)?;
        ensure!(!authority.as_str().contains('@'), "hook.url: put the secret in bearer_file");
        ensure!(authority.port().is_some() || authority.as_str() == authority.host(), FORM);
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let tls = match (url.scheme_str(), &settings.ca_certs) {
            (Some("http"), None) => None,
            (Some("https"), Some(path)) => {
                let named = || format!("hook.ca_certs {}", path.display());
                let connector = connector(path, state_owner).with_context(named)?;
                Some((connector, host.clone().try_into().context(FORM)?))
            }
            (Some("http"), Some(_)) => bail!("hook.ca_certs: it goes with an https url"),
            (Some("https"), None) => bail!("hook.url: name the service's authority in ca_certs"),
            _ => bail!(FORM),
        };
        let mut headers = HeaderMap::new();
        headers.insert(HOST, authority.as_str().parse()?);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(path) = &settings.bearer_file {
            let named = || format!("hook.bearer_file {}", path.display());
            headers.insert(AUTHORIZATION, bearer(path).with_context(named)?);
        }
        let port = authority.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
        let target = url.path_and_query().cloned().context(FORM)?.into();
        Ok(Self { host, port, target, headers, tls })
    }

    pub(super) async fn call(
        &self,
        input: Vec<u8>,
        turn: &Arc<OwnedSemaphorePermit>,
    ) -> anyhow::Result<Vec<u8>> {
        let (name, turn) = ((self.host.clone(), self.port), Arc::clone(turn));
        // A lookup cannot be cancelled. It holds the call's turn, so hung threads cannot pile up.
        let lookup = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            name.to_socket_addrs()
        });
        let addresses = lookup.await??;
        let stream = TcpStream::connect(addresses.as_slice()).await.context("cannot connect")?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some((tls, name)) => self.post(tls.connect(name.clone(), stream).await?, input).await,
            None => self.post(stream, input).await,
        }
    }

    async fn post(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        input: Vec<u8>,
    ) -> anyhow::Result<Vec<u8>> {
        let mut request = Request::post(&self.target).body(Full::new(Bytes::from(input)))?;
        request.headers_mut().clone_from(&self.headers);
        let opening =
            http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).handshake(TokioIo::new(stream));
        let (mut sender, connection) = opening.await?;
        let exchange = async {
            let response = sender.send_request(request).await?;
            ensure!(response.status() == StatusCode::OK, "its status is {}", response.status());
            let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
            Ok(body.map_err(|error| anyhow!("its answer: {error}"))?.to_bytes().into())
        };
        let drive = async {
            // Its errors reach the exchange, which may still have an answer to read.
            let _ = connection.await;
            std::future::pending().await
        };
        tokio::select! {
            answer = exchange => answer,
            never = drive => never,
        }
    }
}

fn connector(ca_certs: &Path, state_owner: u32) -> anyhow::Result<TlsConnector> {
    let file = files::read(ca_certs, MAX_PEM_FILE_BYTES)?;
    // Whoever can change this file chooses which service decides on keys.
    file.check_trust(0o022, state_owner)?;
    let roots = tls::authorities(&file.bytes, BadCertificate::Skip)?;
    Ok(Arc::new(tls::client::trusting(roots)?.with_no_client_auth()).into())
}

fn bearer(path: &Path) -> anyhow::Result<HeaderValue> {
    let file = files::read(path, MAX_HEAD_BYTES)?;
    let value = format!("Bearer {}", text::decode_strictly(&file.bytes)?.trim());
    let mut value: HeaderValue = value.parse().context("it must hold one line")?;
    value.set_sensitive(true);
    Ok(value)
}
