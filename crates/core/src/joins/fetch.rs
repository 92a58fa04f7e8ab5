//! Fetches an issuer's key set. Only the settings and the issuer choose a URL.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: String,
}

/// Says whether the URL is on this host. Only such a one may do without TLS.
pub(super) fn check_url(url: &str) -> anyhow::Result<bool> {
    let url: Uri = url.parse()?;
    let host = url.host().context("it names no host")?.trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    let is_safe =
        url.scheme_str() == Some("https") || (is_local && url.scheme_str() == Some("http"));
    ensure!(is_safe, "it is not an https URL");
    Ok(is_local)
}

/// Without a `url`, the issuer is asked for it. Without `roots`, the system's are trusted. It blocks.
pub(super) fn key_set(
    issuer: &str,
    url: Option<&str>,
    roots: Option<&[CertificateDer<'static>]>,
) -> anyhow::Result<Vec<u8>> {
    if let Some(url) = url {
        return get(url, roots);
    }
    let page = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
    let found: Discovery =
        serde_json::from_slice(&get(&page, roots)?).context("its discovery page")?;
    ensure!(found.issuer == issuer, "its discovery page is another issuer's");
    let is_local = check_url(&found.jwks_uri).context("its jwks_uri")?;
    ensure!(!is_local || check_url(issuer)?, "its jwks_uri names this host");
    get(&found.jwks_uri, roots)
}

fn get(url: &str, roots: Option<&[CertificateDer<'static>]>) -> anyhow::Result<Vec<u8>> {
    let roots = roots.map_or_else(|| rustls_native_certs::load_native_certs().certs, <[_]>::to_vec);
    let roots = Vec::from_iter(roots.iter().map(|der| Certificate::from_der(der).to_owned()));
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.root_certs(RootCerts::Specific(roots.into())).build())
        .proxy(ureq::Proxy::try_from_env().filter(|_| !check_url(url).unwrap_or_default()))
        .timeout_global(Some(PATIENCE))
        .max_redirects(0);
    let mut response = agent.build().new_agent().get(url).call()?;
    ensure!(response.status() == 200, "its status is {}", response.status());
    Ok(response.body_mut().with_config().limit(MAX_BYTES).read_to_vec()?)
}
