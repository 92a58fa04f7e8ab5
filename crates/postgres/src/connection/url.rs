//! A database's URL. It may hold a password, so it is never printed as it was given.

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

/// What may follow the `?`, besides a password.
const PARAMETERS: [&str; 11] = [
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "host",
    "hostaddr",
    "port",
    "sslmode",
    "sslrootcert",
    "target_session_attrs",
    "user",
];
/// Each of these may have a value for each host, separated by commas.
const LISTS: [&str; 3] = ["host", "hostaddr", "port"];
const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

/// `postgres://USER@HOST:PORT/DATABASE`. It prints without its password.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct StoreUrl {
    shown: String,
    /// One text for each host: with the password, and with TLS unless that was turned off.
    pub(super) for_driver: Vec<String>,
    /// The file that `sslrootcert` names.
    pub(super) ca_file: Option<PathBuf>,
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
    #[error(
        "store: saltgate needs the primary, so use target_session_attrs=read-write, or leave it out"
    )]
    Target,
    #[error("store: host, hostaddr and port must each have one value, or one for each host")]
    Lists,
}

impl StoreUrl {
    pub fn has_password(&self) -> bool {
        self.for_driver.iter().any(|url| {
            let login = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
            login.is_some_and(|(login, _)| login.contains(':')) || url.contains("password=")
        })
    }
}

impl TryFrom<String> for StoreUrl {
    type Error = UrlError;

    fn try_from(text: String) -> Result<Self, UrlError> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(UrlError::Form)?;
        if !["postgres", "postgresql"].contains(&scheme) {
            return Err(UrlError::Form);
        }
        let rest = &escape_parameters(rest);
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
                ("sslrootcert", _) => {
                    ca_file = Some(value.replace("%2F", "/").replace("%40", "@").into())
                }
                ("target_session_attrs", "read-write" | "primary" | "any") => {}
                ("target_session_attrs", _) => return Err(UrlError::Target),
                _ if is_parameter(name) => passed.push(pair),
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
        let for_driver = each_host(hosts, &passed)?.into_iter().map(|(host, parameters)| {
            join(login, host, &Vec::from_iter(parameters.iter().map(String::as_str)))
        });
        let for_driver = for_driver.collect();
        Ok(Self { shown: join(user, hosts, &shown), for_driver, ca_file })
    }
}

fn is_parameter(name: &str) -> bool {
    name == "password" || PARAMETERS.contains(&name)
}

/// An `@` in a parameter is no end of a password. Only a known name shows that parameters begin,
/// since a `?` may be part of a password too.
fn escape_parameters(rest: &str) -> String {
    match rest.split_once('?') {
        Some((place, query))
            if query.split_once('=').is_some_and(|(name, _)| is_parameter(name)) =>
        {
            format!("{place}?{}", query.replace('@', "%40"))
        }
        _ => rest.into(),
    }
}

/// Each host, with its own values of the parameters that are lists.
fn each_host<'a>(hosts: &'a str, pairs: &[&str]) -> Result<Vec<(&'a str, Vec<String>)>, UrlError> {
    let spelled = |pair: &&str| match pair.split_once('=') {
        Some((name, list)) if LISTS.contains(&name) => {
            let list = list.replace("%2C", ",").replace("%2c", ",");
            list.split(',').map(|value| format!("{name}={value}")).collect()
        }
        _ => vec![(*pair).to_owned()],
    };
    let (hosts, lists) =
        (Vec::from_iter(hosts.split(',')), Vec::from_iter(pairs.iter().map(spelled)));
    let lengths = || lists.iter().map(Vec::len).chain([hosts.len()]);
    let count = lengths().max().unwrap_or(1);
    if lengths().any(|length| length != 1 && length != count) {
        return Err(UrlError::Lists);
    }
    let values = |place: usize| lists.iter().map(|list| list[place % list.len()].clone()).collect();
    Ok((0..count).map(|place| (hosts[place % hosts.len()], values(place))).collect())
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
    fn lists_and_at_signs_in_parameters_are_read_as_psql_reads_them() {
        let url = parse("postgres:///d?host=a,b&port=1,2&user=u@corp&password=Z@q").unwrap();
        let with =
            |place| format!("postgres:///d?{place}&user=u%40corp&password=Z%40q&sslmode=require");
        assert_eq!(url.for_driver, [with("host=a&port=1"), with("host=b&port=2")]);
        assert_eq!(url.to_string(), "postgres:///d?host=a,b&port=1,2&user=u%40corp");
        assert_eq!(parse("postgres:///d?host=a,b,c&port=1,2"), Err(UrlError::Lists));
        assert_eq!(parse("postgres://h/d?target_session_attrs=standby"), Err(UrlError::Target));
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
