//! Why a proof admits nobody. `saltgate why` shows these.

use saltgate_proto::text::Escaped;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JoinRefusal {
    #[error("its proof is larger than 16 KiB")]
    TooLarge,
    #[error("its proof is empty; the minion's log says why it could not get one")]
    Empty,
    #[error("its proof is malformed: it is no JWT, and no certificate with a signature")]
    Malformed,
    #[error("its proof has the algorithm {}, which is not allowed", short(.0))]
    Algorithm(String),
    #[error("its proof has the issuer {}, which no [[join]] names", short(.0))]
    OtherIssuer(String),
    #[error("its proof is a certificate, and no [[join]] has kind = \"x509\"")]
    NoAuthority,
    #[error("join {0}: {1}")]
    Of(String, Flaw),
}

/// In the order of the checks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Flaw {
    #[error("its certificate does not chain to the authority: {0}")]
    Chain(String),
    #[error("the proof is signed with an unknown key")]
    UnknownKey,
    #[error("the proof's signature is wrong")]
    Signature,
    #[error("the proof has expired")]
    Expired,
    #[error("the proof is not valid yet; check the clocks")]
    Early,
    #[error("its certificate is revoked")]
    CertificateRevoked,
    #[error("wrong audience: the proof is not for this minion's key")]
    Audience,
    #[error("the proof has no usable claim {}", short(.0))]
    NoClaim(String),
    #[error("the claim {} did not match: it is {}", short(.0), short(.1))]
    Mismatch(String, String),
    #[error("the proof is for another id: {}", short(.0))]
    OtherId(String),
    /// It is this late, since that join may be the one that the proof is for.
    #[error("{0}")]
    NoKeys(String),
    #[error("this key was revoked, so no proof admits it")]
    KeyRevoked,
    #[error("the instance {} has already joined, with another key or id", short(.0))]
    JoinedBefore(String),
    #[error("it does not have replace = true")]
    NotForReplacing,
    #[error("the accepted key did not come in by this join, so it is not replaced")]
    RivalDidNotJoin,
    #[error("the proof's iat is not later than that of the accepted key")]
    NotLater,
}

impl JoinRefusal {
    /// Whether the same machine may get in a little later. A denial would make it exit.
    pub fn may_pass(&self) -> bool {
        use Flaw::*;
        matches!(self, Self::Empty | Self::Of(_, NoKeys(_) | UnknownKey | Expired | Early))
    }

    /// Of several joins, the one that a proof came nearest to says most.
    pub(super) fn is_further_than(&self, flaw: &Flaw) -> bool {
        !matches!(self, Self::Of(_, own) if own >= flaw)
    }
}

/// A minion's text is cut to this many bytes, in messages and while its reply waits.
const LONGEST_QUOTE: usize = 100;

pub(super) fn quote(text: &str) -> String {
    text.char_indices().take_while(|(at, _)| *at < LONGEST_QUOTE).map(|(_, it)| it).collect()
}

fn short(text: &str) -> Escaped<'_> {
    Escaped(&text.as_bytes()[..text.len().min(LONGEST_QUOTE)])
}
