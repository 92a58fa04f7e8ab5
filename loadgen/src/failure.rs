//! The ways in which one request can fail.

use std::fmt::Display;

use saltgate_proto::text::Escaped;
use saltgate_proto::wire::Malformed;

/// The most of a server's text that is shown.
const MAX_DETAIL_BYTES: usize = 200;

/// Converted to text, it is the name in reports. Displayed, it is the meaning.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::IntoStaticStr,
    strum::VariantArray,
    thiserror::Error,
)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    #[error("no connection could be made")]
    Connect,
    #[error("the TLS handshake failed")]
    Tls,
    #[error("the server hung up")]
    Closed,
    #[error("no reply in time")]
    Timeout,
    #[error("the reply breaks the protocol")]
    Malformed,
    #[error("the server turned the request away")]
    Declined,
    #[error("the key waits to be accepted")]
    Pending,
    #[error("the key is rejected or denied")]
    Refused,
    #[error("the reply is for another nonce")]
    BadNonce,
    #[error("the reply's signature is wrong")]
    BadSignature,
    #[error("the token did not come back")]
    BadToken,
    #[error("a secret in the reply does not decrypt")]
    BadSecret,
    #[error("the signature of aes is wrong")]
    BadInnerSignature,
    #[error("the master key is not the cached one")]
    MasterKeyChanged,
    #[error("the reply has no session key")]
    NoSession,
}

impl Kind {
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
        write!(f, "{}", self.kind)?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}
