//! Who gets in: the key state machine, and the rules that feed it.

mod expression;
pub mod glob;
pub mod grains;
pub mod lines;
pub mod ordered;
pub mod patterns;
mod python_regex;

use std::ops::RangeInclusive;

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
    /// The stored key's state.
    pub state: KeyState,
    /// Whether the offered key is the stored one.
    pub same_key: bool,
}

/// What the automatic rules say of a minion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleAction {
    /// An autoreject rule matches. This beats any autosign rule.
    Reject,
    /// An autosign rule matches.
    Accept,
    /// Neither.
    Hold,
}

impl RuleAction {
    /// As the settings spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reject => "reject",
            Self::Accept => "accept",
            Self::Hold => "hold",
        }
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

/// Salt's key state machine. `rule` is asked only where it can matter.
pub fn decide(
    stored: Option<Stored>,
    open_mode: bool,
    rule: impl FnOnce() -> RuleAction,
) -> Decision {
    use KeyState::{Accepted, Pending, Rejected};
    let Some(Stored { state, same_key }) = stored else {
        return Decision::Create(match if open_mode { RuleAction::Accept } else { rule() } {
            RuleAction::Reject => Rejected,
            RuleAction::Accept => Accepted,
            RuleAction::Hold => Pending,
        });
    };
    match (state, same_key) {
        (Accepted, true) => Decision::Keep(Accepted),
        (_, true) if open_mode => Decision::Move(Accepted),
        (_, false) if open_mode => Decision::Replace,
        (Rejected, _) => Decision::Keep(Rejected),
        (Accepted, false) => Decision::Deny,
        (Pending, _) => match (rule(), same_key) {
            (RuleAction::Reject, _) => Decision::Move(Rejected),
            (_, false) => Decision::Deny,
            (RuleAction::Accept, true) => Decision::Move(Accepted),
            (RuleAction::Hold, true) => Decision::Keep(Pending),
        },
    }
}

/// What a key must be like to enter the store. Keys already there are not held to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewKeyRule {
    /// The allowed sizes.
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

#[cfg(test)]
mod tests {
    use super::Decision::*;
    use super::KeyState::*;
    use super::*;

    #[test]
    fn every_row_of_the_state_machine() {
        let stored = |state, same_key| Some(Stored { state, same_key });
        // The decisions under no rule, autosign and autoreject, then in open mode.
        let table = [
            (None, [Create(Pending), Create(Accepted), Create(Rejected)], Create(Accepted)),
            (stored(Accepted, true), [Keep(Accepted); 3], Keep(Accepted)),
            (stored(Accepted, false), [Deny; 3], Replace),
            (stored(Rejected, true), [Keep(Rejected); 3], Move(Accepted)),
            (stored(Rejected, false), [Keep(Rejected); 3], Replace),
            (
                stored(Pending, true),
                [Keep(Pending), Move(Accepted), Move(Rejected)],
                Move(Accepted),
            ),
            (stored(Pending, false), [Deny, Deny, Move(Rejected)], Replace),
        ];
        for (stored, closed, open) in table {
            for (rule, expected) in
                [RuleAction::Hold, RuleAction::Accept, RuleAction::Reject].into_iter().zip(closed)
            {
                assert_eq!(decide(stored, false, || rule), expected, "{stored:?} {rule:?}");
                assert_eq!(decide(stored, true, || rule), open, "{stored:?} {rule:?}");
            }
        }
    }
}
