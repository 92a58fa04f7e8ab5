//! A sign-in that the gate cannot judge is left to the stock master behind it, if there is one.

use std::net::IpAddr;

use saltgate_proto::fault::{PassCause, PassReason};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::ShedCause;
use saltgate_proto::policy::RuleAction;
use saltgate_proto::policy::ordered::Ruling;

use super::screening::{Advice, KeyMatch};
use super::verdict::Applicant;
use super::{Auth, Policy};
use crate::state::StoreError;

/// Hears why the gate cannot judge a sign-in, and says whether the master may have it.
pub type MasterFallback = Box<dyn Fn(PassReason) -> bool + Send + Sync>;

/// Why the gate has no answer for a sign-in.
pub(super) enum Unanswered {
    Shed(ShedCause),
    LeftToMaster,
}

impl From<ShedCause> for Unanswered {
    fn from(cause: ShedCause) -> Self {
        Self::Shed(cause)
    }
}

impl Applicant {
    /// Whether the master is to decide, since it can read a rule that saltgate cannot.
    pub(super) fn is_left_for_rules(
        &self,
        standing: KeyMatch,
        advice: &Advice,
        address: IpAddr,
        policy: &Policy,
    ) -> bool {
        let fallback = self.fallback.as_ref().filter(|_| standing == KeyMatch::Undecided);
        fallback.is_some_and(|fallback| {
            let doubt = policy.doubt(&self.id, address, advice, self.odd_grain.as_deref());
            doubt.is_some_and(|what| fallback(PassCause::RuleFile.because(what)))
        })
    }
}

impl Policy {
    /// The rule that only the master can apply, if it could change what becomes of a key that is
    /// new or pending.
    pub(super) fn doubt(
        &self,
        id: &MinionId,
        address: IpAddr,
        advice: &Advice,
        odd_grain: Option<&str>,
    ) -> Option<String> {
        if advice.rule(id, self) != RuleAction::Hold {
            return None;
        }
        let doubt = self.autosign.doubt(id, odd_grain)?;
        let ruling = Ruling::first(&self.rules.ordered, id, address);
        ruling.is_none_or(|ruling| ruling.action == RuleAction::Accept).then_some(doubt)
    }
}

impl Auth {
    /// Whether the master is to decide, since it may be able to use the file that failed here.
    pub(super) fn is_left_for_store(
        &self,
        applicant: &Applicant,
        policy: &Policy,
        error: &StoreError,
    ) -> bool {
        // The master would believe a stub that is older than the key's revocation.
        let lacks_stub =
            || matches!(policy.autosign.stub(self.store().disk(), &applicant.id), Ok(None));
        let fallback = applicant.fallback.as_ref().filter(|_| error.is_of_layout() && lacks_stub());
        fallback.is_some_and(|fallback| {
            fallback(PassCause::KeyFolder.because(format_args!("saltgate cannot use {error}")))
        })
    }
}
