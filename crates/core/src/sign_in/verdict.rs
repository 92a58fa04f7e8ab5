//! Decides a sign-in against the store, and makes the change that the decision calls for.

use std::net::IpAddr;

use saltgate_proto::crypto::{KeyError, Pem, PublicKey};
use saltgate_proto::id::{IdError, MinionId};
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::policy::{Decision, Facts, KeyState, Stored, decide};
use saltgate_proto::text;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::reply::Ret;
use saltgate_proto::wire::request::SignIn;
use saltgate_proto::wire::value::Map;

use super::host_rule::{Offer, TextGrains, text_grains};
use super::leaving::{MasterFallback, Unanswered};
use super::screening::{Advice, Screening};
use super::{Auth, Policy};
use crate::joins::{Attested, JoinRefusal};
use crate::limits::Class;
use crate::state::{Folder, Layout, StoreError};
use crate::store::{
    Action, Change, ChangeError, CommitError, KeyVersion, NodeStore, Store, StoredKey,
};
use crate::tokens::{Claim, TokenName, TokenOffer};

/// Each round makes one change or loses one race, and a sign-in needs two at most if left alone.
const ROUNDS: usize = 6;

/// A minion with a usable id and key.
pub(super) struct Applicant {
    pub id: MinionId,
    pub key: PublicKey,
    /// The PEM block alone: no other text from a minion reaches the disk.
    pub text: Vec<u8>,
    pub grains_admit: bool,
    pub token: Option<Box<TokenOffer>>,
    /// What its platform says of it. The proof of an accepted key is not checked.
    pub attested: Option<Box<Result<Attested, JoinRefusal>>>,
    /// Kept only for the hook.
    pub grains: TextGrains,
    /// A grain whose value only Python can compare.
    pub odd_grain: Option<String>,
}

pub(super) enum Verdict {
    /// The key is accepted in the file `seen`, which is safely on disk.
    Accept { id: MinionId, key: PublicKey, seen: KeyVersion, class: Class },
    Decline {
        ret: Ret,
        outcome: Outcome,
        reason: Option<String>,
        /// The key is pending, and must wait for a person.
        is_held: bool,
    },
}

pub(super) enum Next {
    Done(Verdict),
    Change(Action),
}

impl Applicant {
    /// Fails with what is wrong with the id or the key. It reads no file, and so
    /// [`Applicant::check_grains`] is still to do.
    pub(super) fn new(
        id: Result<MinionId, IdError>,
        request: &SignIn<'_>,
        policy: &Policy,
    ) -> Result<Self, String> {
        let id = id.map_err(|fault| fault.to_string())?;
        let key = PublicKey::from_pem(request.public_key).map_err(|fault| fault.to_string())?;
        let offered = text::decode(request.public_key);
        let mut text = Pem::find(&offered).ok_or_else(|| KeyError::NotPem.to_string())?.text();
        text.extend(offered.ends_with('\n').then_some('\n'));
        text.shrink_to_fit();
        let grains = request.grains.as_ref().filter(|_| policy.host_rule.is_some());
        let grains = grains.map(text_grains).unwrap_or_default();
        let token = request.grains.as_ref().and_then(TokenOffer::among);
        Ok(Self {
            id,
            key,
            text: text.into(),
            grains_admit: false,
            token: token.map(Box::new),
            attested: None,
            grains,
            odd_grain: None,
        })
    }

    /// Compares the offered grains with `autosign_grains_dir`. It blocks.
    pub(super) fn check_grains(mut self, offered: Option<&Map<'_>>, policy: &Policy) -> Self {
        self.grains_admit = offered.is_some_and(|it| policy.autosign.grains_admit(it));
        self.odd_grain = offered.and_then(|it| policy.autosign.odd_grain(it));
        self
    }

    /// The facts about this key, but for the fleet's policy, the token and the hook.
    pub(super) fn facts<'a>(
        &'a self,
        found: Option<&StoredKey>,
        is_vouched_for: bool,
        address: IpAddr,
        policy: &'a Policy,
    ) -> Facts<'a> {
        Facts { stored: self.compare(found), is_vouched_for, ..policy.facts(&self.id, address) }
    }

    /// Whether `found` is this very key, accepted.
    pub(super) fn is_accepted(&self, found: Option<&StoredKey>) -> bool {
        self.compare(found).is_some_and(|it| it.same_key && it.state == KeyState::Accepted)
    }

    fn compare(&self, found: Option<&StoredKey>) -> Option<Stored> {
        let same_key = matches!(&found?.key, Some(Ok(key)) if *key == self.key);
        Some(Stored { state: found?.seen.folder.state()?, same_key })
    }

    pub(super) fn claim(&self, address: IpAddr) -> Option<Claim<'_>> {
        Some(Claim {
            token: self.token.as_deref()?,
            id: &self.id,
            key: &self.key,
            text: &self.text,
            address,
        })
    }

    pub(super) fn offer(&self, address: IpAddr, token: Option<TokenName>) -> Offer {
        let (id, text, grains) = (self.id.clone(), self.text.clone(), self.grains.clone());
        Offer { id, text, address, grains, token }
    }

    /// The next step, given what is stored. It changes nothing.
    pub(super) fn next(
        &self,
        keys: &dyn NodeStore,
        found: Option<&StoredKey>,
        advice: &mut Advice,
        class: Class,
        policy: &Policy,
    ) -> Result<Next, StoreError> {
        let Applicant { id, key, text, .. } = self;
        if let Some(Err(error)) = found.and_then(|found| found.key.as_ref()) {
            return Err(error.clone());
        }
        if let Some(verdict) = advice.verdict.take() {
            advice.remark = None;
            return Ok(Next::Done(verdict));
        }
        let decision = decide(self.compare(found), advice.judgement);
        if matches!(decision, Decision::Create(_) | Decision::Replace | Decision::Deny)
            && let Err(fault) = policy.rules.new_keys.check(key)
        {
            return Ok(Next::Done(Verdict::refused(fault)));
        }
        Ok(match (decision, found) {
            (Decision::Create(state), _) => Next::Change(Action::Create(state, text.clone())),
            (_, None) => Next::Done(Verdict::retry("the key is gone")),
            (Decision::Keep(KeyState::Accepted), Some(found)) => {
                let seen = found.seen;
                if !keys.is_durable(id, found) {
                    return Ok(Next::Change(Action::Confirm(seen)));
                }
                if let Some(leftover) = self.leftover(keys.store()) {
                    return Ok(Next::Change(Action::Delete(leftover)));
                }
                Next::Done(Verdict::Accept { id: id.clone(), key: key.clone(), seen, class })
            }
            (Decision::Keep(KeyState::Pending), _) => {
                let is_held = advice.judgement.stops();
                let (ret, outcome) = (Ret::Wait, Outcome::Pending);
                Next::Done(Verdict::Decline { ret, outcome, reason: None, is_held })
            }
            (Decision::Keep(KeyState::Rejected), _) => {
                Next::Done(Verdict::plain(Ret::Refuse, Outcome::Rejected))
            }
            (Decision::Move(state), Some(found)) => Next::Change(Action::Move(found.seen, state)),
            (Decision::Replace, Some(found)) => {
                Next::Change(Action::Replace(found.seen, KeyState::Accepted, text.clone()))
            }
            // The denied key is stored already. A minion that keeps trying causes no write.
            (Decision::Deny, Some(found)) if keys.has_denied(id, found, key) => {
                Next::Done(denial())
            }
            (Decision::Deny, _) => Next::Change(Action::Deny(text.clone())),
        })
    }

    /// A pending copy of an accepted key. Salt 3008 accepts in three unlocked steps, a sign-in
    /// between them leaves one, and 3008 then serves the minion nothing.
    fn leftover(&self, store: &Store) -> Option<KeyVersion> {
        let is_salts = store.disk().layout() == Layout::Flat;
        is_salts.then(|| store.copy_in(Folder::Pending, &self.id, &self.key))?
    }
}

impl Verdict {
    pub(super) fn refused(reason: impl ToString) -> Self {
        Self::plain(Ret::Refuse, Outcome::Refused).remarking(Some(reason.to_string()))
    }

    /// A refusal would make the minion exit, so a fault of ours is answered like a pending key.
    pub(super) fn retry(reason: impl ToString) -> Self {
        Self::plain(Ret::Wait, Outcome::Retry).remarking(Some(reason.to_string()))
    }

    fn plain(ret: Ret, outcome: Outcome) -> Self {
        Self::Decline { ret, outcome, reason: None, is_held: false }
    }

    fn remarking(mut self, remark: Option<String>) -> Self {
        if let (Self::Decline { reason, .. }, Some(remark)) = (&mut self, remark) {
            *reason = Some(reason.take().map(|reason| reason + "; ").unwrap_or_default() + &remark);
        }
        self
    }

    /// Whether the id's own key is settled, so that nothing is left for a stub to do.
    fn is_final(&self) -> bool {
        matches!(self, Self::Accept { .. } | Self::Decline { outcome: Outcome::Rejected, .. })
    }

    pub(super) fn class(&self) -> Class {
        match self {
            Self::Accept { class, .. } => *class,
            Self::Decline { .. } => Class::Other,
        }
    }
}

impl Auth {
    /// A store error never means "new minion": it ends in a retry. Its polls block.
    pub(super) async fn judge(
        &self,
        (applicant, fallback): (&Applicant, Option<&MasterFallback>),
        peer: Peer,
        policy: &Policy,
    ) -> Result<Verdict, Unanswered> {
        let settled = self.settle((applicant, fallback), peer, policy).await;
        match &settled {
            Ok(_) => self.reads.succeeded(Some(&applicant.id)),
            // An obstacle is a fault for just as long as it lasts.
            Err(error) if error.is_passing() || self.replier.keys.obstacle().is_some() => {}
            Err(error) if self.is_left_for_store(applicant, fallback, policy, error) => {
                return Err(Unanswered::LeftToMaster);
            }
            Err(error) => self.reads.failed(&applicant.id, error),
        }
        settled.unwrap_or_else(|error| Ok(Verdict::retry(error)))
    }

    async fn settle(
        &self,
        (applicant, fallback): (&Applicant, Option<&MasterFallback>),
        peer: Peer,
        policy: &Policy,
    ) -> Result<Result<Verdict, Unanswered>, StoreError> {
        let (id, keys, disk) = (&applicant.id, &self.replier.keys, self.store().disk());
        let stub = policy.autosign.stub(disk, id)?;
        let mut found = keys.find_for(id, &applicant.text).await?;
        let known = found.as_ref().is_some_and(|found| found.seen.folder == Folder::Accepted);
        let class = if known { Class::Known } else { Class::Other };
        let vouched = match stub.as_ref().filter(|stub| stub.valid && !known) {
            Some(stub) if !applicant.grains_admit => !self.outdates(stub, &applicant.key).await?,
            _ => applicant.grains_admit,
        };

        let mut screening = Screening::new(self, policy, applicant, peer.address);
        for _ in 0..ROUNDS {
            let facts = applicant.facts(found.as_deref(), vouched, peer.address, policy);
            let mut advice = screening.advise(facts, found.as_deref()).await?;
            if screening.has_just_met_own_use() {
                found = keys.find_anew(id).await?;
                continue;
            }
            // The master would believe a stub that is older than the key's revocation.
            if (stub.is_none() || vouched)
                && applicant.is_left_for_rules(fallback, &advice, peer.address, policy)
            {
                let is_too_fast = found.is_none() && policy.new_keys.take().is_err();
                let shed = is_too_fast.then_some(Unanswered::Shed(ShedCause::RateLimited));
                return Ok(Err(shed.unwrap_or(Unanswered::LeftToMaster)));
            }
            let action =
                match applicant.next(&**keys, found.as_deref(), &mut advice, class, policy)? {
                    Next::Change(action) => action,
                    Next::Done(verdict) => {
                        if let Some(stub) = stub.filter(|stub| !stub.valid || verdict.is_final()) {
                            stub.spend(disk)?;
                        }
                        if matches!(verdict, Verdict::Accept { .. }) {
                            self.catch_up_on_token(applicant, peer.address).await;
                        }
                        return Ok(Ok(verdict.remarking(advice.remark)));
                    }
                };
            if !matches!(action, Action::Confirm(_)) && policy.new_keys.take().is_err() {
                return Ok(Err(ShedCause::RateLimited.into()));
            }
            let denying = matches!(action, Action::Deny(_));
            let actor = advice.actor(&action, peer.address);
            let mut on_commit = None;
            if let Some(proof) = advice.proof {
                if policy.host_rule.is_some() {
                    // The hook may have taken seconds.
                    Box::pin(self.hear_of_removals()).await?;
                }
                // Rare steps are boxed, so that other sign-ins do not pay for their size.
                on_commit = Box::pin(self.take_proof(proof, applicant, &actor, &action)).await?;
                if on_commit.is_none() {
                    found = keys.find_anew(id).await?;
                    continue;
                }
            }
            let change = Change { id: id.clone(), action };
            let committed =
                self.committer.commit(change, actor, policy.rules.caps, on_commit).await;
            match &committed {
                Ok(_) => self.writes.succeeded(None),
                Err(CommitError::Change(ChangeError::Store(error)))
                    if !denying && self.is_left_for_store(applicant, fallback, policy, error) =>
                {
                    return Ok(Err(Unanswered::LeftToMaster));
                }
                Err(CommitError::Change(ChangeError::Store(it))) if !it.is_passing() => {
                    self.writes.failed(id, it);
                }
                Err(_) => {}
            }
            found = match committed {
                // The key is denied even if its copy could not be stored.
                _ if denying => return Ok(Ok(denial().remarking(advice.remark))),
                Ok(Some(found)) => Some(found),
                Ok(None) | Err(CommitError::Change(ChangeError::Conflict)) => {
                    keys.find_anew(id).await?
                }
                Err(CommitError::Busy) => return Ok(Err(ShedCause::QueueFull.into())),
                Err(CommitError::Full) => return Ok(Ok(Verdict::plain(Ret::Full, Outcome::Full))),
                Err(CommitError::Crowded(Folder::Pending))
                    if self
                        .pending_room
                        .room_for(peer.address, policy.rules.caps.waiting)
                        .await =>
                {
                    keys.find_anew(id).await?
                }
                Err(error) => return Ok(Ok(Verdict::retry(error))),
            };
        }
        Ok(Ok(Verdict::retry("the key keeps changing")))
    }
}

fn denial() -> Verdict {
    Verdict::plain(Ret::Refuse, Outcome::Denied)
        .remarking(Some("the id belongs to another key".into()))
}
