//! Who gets in: the key state machine, and the rules that feed it.

mod expression;
pub mod glob;
pub mod grains;
pub mod lines;
mod order;
pub mod ordered;
pub mod patterns;
mod python_regex;

use std::ops::RangeInclusive;

pub use order::{DecidedBy, Facts, Judgement, RuleFiles, evaluate};

use crate::crypto::{KeyError, PublicKey};

/// Where an id's key stands. An id is in at most one state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyState {
    /// It signs in.
    Accepted,
    /// It waits for an operator.
    Pending,
    /// It is refused, and so is any other key for the id.
    Rejected,
}

/// What the store holds for an id, compared with the key on offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub state: KeyState,
    /// Whether the offered key is the stored one.
    pub same_key: bool,
}

/// What the automatic rules say of a minion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RuleAction {
    Reject,
    Accept,
    /// Leave it to an operator.
    Hold,
}

impl RuleAction {
    /// As the settings spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// What to do with a sign-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Change nothing, and answer as this state calls for.
    Keep(KeyState),
    /// Store the offered key in this state.
    Create(KeyState),
    /// Move the stored key to this state.
    Move(KeyState),
    /// Accept the offered key in place of the stored one.
    Replace,
    /// Refuse, and keep the offered key on the side for the operator to see.
    Deny,
}

/// Salt's key state machine: what a judgement of the offered key does to the store.
pub fn decide(stored: Option<Stored>, judgement: Judgement) -> Decision {
    use KeyState::{Accepted, Pending, Rejected};
    let goal = match judgement.action {
        RuleAction::Reject => Rejected,
        RuleAction::Accept => Accepted,
        RuleAction::Hold => Pending,
    };
    let Some(Stored { state, same_key }) = stored else { return Decision::Create(goal) };
    let displaces =
        matches!(judgement.by, DecidedBy::OpenMode | DecidedBy::Token | DecidedBy::Join);
    let rejects_id = goal == Rejected && judgement.by == DecidedBy::AutorejectFile;
    match (state, same_key) {
        (Accepted, true) => Decision::Keep(Accepted),
        (_, true) if displaces => Decision::Move(Accepted),
        (_, false) if displaces => Decision::Replace,
        (Rejected, _) => Decision::Keep(Rejected),
        (Pending, true) if goal == Pending => Decision::Keep(Pending),
        (Pending, true) => Decision::Move(goal),
        (Pending, false) if rejects_id => Decision::Move(Rejected),
        (_, false) => Decision::Deny,
    }
}

/// What a key must be like to enter the store. Keys already there are not held to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewKeyRule {
    pub bits: RangeInclusive<usize>,
    /// Whether exponents other than 65537 are allowed.
    pub any_exponent: bool,
}

impl NewKeyRule {
    /// Says what is wrong with `key`, if anything.
    pub fn check(&self, key: &PublicKey) -> Result<(), KeyError> {
        if !self.bits.contains(&key.bits()) {
            return Err(KeyError::Size(key.bits()));
        }
        if !self.any_exponent && key.exponent() != 65537 {
            return Err(KeyError::Exponent(key.exponent().into()));
        }
        Ok(())
    }
}
