//! What a minion brings to be let in: a join token, or the signed word of its platform.

use std::time::Duration;

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::policy::DecidedBy;
use saltgate_proto::wire::value::Map;
use tokio::time::Instant;

use super::verdict::Applicant;
use super::{Auth, Policy};
use crate::audit::By;
use crate::instances::Joined;
use crate::joins::{Evidence, JoinRefusal};
use crate::limits::Rate;
use crate::state::StoreError;
use crate::store::NodeStore;
use crate::tls::ClientChain;
use crate::tokens::{Claim, Ticket, TokenName, TokenRefusal};

/// Replies to sign-ins that bring a proof and do not get in: so many a second, and the first burst.
const FAILED_PROOF_RATE: (u32, u32) = (50, 200);
/// The longest that a further one waits. Salt's default `auth_timeout` is 5 s.
const LONGEST_DELAY: Duration = Duration::from_secs(3);

/// One that would admit its minion, if no other takes it first.
pub(super) enum Proof {
    Token(Ticket),
    /// With the names of its join and its instance.
    Join(Joined, String),
}

#[derive(Clone, thiserror::Error, Debug)]
pub(super) enum ProofRefusal {
    #[error(transparent)]
    Token(#[from] TokenRefusal),
    #[error(transparent)]
    Join(#[from] JoinRefusal),
}

type Checked = Result<Result<Proof, ProofRefusal>, StoreError>;

impl Proof {
    pub(super) fn decider(&self) -> DecidedBy {
        if let Self::Token(_) = self { DecidedBy::Token } else { DecidedBy::Join }
    }

    /// For the audit log.
    pub(super) fn actor(&self) -> (By, Option<String>) {
        match self {
            Self::Token(ticket) => (By::Token, Some(ticket.name.to_string())),
            Self::Join(_, name) => (By::Join, Some(name.clone())),
        }
    }

    pub(super) fn token(&self) -> Option<TokenName> {
        if let Self::Token(ticket) = self { Some(ticket.name) } else { None }
    }
}

/// Slows a flood of bad proofs, whose signed replies would take RSA time from accepted minions.
/// No reply is dropped, since a whole fleet's proofs fail if their issuer is out of reach.
pub(super) struct FailedProofs(Rate);

impl FailedProofs {
    pub(super) fn new() -> Self {
        Self(Rate::new(FAILED_PROOF_RATE.0, FAILED_PROOF_RATE.1))
    }

    /// It leaves the reply at least a third of `sign_in_wait`.
    pub(super) async fn wait_for_turn(&self, arrived: Instant, sign_in_wait: Duration) {
        // Equal delays would keep a flood in waves.
        let delay = LONGEST_DELAY.min(sign_in_wait * 2 / 3).mul_f32(rand::random_range(0.5..1.0));
        if self.0.take().is_err() && arrived + delay > Instant::now() {
            tokio::time::sleep_until(arrived + delay).await;
        }
    }
}

impl Applicant {
    pub(super) fn has_proof(&self) -> bool {
        self.token.is_some() || self.attested.is_some()
    }

    /// Checks a platform's word, unless the key is accepted. Its polls block.
    pub(super) async fn check_evidence(
        &mut self,
        evidence: &Evidence,
        keys: &dyn NodeStore,
        policy: &Policy,
    ) {
        if !self.is_accepted(keys.find(&self.id).await.ok().flatten().as_deref()) {
            self.attested = Some(policy.rules.joins.attest(evidence, &self.id, &self.key).into());
        }
    }
}

impl Auth {
    /// A copy of the platform's word, unless the key is known to be accepted. It touches no file.
    pub(super) fn evidence(
        &self,
        applicant: &Applicant,
        grains: Option<&Map<'_>>,
        chain: Option<&ClientChain>,
        policy: &Policy,
    ) -> Option<Evidence> {
        let is_new = || !applicant.is_accepted(self.keys().remembered(&applicant.id).as_deref());
        let may_have_any = grains.is_some() || chain.is_some();
        (may_have_any && is_new()).then(|| policy.rules.joins.evidence(grains, chain))?
    }

    /// `rival` is the id's accepted key. Of a token and a platform's word, either is enough.
    pub(super) async fn check_proof(
        &self,
        applicant: &Applicant,
        claim: Option<Claim<'_>>,
        rival: Option<&PublicKey>,
    ) -> Result<Option<Result<Proof, ProofRefusal>>, StoreError> {
        let mut checked = None;
        if let Some(claim) = claim {
            checked = Some(self.check_token_offer(claim, rival.is_some()).await?);
        }
        if applicant.attested.is_some() && !matches!(checked, Some(Ok(_))) {
            checked = Some(self.check_join(applicant, rival).await?);
        }
        Ok(checked)
    }

    async fn check_token_offer(&self, claim: Claim<'_>, displaces: bool) -> Checked {
        let mut checked = self.tokens.check(claim, displaces).await?;
        if checked.is_ok() && self.hear_of_removals().await? {
            checked = self.tokens.check(claim, displaces).await?;
        }
        let metrics = self.metrics();
        let checked = checked.inspect_err(|refusal| {
            match refusal {
                TokenRefusal::Unknown => metrics.unknown_tokens.inc(),
                TokenRefusal::Expired(_) => metrics.expired_tokens.inc(),
                TokenRefusal::Spent(_) | TokenRefusal::UsedBefore(_) => metrics.spent_tokens.inc(),
                _ => metrics.mismatched_tokens.inc(),
            };
        });
        Ok(checked.map(Proof::Token).map_err(Into::into))
    }

    async fn check_join(&self, applicant: &Applicant, rival: Option<&PublicKey>) -> Checked {
        let Applicant { id, key, text, attested, .. } = applicant;
        let checked = match attested.as_deref().unwrap_or(&Err(JoinRefusal::Malformed)) {
            Ok(attested) => {
                self.hear_of_removals().await?;
                let name = format!("{} {}", attested.join, attested.instance);
                let joined = attested.admits(&*self.instances, (id, key, text), rival).await?;
                joined.map(|joined| Proof::Join(joined, name.chars().take(256).collect()))
            }
            Err(refusal) => Err(refusal.clone()),
        };
        Ok(checked.inspect_err(|_| _ = self.metrics().refused_joins.inc()).map_err(Into::into))
    }

    /// A key file may have been removed by hand a moment ago. Junk causes no such wait. Says
    /// whether there are such files.
    pub(super) async fn hear_of_removals(&self) -> Result<bool, StoreError> {
        let has_files = !self.keys().records().is_shared();
        if has_files {
            self.telemetry.revoker.caught_up().await?;
        }
        Ok(has_files)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_reply_past_the_burst_waits_unless_its_time_is_short() {
        let proofs = FailedProofs::new();
        let goes_at_once =
            |wait| proofs.wait_for_turn(Instant::now(), wait).now_or_never().is_some();
        let at_once = (0..10_000).take_while(|_| goes_at_once(Duration::from_secs(60))).count();
        assert!((200..10_000).contains(&at_once), "{at_once}");
        assert!((0..1000).all(|_| goes_at_once(Duration::ZERO)));
    }
}
