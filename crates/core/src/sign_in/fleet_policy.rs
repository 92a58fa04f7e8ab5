//! One admission policy for all nodes. Each serves what any other accepts, so without it the most
//! lenient node would decide for the fleet.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::{Auth, Policy};
use crate::audit::Actor;
use crate::store::NodeStore;
use crate::telemetry::Telemetry;

/// Each setting that has a say in who is accepted, unless it is off. Long values are digests.
type Summary = BTreeMap<String, String>;

impl Policy {
    /// Fails with the name of a rule file that cannot be used just now.
    fn summary(&self) -> Result<Summary, String> {
        let (rules, on) = (&self.rules, |is_on: bool| is_on.then(|| "true".to_owned()));
        let digest = |text: String| hex::encode(Sha256::digest(text));
        let ordered = Vec::from_iter(rules.ordered.iter().map(ToString::to_string));
        let hook = rules.hook.as_ref().map(|hook| digest(hook.summary.clone()));
        let stub_lifetime = rules.autosign.stub_lifetime.map_or(0, |time| time.as_secs());
        let settings = [
            ("auto_accept", on(rules.autosign.auto_accept)),
            ("open_mode", on(rules.open_mode)),
            ("[[rule]]", (!ordered.is_empty()).then(|| digest(ordered.join("\n")))),
            ("[hook]", hook.or(self.host_rule.as_ref().map(|_| "a program's own".into()))),
            ("[[join]]", (!rules.joins.is_empty()).then(|| digest(rules.joins.summary()))),
            ("autosign_timeout", Some(stub_lifetime.to_string())),
            ("max_accepted_keys", rules.caps.accepted.map(|cap| cap.to_string())),
            ("min_key_bits", Some(rules.new_keys.bits.start().to_string())),
            ("max_key_bits", Some(rules.new_keys.bits.end().to_string())),
            ("any_key_exponent", on(rules.new_keys.any_exponent)),
        ];
        let set = settings.into_iter().filter_map(|(name, value)| Some(Ok((name.into(), value?))));
        let files = self.autosign.digests().into_iter().map(|(name, digest)| {
            let digest = digest.ok_or_else(|| format!("its {name} cannot be used"))?;
            Ok((name.into(), hex::encode(digest)))
        });
        set.chain(files).collect()
    }

    /// Why this node may accept no new key, if that is so. It makes no query.
    pub(super) fn disagreement(&self, keys: &dyn NodeStore) -> Option<String> {
        let fleets = keys.fleet_policy()?;
        let fleets = fleets.and_then(|text| serde_json::from_str::<Summary>(&text).ok());
        let why = match (self.summary(), fleets) {
            (Err(fault), _) => fault,
            (_, None) => "the fleet has no admission policy on record".into(),
            (Ok(own), Some(fleets)) if own == fleets => return None,
            (Ok(own), Some(fleets)) => {
                let names =
                    own.keys().chain(fleets.keys()).filter(|it| own.get(*it) != fleets.get(*it));
                let names = Vec::from_iter(BTreeSet::from_iter(names.map(String::as_str)));
                format!(
                    "its admission policy differs from the fleet's in {}; to make it the fleet's, \
                     run `saltgate policy adopt` on it",
                    names.join(", ")
                )
            }
        };
        Some(format!("this node accepts no new key: {why}"))
    }

    /// Records this policy if the fleet has none yet. It blocks.
    pub(super) fn offer(&self, keys: &dyn NodeStore, telemetry: &Telemetry) {
        if keys.fleet_policy() == Some(None)
            && keys.obstacle().is_none()
            && let Err(error) = self.store(keys, None)
        {
            telemetry.trouble("cannot record the fleet's admission policy", &error);
        }
    }

    pub(super) fn log_disagreement(&self, keys: &dyn NodeStore, telemetry: &Telemetry) {
        if let Some(why) = self.disagreement(keys) {
            telemetry.trouble("new keys stay pending on this node", &why);
        }
    }

    /// Only an operator replaces a policy.
    pub(super) fn store(
        &self,
        keys: &dyn NodeStore,
        operator: Option<&Actor>,
    ) -> anyhow::Result<()> {
        let summary = serde_json::to_string(&self.summary().map_err(anyhow::Error::msg)?)?;
        keys.set_fleet_policy(&summary, operator)?;
        keys.catch_up();
        Ok(())
    }
}

impl Auth {
    pub(super) fn offer_policy(&self) {
        self.policy().offer(&**self.keys(), &self.telemetry);
    }

    pub(super) fn log_disagreement(&self) {
        self.policy().log_disagreement(&**self.keys(), &self.telemetry);
    }

    /// Makes this node's policy the fleet's. It blocks.
    pub fn adopt_policy(&self, actor: &Actor) -> anyhow::Result<()> {
        self.policy().store(&**self.keys(), Some(actor))
    }
}
