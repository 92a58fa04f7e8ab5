//! A sign-in that saltgate cannot judge is left to the master behind this node, if there is one.

use std::net::IpAddr;

use saltgate_proto::fault::{PassCause, PassReason};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::ShedCause;
use saltgate_proto::policy::{Facts, Judgement, RuleAction, evaluate};

use super::screening::Advice;
use super::verdict::Applicant;
use super::{Auth, Policy};
use crate::state::StoreError;

/// Hears why saltgate cannot judge a sign-in, and says whether the master may have it.
pub type MasterFallback = Box<dyn Fn(PassReason) -> bool + Send + Sync>;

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
        fallback: Option<&MasterFallback>,
        advice: &Advice,
        address: IpAddr,
        policy: &Policy,
    ) -> bool {
        fallback.filter(|_| advice.is_undecided).is_some_and(|fallback| {
            let doubt =
                policy.doubt(&self.id, address, advice.judgement, self.odd_grain.as_deref());
            doubt.is_some_and(|what| fallback(PassCause::RuleFile.because(what)))
        })
    }
}

impl Policy {
    /// Whether each new key must pass a check that the master would skip.
    pub(super) fn needs_saltgate(&self) -> bool {
        self.rules.hook.is_some() || self.rules.caps.accepted.is_some()
    }

    /// Whether an ordered rule rejects or holds the key. The master knows nothing of those rules.
    pub(super) fn rule_stops(&self, id: &MinionId, address: IpAddr) -> bool {
        evaluate(&Facts::new(id, address, &self.rules.ordered)).stops()
    }

    /// The rule that only the master can apply, if it could change what becomes of a key that is
    /// new or pending.
    pub(super) fn doubt(
        &self,
        id: &MinionId,
        address: IpAddr,
        judgement: Judgement,
        odd_grain: Option<&str>,
    ) -> Option<String> {
        let doubt =
            (judgement.action == RuleAction::Hold).then(|| self.autosign.doubt(id, odd_grain))?;
        doubt.filter(|_| !self.rule_stops(id, address))
    }
}

impl Auth {
    /// Whether the master is to decide, since it may be able to use the file that failed here.
    pub(super) fn is_left_for_store(
        &self,
        applicant: &Applicant,
        fallback: Option<&MasterFallback>,
        policy: &Policy,
        error: &StoreError,
    ) -> bool {
        // The master would believe a stub that is older than the key's revocation.
        let lacks_stub =
            || matches!(policy.autosign.stub(self.store().disk(), &applicant.id), Ok(None));
        let fallback = fallback.filter(|_| error.is_of_layout() && lacks_stub());
        fallback.is_some_and(|fallback| {
            fallback(PassCause::KeyFolder.because(format_args!("saltgate cannot use {error}")))
        })
    }
}
