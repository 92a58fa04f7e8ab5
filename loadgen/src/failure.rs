//! The ways in which one request can fail.

use std::fmt::Display;

use saltgate_proto::text::Escaped;
use saltgate_proto::wire::Malformed;

/// The most of a server's text that is shown.
const MAX_DETAIL_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Connect,
    Tls,
    Closed,
    Timeout,
    Malformed,
    Declined,
    Pending,
    Refused,
    BadNonce,
    BadSignature,
    BadToken,
    BadSecret,
    BadInnerSignature,
    MasterKeyChanged,
    NoSession,
}

impl Kind {
    /// Every kind, with its name in reports and what it means.
    pub const ALL: [(Self, &'static str, &'static str); 15] = [
        (Self::Connect, "connect", "no connection could be made"),
        (Self::Tls, "tls", "the TLS handshake failed"),
        (Self::Closed, "closed", "the server hung up"),
        (Self::Timeout, "timeout", "no reply in time"),
        (Self::Malformed, "malformed", "the reply breaks the protocol"),
        (Self::Declined, "declined", "the server turned the request away"),
        (Self::Pending, "pending", "the key waits to be accepted"),
        (Self::Refused, "refused", "the key is rejected or denied"),
        (Self::BadNonce, "bad_nonce", "the reply is for another nonce"),
        (Self::BadSignature, "bad_signature", "the reply's signature is wrong"),
        (Self::BadToken, "bad_token", "the token did not come back"),
        (Self::BadSecret, "bad_secret", "a secret in the reply does not decrypt"),
        (Self::BadInnerSignature, "bad_inner_signature", "the signature of aes is wrong"),
        (Self::MasterKeyChanged, "master_key_changed", "the master key is not the cached one"),
        (Self::NoSession, "no_session", "the reply has no session key"),
    ];

    /// A real minion exits or hangs after these, so a simulated one stops too.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Refused | Self::NoSession)
    }

    /// Adds text that may be the server's own.
    pub fn quoting(self, text: &[u8]) -> Failure {
        let detail = Escaped(&text[..text.len().min(MAX_DETAIL_BYTES)]).to_string();
        Failure { kind: self, detail: Some(detail) }
    }

    pub fn because(self, cause: impl Display) -> Failure {
        self.quoting(cause.to_string().as_bytes())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub kind: Kind,
    /// Safe to print.
    pub detail: Option<String>,
}

impl From<Kind> for Failure {
    fn from(kind: Kind) -> Self {
        Self { kind, detail: None }
    }
}

impl From<Malformed> for Failure {
    fn from(fault: Malformed) -> Self {
        Kind::Malformed.because(fault)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let entry = Kind::ALL.iter().find(|(kind, ..)| *kind == self.kind);
        f.write_str(entry.map_or("", |(_, _, meaning)| meaning))?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}
