//! Whether the master can stand in for a dead saltgate, without accepting keys that saltgate stops.

use saltgate_core::sign_in::Rules;
use saltgate_core::state::AUTOSIGN_STUBS;
use saltgate_proto::policy::ordered::OrderedRule;

use crate::engine::Engine;
use crate::settings::{AuthReactor, MasterSettings};

/// The master's settings that make it accept a new key by itself.
const ACCEPTS: [&str; 4] = ["open_mode", "auto_accept", "autosign_file", "autosign_grains_dir"];
const REACTOR: &str = "reactor on salt/auth";

/// Something of saltgate's own that could stop a key which the master would accept by itself.
#[derive(Debug, thiserror::Error)]
#[error("saltgate's {stop} could stop a key that the master would accept by its {accept}")]
pub struct Conflict {
    stop: &'static str,
    accept: &'static str,
}

impl Conflict {
    /// What to change, so that minions can fall back to the master.
    pub fn remedy(&self) -> &'static str {
        if self.accept == REACTOR {
            return "take `salt/auth` out of the tags of the master's reactor (or an unused \
                reactor out of its `engines`) and restart it; if that reactor accepts keys, give \
                saltgate a hook, a [[rule]] with `action = \"accept\"`, or join tokens instead";
        }
        "move those accepts into saltgate: take them out of the master's settings and restart it, \
        and give saltgate `auto_accept = true`, a [[rule]] with `action = \"accept\"`, or join \
        tokens"
    }

    /// `own` are saltgate's rules. A running master's `engine` outranks its files.
    pub fn find(own: &Rules, master: &MasterSettings, engine: Option<&Engine>) -> Option<Self> {
        let stops = [
            ("reject or hold rule", OrderedRule::any_can_stop(&own.ordered)),
            ("hook", own.hook.is_some()),
            ("max_accepted_keys", own.caps.accepted.is_some()),
        ];
        let (stop, _) = stops.into_iter().find(|(_, is_set)| *is_set)?;
        let written = [
            master.open_mode,
            master.autosign.auto_accept,
            master.autosign.autosign_file.is_some(),
            master.autosign.grains_dir.is_some(),
        ];
        let is_set = |(name, written): &(&str, bool)| match engine {
            Some(engine) => engine.hello.settings.get(*name).is_some_and(is_true),
            None => *written,
        };
        let has_stubs = || {
            master.minion_key_dir().join(AUTOSIGN_STUBS).read_dir().is_ok_and(|it| it.count() > 0)
        };
        let accept = ACCEPTS.into_iter().zip(written).find(is_set).map(|(name, _)| name);
        let accept = accept.or_else(|| has_stubs().then_some(AUTOSIGN_STUBS));
        // The master fires `pend` for a key that saltgate holds, and the usual reactor accepts it.
        let reported = engine.and_then(|it| it.hello.settings.get("reactor"));
        let reactor = reported.map_or_else(|| master.auth_reactor.clone(), AuthReactor::reported);
        Some(Self { stop, accept: accept.or_else(|| reactor.is_set().then_some(REACTOR))? })
    }
}

/// As Python judges a value.
fn is_true(value: &serde_json::Value) -> bool {
    !(value.is_null() || *value == false || *value == 0 || *value == "")
}
