//! What would become of a minion with no token and no grains, for `saltgate policy test`.

use std::net::IpAddr;
use std::path::Path;

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::{DecidedBy, Facts, KeyState, RuleAction, Stored, evaluate};
use serde::{Deserialize, Serialize};

use super::{Auth, Policy, Rules};
use crate::autosign::Autosign;
use crate::state::{Folder, StoreError};
use crate::store::{KeyCount, Store};

/// A [`RuleAction`], or no room for the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForecastAction {
    Accept,
    Reject,
    Hold,
    Full,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub action: ForecastAction,
    /// The setting, or the stored key, that decides.
    pub decided_by: DecidedBy,
    /// The number of the ordered rule that decides.
    pub rule: Option<usize>,
    pub asks_hook: bool,
    pub note: Option<String>,
}

impl Forecast {
    fn new(action: ForecastAction, decided_by: DecidedBy) -> Self {
        Self { action, decided_by, rule: None, asks_hook: false, note: None }
    }

    fn noting(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    /// Notes that the master behind this node gives this answer, for this `reason`.
    pub fn by_master(self, reason: &str) -> Self {
        self.noting(format!(
            "Only the master's own settings apply, since the master answers: {reason}."
        ))
    }

    /// For a command, where no daemon runs. `keys` is `None` if there are none yet.
    pub fn of_rules(
        rules: Rules,
        keys: Option<&Store>,
        state_dir: &Path,
        id: &MinionId,
        address: IpAddr,
    ) -> Result<Self, StoreError> {
        let owner =
            keys.map_or_else(|| crate::os::files::owner_of(state_dir), |it| it.disk().owner());
        let autosign = Autosign::new(&rules.autosign, owner, state_dir);
        Policy::new(rules, autosign, None).forecast(keys, None, id, address)
    }
}

impl Auth {
    /// What would become of `id` if it signed in from `address`. It blocks.
    pub fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        let policy = self.policy();
        policy.forecast(Some(self.store()), policy.disagreement(&**self.keys()), id, address)
    }
}

impl Policy {
    /// `disagreement` says why this node's policy is not the fleet's.
    pub(super) fn forecast(
        &self,
        keys: Option<&Store>,
        disagreement: Option<String>,
        id: &MinionId,
        address: IpAddr,
    ) -> Result<Forecast, StoreError> {
        use ForecastAction::{Accept, Full, Hold};
        let found = keys.map(|keys| keys.current(id)).transpose()?.flatten();
        let state = found.and_then(|found| found.folder.state());
        let mut facts = self.facts(id, address);
        facts.stored = state.map(|state| Stored { state, same_key: true });
        facts.differs_from_fleet = disagreement.is_some();
        if let Some(keys) = keys.filter(|_| facts.settled().is_none()) {
            facts.is_vouched_for = self.autosign.stub(keys.disk(), id)?.is_some_and(|it| it.valid);
        }
        let mut forecast = self.forecast_without_caps(&facts, keys);
        if forecast.decided_by == DecidedBy::FleetPolicy {
            forecast.note = disagreement;
        }
        let adds_key = match forecast.action {
            Accept => !facts.is(KeyState::Accepted),
            action => action == Hold && state.is_none(),
        };
        let Some(keys) = keys.filter(|_| adds_key) else { return Ok(forecast) };
        let (caps, count) = (self.rules.caps, |folder| KeyCount::new(folder).count(keys));
        if let Some(cap) = caps.accepted
            && count(Folder::Accepted)? >= cap
        {
            return Ok(Forecast::new(Full, DecidedBy::MaxAcceptedKeys));
        }
        if forecast.action == Hold && count(Folder::Pending)? >= caps.waiting {
            let note = "Its key is listed only if saltgate can delete pending keys of a flood to \
                make room.";
            return Ok(Forecast { decided_by: DecidedBy::MaxPendingKeys, ..forecast }.noting(note));
        }
        Ok(forecast)
    }

    fn forecast_without_caps(&self, facts: &Facts<'_>, keys: Option<&Store>) -> Forecast {
        let (judgement, is_undecided) = (evaluate(facts), facts.settled().is_none());
        if is_undecided
            && let Some(doubt) = self.doubt(facts.id, facts.address, judgement, None)
            && !self.needs_saltgate()
            && !self.autosign.master_is_wider(keys.map(Store::disk), facts.id, None)
        {
            let note = format!("The master decides, and may accept or reject it: {doubt}.");
            return Forecast::new(ForecastAction::Hold, DecidedBy::Master).noting(note);
        }
        let action = match judgement.action {
            RuleAction::Accept => ForecastAction::Accept,
            RuleAction::Reject => ForecastAction::Reject,
            RuleAction::Hold => ForecastAction::Hold,
        };
        let note = match (judgement.by, judgement.rejects_address()) {
            (DecidedBy::AcceptedKey, _) => {
                Some("That is for its accepted key. Any other key is denied.")
            }
            (_, rule) => {
                rule.map(|_| "That depends on the address, so the key is refused and not stored.")
            }
        };
        let has_hook = self.rules.hook.is_some() || self.host_rule.is_some();
        Forecast {
            action,
            decided_by: judgement.by,
            rule: judgement.rule.map(|rule| rule.number),
            asks_hook: has_hook && is_undecided && !judgement.stops(),
            note: note.map(String::from),
        }
    }
}
