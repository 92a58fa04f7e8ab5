//! What would become of a minion with no token and no grains, for `saltgate policy test`.

use std::net::IpAddr;
use std::path::Path;

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::RuleAction;
use serde::{Deserialize, Serialize};

use super::screening::Advice;
use super::{Auth, Policy, Rules};
use crate::audit::By;
use crate::autosign::Autosign;
use crate::state::{Folder, StoreError};
use crate::store::{KeyCount, Store};

/// The answer, and its cause.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forecast {
    /// `accept`, `reject`, `hold` or `full`.
    pub action: String,
    /// The setting, or the stored key, that decides.
    pub decided_by: String,
    /// The number of the rule that does.
    pub rule: Option<usize>,
    /// Whether the hook is asked first.
    pub asks_hook: bool,
    /// What else an operator should know.
    pub note: Option<String>,
}

impl Forecast {
    fn new(action: &str, decided_by: &str) -> Self {
        let (action, decided_by) = (action.into(), decided_by.into());
        Self { action, decided_by, rule: None, asks_hook: false, note: None }
    }

    fn noting(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    /// Notes that a stock master gives this answer, for this `reason`.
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
    /// It blocks.
    pub fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        let policy = self.policy();
        policy.forecast(Some(self.store()), self.disagreement(&policy), id, address)
    }
}

impl Policy {
    /// It asks [`Advice`], as a sign-in does.
    pub(super) fn forecast(
        &self,
        keys: Option<&Store>,
        disagreement: Option<String>,
        id: &MinionId,
        address: IpAddr,
    ) -> Result<Forecast, StoreError> {
        let state = keys.map(|keys| keys.current(id)).transpose()?.flatten().map(|it| it.folder);
        let is_open = self.rules.open_mode && disagreement.is_none();
        let forecast = match (state, disagreement) {
            _ if is_open => Forecast::new("accept", "open_mode"),
            (Some(Folder::Accepted), _) => Forecast::new("accept", "accepted_key")
                .noting("That is for its accepted key. Any other key is denied."),
            (Some(Folder::Rejected), _) => Forecast::new("reject", "rejected_key"),
            (_, Some(why)) => Forecast::new("hold", "fleet_policy").noting(why),
            _ => self.forecast_by_rule(keys, id, address)?,
        };
        let grows = match forecast.action.as_str() {
            "accept" => state != Some(Folder::Accepted),
            action => action == "hold" && state.is_none(),
        };
        if let Some((keys, cap)) = keys.zip(self.rules.caps.accepted).filter(|_| grows)
            && KeyCount::new(Folder::Accepted).count(keys)? >= cap
        {
            return Ok(Forecast::new("full", "max_accepted_keys"));
        }
        if let Some(keys) = keys.filter(|_| grows && forecast.action == "hold")
            && KeyCount::new(Folder::Pending).count(keys)? >= self.rules.caps.waiting
        {
            let note = "Its key is listed only if a flood's keys can be pushed out.";
            return Ok(Forecast { decided_by: "max_pending_keys".into(), ..forecast }.noting(note));
        }
        Ok(forecast)
    }

    fn forecast_by_rule(
        &self,
        keys: Option<&Store>,
        id: &MinionId,
        address: IpAddr,
    ) -> Result<Forecast, StoreError> {
        let stub = keys.map(|keys| self.autosign.stub(keys.disk(), id)).transpose()?.flatten();
        let vouched = stub.is_some_and(|stub| stub.valid);
        let advice = Advice { vouched, ..Advice::of_rules(id, address, self) };
        let is_passed = self.rules.hook.is_none()
            && self.rules.caps.accepted.is_none()
            && !self.autosign.master_is_wider(keys.map(Store::disk), id, None);
        if let Some(doubt) = self.doubt(id, address, &advice, None).filter(|_| is_passed) {
            let note = format!("The master decides, and may accept or reject it: {doubt}.");
            return Ok(Forecast::new("hold", "master").noting(note));
        }
        let (action, actor) = (advice.rule(id, self), advice.said.as_ref().map(|(_, it)| it));
        let decided_by = match actor.map(|actor| actor.by) {
            Some(By::Rule) => "rule",
            Some(_) => "autoreject_file",
            None if action != RuleAction::Accept => "default",
            None if self.rules.autosign.auto_accept => "auto_accept",
            None if vouched => "stub",
            None => "autosign_file",
        };
        let unstored = "That depends on the address, so the key is refused and not stored.";
        Ok(Forecast {
            rule: actor.and_then(|actor| actor.name.as_ref()?.parse().ok()),
            asks_hook: (self.rules.hook.is_some() || self.host_rule.is_some()) && !advice.stops(),
            note: advice.verdict.is_some().then(|| unstored.into()),
            ..Forecast::new(action.name(), decided_by)
        })
    }
}
