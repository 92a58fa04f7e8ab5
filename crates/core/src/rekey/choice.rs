//! Which master key one sign-in is answered under. Its token opens only under the key that it pins.

use std::sync::Arc;

use saltgate_proto::crypto::MasterKey;
use saltgate_proto::handshake::Challenge;
use saltgate_proto::id::MinionId;

use super::{MasterKeys, ServedKeys, Side};

pub(crate) struct KeyChoice {
    served: Arc<ServedKeys>,
    side: Side,
    /// There during a change, for a key that is accepted.
    accepted: Option<MinionId>,
    /// Whether the token is opened even for a reply that gives no keys.
    pub opens_token: bool,
    may_try_other: bool,
    was_known: bool,
    /// It cost an operation more although its pin was known, so its sender is slowed down.
    pub is_costly: bool,
}

impl KeyChoice {
    pub(crate) fn new(
        keys: &MasterKeys,
        served: &Arc<ServedKeys>,
        challenge: &Challenge,
        accepted: Option<&MinionId>,
    ) -> Self {
        let mut choice = Self {
            served: Arc::clone(served),
            side: Side::Old,
            accepted: None,
            opens_token: false,
            may_try_other: false,
            was_known: false,
            is_costly: false,
        };
        let Some((record, _)) = &served.change else { return choice };
        let (wanted, leaving) = (record.wanted, record.wanted.other());
        let known = accepted.and_then(|id| keys.rekeying.pins.of(id)?.key);
        (choice.accepted, choice.was_known) = (accepted.cloned(), known.is_some());
        choice.side = match [leaving, wanted].map(|side| challenge.token_fits(served.on(side))) {
            [false, _] => wanted,
            [true, false] => leaving,
            [true, true] if accepted.is_some() => {
                choice.may_try_other = true;
                known.unwrap_or(leaving)
            }
            // One trial tells the two apart. Anyone can ask for it, so there are few.
            [true, true] => {
                choice.opens_token = keys.stranger_trials.take().is_ok();
                leaving
            }
        };
        choice
    }

    pub(crate) fn key(&self) -> &Arc<MasterKey> {
        self.served.on(self.side)
    }

    pub(crate) fn has_two_keys(&self) -> bool {
        self.served.change.is_some()
    }

    /// After the token did not open. Says whether it is to be tried under the key that is chosen
    /// now. One that opens under neither gets the wanted key, whatever is known of its id.
    pub(crate) fn try_again(&mut self) -> bool {
        let Some((record, _)) = &self.served.change else { return false };
        let again = std::mem::take(&mut self.may_try_other);
        self.side = if again { self.side.other() } else { record.wanted };
        self.is_costly |= again && self.was_known;
        again
    }

    /// For a minion that has got in.
    pub(crate) fn note_pin(&self, keys: &MasterKeys) {
        if let (Some(id), Some((record, _))) = (&self.accepted, &self.served.change) {
            keys.rekeying.pins.signed_in(record, id, self.side);
        }
    }
}
