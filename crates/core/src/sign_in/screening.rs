//! Gathers the facts about an offered key for [`evaluate`]: it checks the proof, and asks the hook.

use std::net::IpAddr;

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::{DecidedBy, Facts, Judgement, KeyState, RuleAction, evaluate};

use super::host_rule::{HostRule, RuleAnswer};
use super::proof::{Proof, ProofRefusal};
use super::verdict::{Applicant, Verdict};
use super::{Auth, Policy};
use crate::audit::{Actor, By};
use crate::state::{Folder, StoreError};
use crate::store::{Action, StoredKey};
use crate::tokens::{TokenName, TokenRefusal};

/// The judgement of an offered key, and what goes with it.
pub(super) struct Advice {
    pub judgement: Judgement,
    /// The key is new or pending, and the rules have a say.
    pub is_undecided: bool,
    /// What admits it, in place of any stored key.
    pub proof: Option<Proof>,
    /// What an operator should know if it does not get in.
    pub remark: Option<String>,
    /// The answer, if nothing is to be stored.
    pub verdict: Option<Verdict>,
}

/// What a sign-in remembers of its token and the hook. Its key is judged again after each change
/// and each lost race.
pub(super) struct Screening<'a> {
    auth: &'a Auth,
    policy: &'a Policy,
    applicant: &'a Applicant,
    address: IpAddr,
    refusal: Option<ProofRefusal>,
    has_met_own_use: bool,
    /// Whether the hook was told of a token, and its answer.
    answer: Option<(bool, RuleAnswer)>,
}

impl Policy {
    /// The facts that the settings give.
    pub(super) fn facts<'a>(&'a self, id: &'a MinionId, address: IpAddr) -> Facts<'a> {
        Facts {
            open_mode: self.rules.open_mode,
            auto_accept: self.rules.autosign.auto_accept,
            files: Some(&self.autosign),
            ..Facts::new(id, address, &self.rules.ordered)
        }
    }
}

impl Applicant {
    /// Whether the rules, the hook and a token have a say. They have none on a key that could
    /// never be stored.
    fn is_screened(&self, facts: &Facts<'_>, policy: &Policy) -> bool {
        let is_stored = facts.stored.is_some_and(|stored| stored.same_key);
        facts.settled().is_none() && (is_stored || policy.rules.new_keys.check(&self.key).is_ok())
    }
}

impl Advice {
    pub(super) fn new(applicant: &Applicant, facts: &Facts<'_>, policy: &Policy) -> Self {
        let judgement = evaluate(facts);
        let is_undecided = applicant.is_screened(facts, policy) && !facts.is_rival();
        let verdict = judgement.rejects_address().filter(|_| is_undecided).map(|number| {
            Verdict::refused(format_args!("rule {number} rejects it from this address"))
        });
        Self { judgement, is_undecided, proof: None, remark: None, verdict }
    }

    /// Whom the audit log names for `action`.
    pub(super) fn actor(&self, action: &Action, address: IpAddr) -> Actor {
        let (by, name) = match (action.target(), self.judgement.by) {
            (None | Some(Folder::Denied), _) => (By::Minion, None),
            (_, DecidedBy::Rule) => (By::Rule, self.judgement.rule.map(|it| it.number.to_string())),
            (_, DecidedBy::Hook) => (By::Hook, None),
            (_, DecidedBy::Token | DecidedBy::Join) => {
                self.proof.as_ref().map_or((By::Token, None), Proof::actor)
            }
            (_, DecidedBy::OpenMode) => (By::OpenMode, None),
            (Some(Folder::Pending), _) => (By::Minion, None),
            (Some(Folder::Accepted | Folder::Rejected), _) => (By::Autosign, None),
        };
        Actor { name, ..Actor::sign_in(by, address) }
    }
}

/// Says what stops a key, if the autoreject file, a rule or the hook does.
fn explain(judgement: Judgement) -> Option<String> {
    let who = match (judgement.by, judgement.action) {
        (_, RuleAction::Accept) => return None,
        (DecidedBy::AutorejectFile, RuleAction::Hold) => "a fault in the autoreject file".into(),
        (DecidedBy::AutorejectFile, _) => "the autoreject file".into(),
        (DecidedBy::Hook, _) => "the policy hook".into(),
        _ => format!("rule {}", judgement.rule?.number),
    };
    Some(format!("{who} {}s it", judgement.action.name()))
}

impl<'a> Screening<'a> {
    pub(super) fn new(
        auth: &'a Auth,
        policy: &'a Policy,
        applicant: &'a Applicant,
        address: IpAddr,
    ) -> Self {
        Self {
            auth,
            policy,
            applicant,
            address,
            refusal: None,
            has_met_own_use: false,
            answer: None,
        }
    }

    /// Says once that this very minion has used its token. If it asks several nodes at once,
    /// another has accepted its key since that was looked up here.
    pub(super) fn has_just_met_own_use(&mut self) -> bool {
        matches!(self.refusal, Some(ProofRefusal::Token(TokenRefusal::UsedBefore(_))))
            && !std::mem::replace(&mut self.has_met_own_use, true)
    }

    /// Adds the fleet's policy, the token and the hook to `facts`, and judges the key.
    pub(super) async fn advise(
        &mut self,
        mut facts: Facts<'_>,
        found: Option<&StoredKey>,
    ) -> Result<Advice, StoreError> {
        let (applicant, policy) = (self.applicant, self.policy);
        let is_accepted = facts.is(KeyState::Accepted) && !facts.is_rival();
        if !is_accepted && let Some(why) = policy.disagreement(&**self.auth.keys()) {
            return Ok(self.barred(facts, why));
        }
        if !applicant.is_screened(&facts, policy) {
            return Ok(Advice::new(applicant, &facts, policy));
        }
        let accepted = found.filter(|_| facts.is(KeyState::Accepted));
        let rival = accepted.and_then(|found| found.key.as_ref()?.as_ref().ok());
        // Boxed, so that the sign-in of an accepted key does not pay for their size.
        let proof = Box::pin(self.proof(rival)).await?;
        facts.proof = proof.as_ref().map(Proof::decider);
        Ok(Box::pin(self.screen(facts, proof)).await)
    }

    /// For a node whose policy is not the fleet's.
    fn barred(&self, facts: Facts<'_>, why: String) -> Advice {
        let facts = Facts { differs_from_fleet: true, ..facts };
        let mut advice = Advice::new(self.applicant, &facts, self.policy);
        let may_displace = self.applicant.has_proof() || facts.open_mode;
        if !facts.is_rival() {
            advice.remark = Some(why);
        } else if may_displace && advice.judgement.by == DecidedBy::FleetPolicy {
            // A denial would make the minion exit, although another node may let it in.
            advice.verdict = Some(Verdict::retry(why));
        }
        advice
    }

    async fn screen(&mut self, mut facts: Facts<'_>, proof: Option<Proof>) -> Advice {
        let (applicant, policy) = (self.applicant, self.policy);
        let (mut advice, mut failure) = (Advice::new(applicant, &facts, policy), None);
        // Only the hook's answer may undo this advice. A rule file can change at any moment, and
        // a second look without that answer could let a key past the hook.
        if let Some(hook) = policy.host_rule.as_ref().filter(|_| !advice.judgement.stops()) {
            facts.hook = self
                .ask(hook, proof.as_ref().and_then(Proof::token))
                .await
                .unwrap_or_else(|error| {
                    failure = Some(format!("the policy hook failed: {error}"));
                    Some(RuleAction::Hold)
                });
            // A file that cannot be read just now must not turn the hook's rejection into a hold.
            let files =
                facts.files.filter(|_| facts.hook.is_none_or(|it| it == RuleAction::Accept));
            advice = Advice::new(applicant, &Facts { files, ..facts }, policy);
        }
        let judgement = advice.judgement;
        // Where only Salt's own files decide, the outcome needs no remark.
        let has_more = policy.host_rule.is_some() || !facts.rules.is_empty();
        let is_explained = facts.proof.is_some() || (advice.is_undecided && has_more);
        let stop = failure.or_else(|| explain(judgement).filter(|_| is_explained));
        if facts.is_rival() && judgement.action == RuleAction::Hold {
            // A denial would make the minion exit, and the hold may be over at its next sign-in.
            advice.verdict = stop.as_ref().map(Verdict::retry);
        }
        if let Some(ProofRefusal::Join(refusal)) = &self.refusal
            && facts.is_rival()
            && refusal.may_pass()
        {
            advice.verdict = Some(Verdict::retry(refusal));
        }
        advice.remark = stop.or(self.refusal.as_ref().map(ToString::to_string));
        Advice { proof: proof.filter(|it| judgement.by == it.decider()), ..advice }
    }

    async fn proof(&mut self, rival: Option<&PublicKey>) -> Result<Option<Proof>, StoreError> {
        if self.refusal.is_some() {
            return Ok(None);
        }
        let claim = self.applicant.claim(self.address);
        let checked = self.auth.check_proof(self.applicant, claim, rival).await?.transpose();
        Ok(checked.map_err(|refusal| self.refusal = Some(refusal)).unwrap_or_default())
    }

    /// Asks the hook once, and again only if another minion has taken the token meanwhile.
    async fn ask(&mut self, hook: &HostRule, token: Option<TokenName>) -> RuleAnswer {
        let earlier = self.answer.as_ref().filter(|(told, _)| *told == token.is_some());
        if let Some((_, answer)) = earlier {
            return answer.clone();
        }
        let answer = hook(self.applicant.offer(self.address, token)).await;
        let metrics = &self.auth.metrics();
        match &answer {
            Ok(_) => {
                metrics.hook_answers.inc();
                self.auth.hook_calls.succeeded(None);
            }
            Err(failure) => {
                metrics.hook_failures.inc();
                self.auth.hook_calls.failed(&self.applicant.id, failure);
                let what = "the policy hook fails, so new keys stay pending";
                self.auth.telemetry.trouble(what, failure);
            }
        }
        self.answer = Some((token.is_some(), answer.clone()));
        answer
    }
}
