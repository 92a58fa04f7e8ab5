//! A failure of the database in words, with what fixes it.

use saltgate_proto::text::Escaped;
use tokio_postgres::error::SqlState;

use crate::PASSWORD_VARIABLE;

/// The error when a pooler has dropped the settings that each session starts with.
pub(super) const SETTINGS_LOST: &str =
    "the session did not get the settings that saltgate asked for";

const POOLER: &str = "a connection pooler such as PgBouncer is in the way; saltgate needs a direct \
    connection, so give the host and port of PostgreSQL itself";
const CERTIFICATE: &str = "saltgate is stricter than psql: the server's certificate must be of \
    X.509 version 3, have the host's name in a subjectAltName, and not be a CA itself; make a new \
    one, with `-addext subjectAltName=DNS:HOST -addext basicConstraints=CA:FALSE` for `openssl req -x509`";

/// The first of these texts that a message holds chooses the remedy.
const REMEDIES: [(&str, &str); 9] = [
    ("unsupported startup parameter", POOLER),
    (SETTINGS_LOST, POOLER),
    ("CaUsedAsEndEntity", CERTIFICATE),
    ("UnsupportedCertVersion", CERTIFICATE),
    ("not valid for any names", CERTIFICATE),
    (
        "not valid for name",
        "put one of the certificate's names in the URL, or add this one to its subjectAltName",
    ),
    ("certificate expired", "renew the server's certificate, or check this host's clock"),
    ("does not support TLS", "turn ssl on in the server, or do without TLS: ?sslmode=disable"),
    (
        "TLS handshake",
        "name the server's authority in store_ca_file, or do without TLS: ?sslmode=disable",
    ),
];

/// It is safe to show.
pub(super) fn explain(cause: &(dyn std::error::Error + 'static)) -> String {
    let chain = || std::iter::successors(Some(cause), |cause| cause.source());
    let driver = chain().find_map(|cause| cause.downcast_ref::<tokio_postgres::Error>());
    // The server's details may quote a row.
    let server = driver.and_then(tokio_postgres::Error::as_db_error);
    let whole = || Vec::from_iter(chain().map(ToString::to_string)).join(": ");
    let message = server.map_or_else(whole, |it| it.message().to_owned());
    let shown = Escaped(message.as_bytes());
    if server.is_some_and(|it| *it.code() == SqlState::INVALID_PASSWORD)
        || message.ends_with("password missing")
    {
        return format!(
            "{shown}; give it in store_password_file or in the variable {PASSWORD_VARIABLE}"
        );
    }
    match REMEDIES.into_iter().find(|(sign, _)| message.contains(sign)) {
        Some((_, remedy)) => format!("{shown}; {remedy}"),
        None => shown.to_string(),
    }
}

/// Why each of several hosts took no connection, explained already.
#[derive(Debug, thiserror::Error)]
#[error("no host can be used: {}", .0.join(". "))]
pub(super) struct NoHost(pub Vec<String>);
