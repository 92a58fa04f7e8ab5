//! The master's `ssl` setting.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use saltgate_core::tls::{ClientCertificates, TlsSettings};

use super::value::Value;

/// Options that let in nobody whom the master would keep out. With any `ssl_version`, saltgate
/// speaks TLS 1.2 and 1.3.
const APPLIED: [&str; 5] = ["certfile", "keyfile", "ca_certs", "cert_reqs", "ssl_version"];

pub(super) fn read(ssl: &Value) -> anyhow::Result<Option<TlsSettings>> {
    let options = match ssl {
        Value::Null | Value::Bool(false) => return Ok(None),
        Value::Map(options) => options,
        _ => bail!("ssl must be a map with a certfile"),
    };
    for (name, _) in options.iter().filter(|(_, value)| !value.is_blank()) {
        let applied = name.text().is_some_and(|name| APPLIED.contains(&name));
        ensure!(applied, "saltgate cannot apply the ssl option {name}, which may restrict clients");
    }
    let path = |name| match ssl.get(name) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::Text(path)) if path.starts_with('/') => Ok(Some(PathBuf::from(path))),
        Some(_) => bail!("ssl's {name} must be an absolute path"),
    };
    let certfile = path("certfile")?.context("ssl has no certfile")?;
    let ca_certs = path("ca_certs")?;
    let wanted = ssl.get("cert_reqs").filter(|value| **value != Value::Null);
    let client_certificates =
        client_certificates(wanted.map(|value| value.text().unwrap_or("")), ca_certs.is_some())
            .context("ssl's cert_reqs must be CERT_NONE, CERT_OPTIONAL or CERT_REQUIRED")?;
    ensure!(
        client_certificates == ClientCertificates::None || ca_certs.is_some(),
        "ssl's cert_reqs asks for client certificates, so it needs ca_certs"
    );
    Ok(Some(TlsSettings {
        keyfile: path("keyfile")?.unwrap_or_else(|| certfile.clone()),
        certfile,
        ca_certs,
        client_certificates,
        allow_plain: Some(false),
    }))
}

/// Releases differ on an unset `cert_reqs`. Whoever names authorities means them to be used.
pub(super) fn client_certificates(
    cert_reqs: Option<&str>,
    has_authorities: bool,
) -> Option<ClientCertificates> {
    match cert_reqs {
        None if has_authorities => Some(ClientCertificates::Required),
        None | Some("CERT_NONE") => Some(ClientCertificates::None),
        Some("CERT_OPTIONAL") => Some(ClientCertificates::Optional),
        Some("CERT_REQUIRED") => Some(ClientCertificates::Required),
        Some(_) => None,
    }
}
