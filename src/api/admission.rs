//! The host's own say in who gets in.

use std::fmt;
use std::net::IpAddr;

use saltgate_core::sign_in::{Offer, TextGrains};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::policy::RuleAction;

use super::MinionId;

/// A minion whose key is not accepted yet. All but its address is only what it claims: a sign-in
/// does not prove that the sender holds the private key.
pub struct Applicant {
    id: MinionId,
    address: IpAddr,
    pem: String,
    fingerprint: String,
    grains: TextGrains,
}

/// What the rule given to [`Builder::admission`](crate::Builder::admission) says of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Admission {
    /// Accept it, unless the autoreject file or a `[[rule]]` in the settings stops it first.
    Accept,
    /// Keep it pending, whatever would accept it. The rule is asked again at the next sign-in.
    Hold,
    /// Reject it. The minion exits, and its id stays shut until the key is deleted.
    Reject,
    /// Leave it to a join token or the settings. By default they keep it pending.
    Abstain,
}

impl Applicant {
    /// The id that it claims.
    pub fn id(&self) -> &MinionId {
        &self.id
    }

    /// Where the sign-in came from.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Its public key.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// The fingerprint of its key, as [`Key::fingerprint`](crate::Key::fingerprint) gives it.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// One of its `autosign_grains`, if that is text and not the join token. They travel in clear.
    pub fn grain(&self, name: &str) -> Option<&str> {
        self.grains.iter().find(|(each, _)| each == name).map(|(_, value)| &**value)
    }

    pub(super) fn new(Offer { id, text, address, grains, .. }: Offer) -> Self {
        let fingerprint = Fingerprint::of_file(&text).map(|it| it.to_string()).unwrap_or_default();
        let pem = String::from_utf8_lossy(&text).into();
        Self { id: MinionId(id), address, pem, fingerprint, grains }
    }
}

/// Grains may be passwords.
impl fmt::Debug for Applicant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Applicant");
        shown.field("id", &self.id).field("address", &self.address).finish_non_exhaustive()
    }
}

impl Admission {
    pub(super) fn rule(self) -> Option<RuleAction> {
        match self {
            Self::Accept => Some(RuleAction::Accept),
            Self::Hold => Some(RuleAction::Hold),
            Self::Reject => Some(RuleAction::Reject),
            Self::Abstain => None,
        }
    }
}
