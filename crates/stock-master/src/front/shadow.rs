//! What shadow mode has shown, from which an operator decides whether saltgate should answer.

use std::collections::{HashSet, VecDeque};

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
    /// What was compared under other settings says nothing of these.
    pub(super) fn begin(shared: &Shared, own: &FrontSettings) -> Self {
        for (place, gauge) in shared.metrics.modes.iter().enumerate() {
            gauge.set((place == own.mode as usize).into());
        }
        // A gate shows its own back end, but only the mode `answer` has a gate.
        shared.telemetry.metrics.show_backend(own.auth.master_key.backend.resolved());
        Self::default()
    }
}

impl Front {
    /// What has been compared, if the mode is `shadow`.
    pub fn shadow(&self) -> Option<Shadow> {
        let run = self.run();
        let shadow = (run.mode == Mode::Shadow).then(|| self.tally.lock().shadow.clone())?;
        Some(Shadow { obstacle: run.obstacle.clone(), ..shadow })
    }

    pub(super) fn count_comparison(
        &self,
        id: &[u8],
        ours: Outcome,
        masters: ReplyKind,
        agree: bool,
    ) {
        self.shared.metrics.comparisons.inc();
        let Tally { shadow, accepted } = &mut *self.tally.lock();
        shadow.compared += 1;
        if !agree {
            let (saltgate, master) = (ours.name().into(), masters.name().into());
            let latest = Disagreement { id: Escaped(id).to_string(), saltgate, master };
            shadow.disagreed += 1;
            shadow.disagreements.retain(|earlier| *earlier != latest);
            shadow.disagreements.push_front(latest);
            shadow.disagreements.truncate(NAMED);
        } else if ours == Outcome::Accepted && accepted.len() < ENOUGH_MINIONS {
            accepted.insert(id.into());
            shadow.accepted_by_both = accepted.len();
        }
    }
}

impl std::fmt::Display for Disagreement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [saltgate, master] = [&self.saltgate, &self.master].map(|it| Escaped(it.as_bytes()));
        // The id is escaped already, but it has come over a socket.
        let id = Vec::from_iter(self.id.split('\\').map(|it| Escaped(it.as_bytes()).to_string()));
        write!(f, "{}: the master said {master}, and saltgate would say {saltgate}", id.join("\\"))
    }
}
