//! The one order in which settings, rules, the hook and tokens decide on a key.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::ordered::{OrderedRule, Ruling};
use super::{KeyState, RuleAction, Stored};
use crate::id::MinionId;

/// The autoreject and autosign files. They can be large, so each is asked only if it can decide.
pub trait RuleFiles: Sync {
    /// Whether the autoreject file names `id`, or `None` if that is not sure.
    fn rejects(&self, id: &MinionId) -> Option<bool>;
    /// Whether the autosign file names `id`.
    fn admits(&self, id: &MinionId) -> bool;
}

/// All that has a say in what becomes of an offered key.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub id: &'a MinionId,
    pub address: IpAddr,
    /// The id's key in the store.
    pub stored: Option<Stored>,
    /// This node's policy is not the fleet's, so none of its settings may accept a key.
    pub differs_from_fleet: bool,
    pub open_mode: bool,
    pub auto_accept: bool,
    pub files: Option<&'a dyn RuleFiles>,
    pub rules: &'a [OrderedRule],
    /// The hook's answer. A hook that has failed counts as `Hold`.
    pub hook: Option<RuleAction>,
    /// A proof of this kind admits the key, in place of the stored one if need be.
    pub proof: Option<DecidedBy>,
    /// A stub or a grain admits it.
    pub is_vouched_for: bool,
}

/// What decides on a key. `saltgate policy test` prints these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DecidedBy {
    OpenMode,
    AcceptedKey,
    RejectedKey,
    FleetPolicy,
    /// The id belongs to another key.
    OtherKey,
    AutorejectFile,
    Rule,
    Hook,
    Token,
    /// A `[[join]]`.
    Join,
    AutoAccept,
    /// A stub or a grain.
    Stub,
    AutosignFile,
    /// Nothing speaks for or against the key.
    Default,
    // `evaluate` gives none of the rest. The store checks the caps as it commits a key.
    MaxAcceptedKeys,
    MaxPendingKeys,
    /// The master behind this node.
    Master,
}

/// What is to become of an offered key, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Judgement {
    pub action: RuleAction,
    pub by: DecidedBy,
    /// The ordered rule, if one decides.
    pub rule: Option<Ruling>,
}

/// Judges a key. First come those that can stop it: the autoreject file, the ordered rules and
/// the hook. If none does, one voice for the key is enough.
pub fn evaluate(facts: &Facts<'_>) -> Judgement {
    use RuleAction::{Accept, Hold, Reject};
    if let Some(settled) = facts.settled() {
        return settled;
    }
    let autoreject = || facts.files.map_or(Some(false), |files| files.rejects(facts.id));
    // Anyone can claim an id, so what the rules say of a rival must not touch the stored key.
    // Only the autoreject file does, as in Salt: it goes by the id alone.
    if facts.is_rival() && facts.proof.is_none() {
        return match facts.is(KeyState::Pending) && autoreject() == Some(true) {
            true => DecidedBy::AutorejectFile.says(Reject),
            false => DecidedBy::OtherKey.says(Reject),
        };
    }
    match autoreject() {
        Some(true) => return DecidedBy::AutorejectFile.says(Reject),
        // Without a sure answer on whom to keep out, nobody is let in.
        None => return DecidedBy::AutorejectFile.says(Hold),
        Some(false) => {}
    }
    let rule = Ruling::first(facts.rules, facts.id, facts.address)
        .map(|rule| Judgement { rule: Some(rule), ..DecidedBy::Rule.says(rule.action) });
    let hook = facts.hook.map(|action| DecidedBy::Hook.says(action));
    let accepts = |by: DecidedBy, does: bool| does.then(|| by.says(Accept));
    rule.filter(Judgement::stops)
        .or(hook.filter(Judgement::stops))
        // A proof that has travelled is spent, even if something else would admit its minion.
        .or(facts.proof.map(|by| by.says(Accept)))
        .or(rule)
        .or(hook)
        .or(accepts(DecidedBy::AutoAccept, facts.auto_accept))
        .or(accepts(DecidedBy::Stub, facts.is_vouched_for))
        .or_else(|| accepts(DecidedBy::AutosignFile, facts.files?.admits(facts.id)))
        .unwrap_or(DecidedBy::Default.says(Hold))
}

impl<'a> Facts<'a> {
    /// A new key, with nothing but `rules` for or against it.
    pub fn new(id: &'a MinionId, address: IpAddr, rules: &'a [OrderedRule]) -> Self {
        Self {
            id,
            address,
            stored: None,
            differs_from_fleet: false,
            open_mode: false,
            auto_accept: false,
            files: None,
            rules,
            hook: None,
            proof: None,
            is_vouched_for: false,
        }
    }

    /// The judgement, if no rule, hook or token has a say in it. This is cheap.
    pub fn settled(&self) -> Option<Judgement> {
        Some(if self.open_mode && !self.differs_from_fleet {
            DecidedBy::OpenMode.says(RuleAction::Accept)
        } else if self.is(KeyState::Accepted) && !self.is_rival() {
            DecidedBy::AcceptedKey.says(RuleAction::Accept)
        } else if self.is(KeyState::Rejected) {
            DecidedBy::RejectedKey.says(RuleAction::Reject)
        } else if self.differs_from_fleet {
            DecidedBy::FleetPolicy.says(RuleAction::Hold)
        } else {
            return None;
        })
    }

    /// Whether the id has a key in this state.
    pub fn is(&self, state: KeyState) -> bool {
        self.stored.is_some_and(|stored| stored.state == state)
    }

    /// Whether the id has another key than the offered one.
    pub fn is_rival(&self) -> bool {
        self.stored.is_some_and(|stored| !stored.same_key)
    }
}

impl DecidedBy {
    fn says(self, action: RuleAction) -> Judgement {
        Judgement { action, by: self, rule: None }
    }
}

impl Judgement {
    /// Whether something speaks against the key. The hook is not asked then.
    pub fn stops(&self) -> bool {
        self.action != RuleAction::Accept && self.by != DecidedBy::Default
    }

    /// The number of the rule that rejects the key only from some addresses. Such a key is not
    /// stored, or anyone at that address could shut out an id for good.
    pub fn rejects_address(&self) -> Option<usize> {
        let rule = self.rule.filter(|rule| rule.action == RuleAction::Reject && rule.by_address);
        rule.map(|rule| rule.number)
    }
}

#[cfg(test)]
mod tests {
    use super::DecidedBy::*;
    use super::KeyState::*;
    use super::*;
    use crate::policy::Decision::*;
    use crate::policy::decide;

    /// The facts that are true, as words.
    struct Words(&'static str);

    impl Words {
        fn has(&self, word: &str) -> bool {
            self.0.split(' ').any(|it| it == word)
        }

        fn action(&self, who: &str) -> Option<RuleAction> {
            let all = [RuleAction::Accept, RuleAction::Hold, RuleAction::Reject];
            all.into_iter().find(|action| self.has(&format!("{who}:{}", action.name())))
        }
    }

    impl RuleFiles for Words {
        fn rejects(&self, _: &MinionId) -> Option<bool> {
            assert!(!self.has("unread"), "{}", self.0);
            (!self.has("unsure")).then(|| self.has("autoreject"))
        }

        fn admits(&self, _: &MinionId) -> bool {
            assert!(!self.has("unread"), "{}", self.0);
            self.has("autosign")
        }
    }

    #[test]
    fn each_voice_has_its_place_in_the_order() {
        for (words, by, decision) in [
            ("", Default, Create(Pending)),
            ("autosign", AutosignFile, Create(Accepted)),
            ("autosign stub", Stub, Create(Accepted)),
            ("stub auto_accept", AutoAccept, Create(Accepted)),
            ("auto_accept hook:accept", Hook, Create(Accepted)),
            ("hook:accept rule:accept", Rule, Create(Accepted)),
            ("rule:accept token", Token, Create(Accepted)),
            ("rule:accept join", Join, Create(Accepted)),
            ("join rule:hold", Rule, Create(Pending)),
            ("accepted rival join", Join, Replace),
            ("rule:accept token hook:hold", Hook, Create(Pending)),
            ("rule:accept token hook:reject", Hook, Create(Rejected)),
            ("token hook:reject rule:hold", Rule, Create(Pending)),
            ("token hook:hold rule:reject", Rule, Create(Rejected)),
            ("token rule:reject unsure", AutorejectFile, Create(Pending)),
            ("token rule:hold autoreject", AutorejectFile, Create(Rejected)),
            ("open unread rule:reject", OpenMode, Create(Accepted)),
            ("open token differs unread", FleetPolicy, Create(Pending)),
            ("pending", Default, Keep(Pending)),
            ("pending autosign", AutosignFile, Move(Accepted)),
            ("pending token", Token, Move(Accepted)),
            ("pending rule:reject", Rule, Move(Rejected)),
            ("pending open differs", FleetPolicy, Keep(Pending)),
            ("pending rival auto_accept rule:accept unsure", OtherKey, Deny),
            ("pending rival rule:reject", OtherKey, Deny),
            ("pending rival autoreject", AutorejectFile, Move(Rejected)),
            ("pending rival token", Token, Replace),
            ("pending rival token rule:reject", Rule, Deny),
            ("pending rival token unsure", AutorejectFile, Deny),
            ("pending rival open", OpenMode, Replace),
            ("accepted unread differs rule:reject", AcceptedKey, Keep(Accepted)),
            ("accepted open", OpenMode, Keep(Accepted)),
            ("accepted rival unread auto_accept", OtherKey, Deny),
            ("accepted rival token", Token, Replace),
            ("accepted rival token autoreject", AutorejectFile, Deny),
            ("accepted rival token hook:hold", Hook, Deny),
            ("accepted rival token open differs", FleetPolicy, Deny),
            ("accepted rival open", OpenMode, Replace),
            ("rejected token unread", RejectedKey, Keep(Rejected)),
            ("rejected rival token open differs", RejectedKey, Keep(Rejected)),
            ("rejected open", OpenMode, Move(Accepted)),
            ("rejected rival open", OpenMode, Replace),
        ] {
            let (words, id) = (Words(words), MinionId::offered(b"web1").unwrap());
            let rule = |it: RuleAction| toml::from_str(&format!("action = '{}'", it.name()));
            let rules = Vec::from_iter(words.action("rule").map(|it| rule(it).unwrap()));
            let states = [("accepted", Accepted), ("pending", Pending), ("rejected", Rejected)];
            let state = states.into_iter().find(|(word, _)| words.has(word));
            let stored = state.map(|(_, state)| Stored { state, same_key: !words.has("rival") });
            let judgement = evaluate(&Facts {
                stored,
                differs_from_fleet: words.has("differs"),
                open_mode: words.has("open"),
                auto_accept: words.has("auto_accept"),
                files: Some(&words),
                hook: words.action("hook"),
                proof: words.has("token").then_some(Token).or(words.has("join").then_some(Join)),
                is_vouched_for: words.has("stub"),
                ..Facts::new(&id, [10, 0, 0, 1].into(), &rules)
            });
            assert_eq!((judgement.by, decide(stored, judgement)), (by, decision), "{}", words.0);
        }
    }
}
