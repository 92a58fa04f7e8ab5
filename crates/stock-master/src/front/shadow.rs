//! What shadow mode has shown, from which an operator decides whether saltgate should answer.

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;

use saltgate_core::telemetry::events::Event;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::reply::ReplyKind;
use serde::{Deserialize, Serialize};

use super::{Front, FrontSettings, Mode, Shared};

/// Agreement on this many accepted minions is enough for a fleet of any size.
const ENOUGH_MINIONS: usize = 100;
/// How many different disagreements are remembered.
const NAMED: usize = 5;

/// The comparisons since saltgate last read its settings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shadow {
    pub compared: u64,
    pub disagreed: u64,
    /// How many different minions both sides accepted, up to 100.
    pub accepted_by_both: usize,
    /// The latest different ones, the newest first.
    pub disagreements: VecDeque<Disagreement>,
    /// Why saltgate could not answer sign-ins if it were told to.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disagreement {
    /// Escaped, since it may be no valid id.
    pub id: String,
    pub saltgate: String,
    pub master: String,
}

#[derive(Default)]
pub(super) struct Tally {
    shadow: Shadow,
    accepted: HashSet<Vec<u8>>,
}

impl Shadow {
    /// How many minions both sides should have accepted. Half will do, since most fleets have
    /// keys whose hosts are gone.
    pub fn minions_wanted(accepted_keys: usize) -> usize {
        accepted_keys.div_ceil(2).clamp(1, ENOUGH_MINIONS)
    }
}

impl Tally {
    /// Starts from nothing, since comparisons under other settings do not count.
    pub(super) fn begin(shared: &Shared, own: &FrontSettings) -> Self {
        for (place, gauge) in shared.metrics.modes.iter().enumerate() {
            gauge.set((place == own.mode as usize).into());
        }
        // `Auth` shows the back end that it uses, but only the mode `answer` has an `Auth`.
        shared.telemetry.metrics.show_backend(own.auth.master_key.backend.resolved());
        Self::default()
    }

    fn agreed(&mut self, outcome: Outcome, id: &[u8]) {
        self.shadow.compared += 1;
        if outcome == Outcome::Accepted && self.accepted.len() < ENOUGH_MINIONS {
            self.accepted.insert(id.into());
            self.shadow.accepted_by_both = self.accepted.len();
        }
    }

    fn disagreed(&mut self, latest: Disagreement) {
        self.shadow.compared += 1;
        self.shadow.disagreed += 1;
        self.shadow.disagreements.retain(|earlier| *earlier != latest);
        self.shadow.disagreements.push_front(latest);
        self.shadow.disagreements.truncate(NAMED);
    }
}

impl Front {
    /// What has been compared, if the mode is `shadow`.
    pub fn shadow(&self) -> Option<Shadow> {
        let run = self.run();
        let shadow = (run.mode == Mode::Shadow).then(|| self.tally.lock().shadow.clone())?;
        Some(Shadow { obstacle: run.obstacle.clone(), ..shadow })
    }

    /// Compares saltgate's outcome with the master's reply, and reports a difference.
    pub(super) fn compare(&self, ours: Outcome, masters: ReplyKind, id: &[u8], address: IpAddr) {
        let expected = match ours {
            Outcome::Accepted => ReplyKind::Accepted,
            Outcome::Pending | Outcome::Retry => ReplyKind::Pending,
            Outcome::Rejected | Outcome::Denied | Outcome::Refused => ReplyKind::Refused,
            _ => ReplyKind::Complaint,
        };
        self.shared.metrics.comparisons.inc();
        if expected == masters {
            return self.tally.lock().agreed(ours, id);
        }
        let (telemetry, saltgate, master) = (&self.shared.telemetry, ours.name(), masters.name());
        let shown = Escaped(id).to_string();
        let latest =
            Disagreement { id: shown.clone(), saltgate: saltgate.into(), master: master.into() };
        self.tally.lock().disagreed(latest);
        self.shared.metrics.disagreements.inc();
        let text = || String::from_utf8_lossy(id).into();
        telemetry.events.publish(|| Event::Disagreement { id: text(), address, saltgate, master });
        if let Some(repeats) = telemetry.is_news((id, saltgate, master), Outcome::Passed) {
            tracing::warn!(id = shown, %address, saltgate, master, repeats, "the master disagrees");
        }
    }
}

impl std::fmt::Display for Disagreement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [saltgate, master] = [&self.saltgate, &self.master].map(|it| Escaped(it.as_bytes()));
        // The id should be escaped already, but it has come over a socket. Its backslashes stay.
        let id = Vec::from_iter(self.id.split('\\').map(|it| Escaped(it.as_bytes()).to_string()));
        write!(f, "{}: the master said {master}, and saltgate would say {saltgate}", id.join("\\"))
    }
}
