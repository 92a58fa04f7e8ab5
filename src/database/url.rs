//! A database's URL. It may hold a password, so it is never printed as it was given.

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

/// What may follow the `?`, besides a password.
const PARAMETERS: [&str; 9] = [
    "application_name",
    "channel_binding",
    "dbname",
    "host",
    "hostaddr",
    "port",
    "sslmode",
    "sslrootcert",
    "user",
];
const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

/// `postgres://USER@HOST:PORT/DATABASE`. It prints without its password.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct StoreUrl {
    shown: String,
    for_driver: Vec<String>,
    ca_file: Option<PathBuf>,
}

/// Why a text is no such URL. No message quotes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("store: write postgres://USER@HOST:PORT/DATABASE, or leave it out to use files")]
    Form,
    #[error(
        "store: in a user or a password, write @ as %40, / as %2F, ? as %3F and a space as %20"
    )]
    Unescaped,
    #[error("store: after the ?, use only password, {}", PARAMETERS.join(", "))]
    Parameter,
    #[error("store: use sslmode=disable, or leave it out for TLS with a verified certificate")]
    SslMode,
}

impl StoreUrl {
    /// One text for each host: with the password, and with TLS unless that was turned off.
    pub(super) fn for_driver(&self) -> &[String] {
        &self.for_driver
    }

    /// Whether it holds a password.
    pub fn has_password(&self) -> bool {
        self.for_driver.iter().any(|url| {
            let login = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
            login.is_some_and(|(login, _)| login.contains(':')) || url.contains("password=")
        })
    }

    /// The file that `sslrootcert` names.
    pub(super) fn ca_file(&self) -> Option<&PathBuf> {
        self.ca_file.as_ref()
    }
}

impl TryFrom<String> for StoreUrl {
    type Error = UrlError;

    fn try_from(text: String) -> Result<Self, UrlError> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(UrlError::Form)?;
        if !["postgres", "postgresql"].contains(&scheme) {
            return Err(UrlError::Form);
        }
        // With any of these, a part of the password could be read as the host, and shown.
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if login.contains(['@', '/', '?']) || text.trim().contains(|c: char| c <= ' ') {
            return Err(UrlError::Unescaped);
        }
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let is_host = |host: &str| {
            let port = host.rsplit(']').next().and_then(|end| end.split_once(':'));
            port.is_none_or(|(_, port)| port.parse::<u16>().is_ok())
        };
        let (hosts, path) = place.split_at(place.find('/').unwrap_or(place.len()));
        if !hosts.split(',').all(is_host) {
            return Err(UrlError::Form);
        }

        let (mut shown, mut passed, mut tls, mut ca_file) = (vec![], vec![], "require", None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or(UrlError::Parameter)?;
            match (name, value) {
                ("sslmode", "disable") => tls = value,
                ("sslmode", _) if SSL_MODES.contains(&value) => tls = "require",
                ("sslmode", _) => return Err(UrlError::SslMode),
                ("sslrootcert", "system") => ca_file = None,
                ("sslrootcert", _) => ca_file = Some(value.replace("%2F", "/").into()),
                _ if name == "password" || PARAMETERS.contains(&name) => passed.push(pair),
                _ => return Err(UrlError::Parameter),
            }
            shown.extend((name != "password").then_some(pair));
        }
        let mode = format!("sslmode={tls}");
        passed.push(&mode);
        let join = |login: &str, hosts: &str, parameters: &[&str]| {
            let at = if login.is_empty() { "" } else { "@" };
            let mark = if parameters.is_empty() { "" } else { "?" };
            format!("{scheme}://{login}{at}{hosts}{path}{mark}{}", parameters.join("&"))
        };
        let user = login.split(':').next().unwrap_or_default();
        let for_driver = hosts.split(',').map(|host| join(login, host, &passed)).collect();
        Ok(Self { shown: join(user, hosts, &shown), for_driver, ca_file })
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<StoreUrl, UrlError> {
        text.to_owned().try_into()
    }

    #[test]
    fn no_part_of_a_password_is_shown_however_it_is_written() {
        for password in ["Zq", "Z@q", "Z/q", "Z?q", "Z:q", "Z&q", "Z&q=q", "Z q", "Z%40q", "Z#q"] {
            for form in ["u:{}@h/d", "u:{}", ":{}@h", "h/d?password={}&user=u", "h?Password={}"] {
                let url = parse(&format!("postgres://{}", form.replace("{}", password)));
                let shown = url.as_ref().map(|url| format!("{url} {url:?}")).unwrap_or_default();
                assert!(!shown.contains('Z'), "{shown}");
            }
        }
        let url = parse(" postgresql://u:p%40@[::1]:5,h/d?password=x&sslmode=disable\n").unwrap();
        assert_eq!(url.to_string(), "postgresql://u@[::1]:5,h/d?sslmode=disable");
        let with = |host| format!("postgresql://u:p%40@{host}/d?password=x&sslmode=disable");
        assert_eq!(url.for_driver, [with("[::1]:5"), with("h")]);
    }

    #[test]
    fn only_the_word_disable_turns_tls_off() {
        for query in ["", "?sslmode=prefer", "?sslmode=allow", "?sslmode=verify-full"] {
            let url = parse(&format!("postgres://h/d{query}")).unwrap();
            assert_eq!(url.for_driver, ["postgres://h/d?sslmode=require"]);
        }
        assert_eq!(parse("postgres://h/d?sslmode=off"), Err(UrlError::SslMode));
        assert_eq!(parse("postgres://h/d?%73slmode=prefer"), Err(UrlError::Parameter));
        assert_eq!(parse("host=h dbname=d"), Err(UrlError::Form));
    }
}
