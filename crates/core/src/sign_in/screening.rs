//! What the ordered rules, the hook and a join token make of a key that is not accepted yet.
//!
//! The autoreject file, the rules and the hook can each stop it, in that order. If none does, one
//! voice for it is enough.

use std::net::IpAddr;
use std::sync::Arc;

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::RuleAction;
use saltgate_proto::policy::ordered::Ruling;

use super::verdict::{Applicant, Verdict};
use super::{Auth, Policy};
use crate::audit::{Actor, By};
use crate::state::{Folder, StoreError};
use crate::store::StoredKey;
use crate::tokens::{Ticket, TokenRefusal};

/// What speaks for or against an applicant, besides the rule files.
#[derive(Default)]
pub(super) struct Advice {
    /// A stub or a grain admits it.
    pub vouched: bool,
    /// What is to become of it, whatever autosigning says, and who says so.
    pub said: Option<(RuleAction, Actor)>,
    /// This node may accept no key, not even in open mode.
    pub is_barred: bool,
    /// The token that admits it, in place of any stored key.
    pub ticket: Option<Ticket>,
    /// What an operator should know if it does not get in.
    pub remark: Option<String>,
    /// The answer, if nothing is to be stored.
    pub verdict: Option<Verdict>,
}

/// How an offered key relates to the stored one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyMatch {
    /// It is accepted, its id is rejected, or it could never be stored.
    Settled,
    /// It is new or pending.
    Undecided,
    /// The id has another key, in this folder. What is said of a rival must not touch that key.
    Rival(Folder),
}

/// One sign-in's questions, which may come up again after a change or a lost race.
pub(super) struct Screening<'a> {
    auth: &'a Auth,
    policy: &'a Policy,
    applicant: &'a Applicant,
    address: IpAddr,
    refusal: Option<TokenRefusal>,
    /// The hook's answer, and whether it was told of a token.
    answer: Option<(bool, Result<Option<RuleAction>, String>)>,
}

impl Advice {
    pub(super) fn rule(&self, id: &MinionId, policy: &Policy) -> RuleAction {
        let said = self.said.as_ref().map(|(rule, _)| *rule);
        said.unwrap_or_else(|| policy.autosign.rule(id, self.vouched))
    }

    /// What can be said without a token or the hook.
    pub(super) fn of_rules(id: &MinionId, address: IpAddr, policy: &Policy) -> Self {
        let screened = policy.autosign.rule(id, true);
        if screened != RuleAction::Accept {
            let (by, who) = match screened {
                RuleAction::Reject => (By::Autosign, "the autoreject file"),
                _ => (By::Minion, "a fault in the autoreject file"),
            };
            return Self::saying(screened, Actor::sign_in(by, address), who);
        }
        let Some(Ruling { number, action, by_address }) =
            Ruling::first(&policy.rules.ordered, id, address)
        else {
            return Self::default();
        };
        // A stored rejection would let anyone at that address shut out an id for good.
        let verdict = (action == RuleAction::Reject && by_address)
            .then(|| Verdict::refused(format_args!("rule {number} rejects it from this address")));
        let actor = Actor::sign_in(By::Rule, address).named(number.to_string());
        Self { verdict, ..Self::saying(action, actor, format_args!("rule {number}")) }
    }

    fn saying(rule: RuleAction, actor: Actor, who: impl std::fmt::Display) -> Self {
        let remark = (rule != RuleAction::Accept).then(|| format!("{who} {}s it", rule.name()));
        Self { said: Some((rule, actor)), remark, ..Self::default() }
    }

    pub(super) fn stops(&self) -> bool {
        matches!(self.said, Some((RuleAction::Reject | RuleAction::Hold, _)))
    }
}

impl KeyMatch {
    pub(super) fn of(
        applicant: &Applicant,
        found: Option<&Arc<StoredKey>>,
        policy: &Policy,
    ) -> Self {
        let is_same =
            found.is_some_and(|it| matches!(&it.key, Some(Ok(key)) if *key == applicant.key));
        match (found.map(|found| found.seen.folder), is_same) {
            _ if policy.rules.open_mode => Self::Settled,
            (Some(Folder::Pending), true) => Self::Undecided,
            (Some(Folder::Rejected), _) | (_, true) => Self::Settled,
            _ if policy.rules.new_keys.check(&applicant.key).is_err() => Self::Settled,
            (folder, _) => folder.map_or(Self::Undecided, Self::Rival),
        }
    }
}

impl<'a> Screening<'a> {
    pub(super) fn new(
        auth: &'a Auth,
        policy: &'a Policy,
        applicant: &'a Applicant,
        address: IpAddr,
    ) -> Self {
        Self { auth, policy, applicant, address, refusal: None, answer: None }
    }

    pub(super) async fn advise(
        &mut self,
        found: Option<&Arc<StoredKey>>,
    ) -> Result<Advice, StoreError> {
        if let Some(advice) = self.barred(found) {
            return Ok(advice);
        }
        let standing = KeyMatch::of(self.applicant, found, self.policy);
        if standing == KeyMatch::Settled {
            return Ok(Advice::default());
        }
        let ticket = self.ticket(standing == KeyMatch::Rival(Folder::Accepted)).await?;
        let is_screened = standing == KeyMatch::Undecided
            && (!self.policy.rules.ordered.is_empty() || self.policy.host_rule.is_some());
        let mut advice = match ticket.is_some() || is_screened {
            true => Box::pin(self.screen(ticket)).await,
            false => Advice::default(),
        };
        if standing != KeyMatch::Undecided && advice.stops() {
            // A denial would make it exit, and a hold may be over at its next sign-in.
            let is_held = advice.said.take().is_some_and(|(rule, _)| rule == RuleAction::Hold);
            advice.verdict = advice.remark.as_ref().filter(|_| is_held).map(Verdict::retry);
        }
        advice.remark = advice.remark.or(self.refusal.map(|refusal| refusal.to_string()));
        Ok(advice)
    }

    /// On a node whose policy is not the fleet's, none of its rules applies.
    fn barred(&self, found: Option<&Arc<StoredKey>>) -> Option<Advice> {
        let folder = found.map(|found| found.seen.folder);
        let is_same =
            found.is_some_and(|it| matches!(&it.key, Some(Ok(key)) if *key == self.applicant.key));
        if is_same && folder == Some(Folder::Accepted) {
            return None;
        }
        let why = self.auth.disagreement(self.policy)?;
        // A denial would make it exit, although its token or open mode may let it in elsewhere.
        let is_rival = !is_same && matches!(folder, Some(Folder::Accepted | Folder::Pending));
        let may_displace = self.applicant.token.is_some() || self.policy.rules.open_mode;
        Some(Advice {
            said: Some((RuleAction::Hold, Actor::sign_in(By::Minion, self.address))),
            is_barred: true,
            verdict: (is_rival && may_displace).then(|| Verdict::retry(&why)),
            remark: (folder.is_none() || is_same).then_some(why),
            ..Advice::default()
        })
    }

    async fn screen(&mut self, ticket: Option<Ticket>) -> Advice {
        let ruled = Advice::of_rules(&self.applicant.id, self.address, self.policy);
        if ruled.stops() {
            return ruled;
        }
        let hook = Actor::sign_in(By::Hook, self.address);
        let asked = match self.ask(ticket.as_ref()).await {
            Ok(None) => Advice::default(),
            Ok(Some(rule)) => Advice::saying(rule, hook, "the policy hook"),
            Err(failure) => Advice {
                said: Some((RuleAction::Hold, hook)),
                remark: Some(format!("the policy hook failed: {failure}")),
                ..Advice::default()
            },
        };
        match ticket {
            _ if asked.stops() => asked,
            // A token that has travelled is spent, even if something else would admit its minion.
            Some(ticket) => {
                let actor =
                    Actor::sign_in(By::Token, self.address).named(ticket.name().to_string());
                Advice {
                    said: Some((RuleAction::Accept, actor)),
                    ticket: Some(ticket),
                    ..Advice::default()
                }
            }
            None if ruled.said.is_some() => ruled,
            None => asked,
        }
    }

    async fn ticket(&mut self, displaces: bool) -> Result<Option<Ticket>, StoreError> {
        let Some(claim) = self.applicant.claim(self.address).filter(|_| self.refusal.is_none())
        else {
            return Ok(None);
        };
        let counts = &self.auth.metrics().enrolment;
        let mut checked = Box::pin(self.auth.tokens.check(claim, displaces)).await?;
        // A key file may have been removed by hand a moment ago. Junk tokens cause no such wait.
        if checked.is_ok() && !self.auth.store().is_shared() {
            self.auth.telemetry.revoker.caught_up().await?;
            checked = Box::pin(self.auth.tokens.check(claim, displaces)).await?;
        }
        let checked = checked.inspect_err(|&refusal| {
            self.refusal = Some(refusal);
            match refusal {
                TokenRefusal::Unknown => counts.unknown_tokens.inc(),
                TokenRefusal::Expired(_) => counts.expired_tokens.inc(),
                TokenRefusal::Spent(_) | TokenRefusal::UsedBefore(_) => counts.spent_tokens.inc(),
                _ => counts.mismatched_tokens.inc(),
            };
        });
        Ok(checked.ok())
    }

    /// An answer that rested on a token does not outlive the loss of that token to a rival.
    async fn ask(&mut self, ticket: Option<&Ticket>) -> Result<Option<RuleAction>, String> {
        let Some(host_rule) = &self.policy.host_rule else { return Ok(None) };
        if let Some((_, answer)) =
            self.answer.as_ref().filter(|(told, _)| *told == ticket.is_some())
        {
            return answer.clone();
        }
        let answer = host_rule(self.applicant.offer(self.address, ticket.map(Ticket::name))).await;
        let counts = &self.auth.metrics().enrolment;
        match &answer {
            Ok(_) => {
                counts.answered_calls.inc();
                self.auth.hook_calls.succeeded(None);
            }
            Err(failure) => {
                counts.failed_calls.inc();
                self.auth.hook_calls.failed(&self.applicant.id, failure);
                self.auth
                    .telemetry
                    .trouble("the policy hook fails, so new keys stay pending", failure);
            }
        }
        self.answer = Some((ticket.is_some(), answer.clone()));
        answer
    }
}
