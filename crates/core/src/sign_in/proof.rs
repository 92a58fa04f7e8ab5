//! What a minion brings to be let in: a join token, or the signed word of its platform.

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::policy::DecidedBy;

use super::Auth;
use super::verdict::Applicant;
use crate::audit::By;
use crate::instances::Joined;
use crate::joins::JoinRefusal;
use crate::state::StoreError;
use crate::tokens::{Claim, Ticket, TokenName, TokenRefusal};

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

impl Auth {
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

    /// A key file may have been removed by hand a moment ago. Junk causes no such wait. Says whether
    /// there are such files.
    async fn hear_of_removals(&self) -> Result<bool, StoreError> {
        let has_files = !self.keys().records().is_shared();
        if has_files {
            self.telemetry.revoker.caught_up().await?;
        }
        Ok(has_files)
    }
}
