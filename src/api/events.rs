//! What happens in a gate, as it happens.

use std::fmt;
use std::net::IpAddr;

use prometheus_client::metrics::counter::Counter;
use saltgate_core::telemetry::events::{self, Subscription};

use super::{Gate, KeyState, MinionId, Outcome};
use crate::Refusal;

/// Something that happened. Each kind may gain fields, so end its pattern with `..`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A sign-in reached its outcome.
    #[non_exhaustive]
    SignIn {
        /// What became of it.
        outcome: Outcome,
        /// The id that it claimed, if that is a valid one.
        id: Option<MinionId>,
        /// Where it came from.
        address: IpAddr,
        /// Its key is pending because a rule holds it, or the rules cannot be applied. Leave such
        /// a key to a person.
        held: bool,
    },
    /// Another request was not believed.
    #[non_exhaustive]
    Unopened {
        /// Why not.
        refusal: Refusal,
        /// Where it came from.
        address: IpAddr,
    },
    /// A sign-in or a call on this gate stored a key, or changed its state.
    #[non_exhaustive]
    Key {
        /// Whose key.
        id: MinionId,
        /// Its new state.
        state: KeyState,
    },
    /// An accepted key was deleted, rejected or replaced: by this gate, by `saltgate key` or by hand.
    #[non_exhaustive]
    Revocation {
        /// Whose key.
        id: MinionId,
    },
    /// The publish key changed.
    #[non_exhaustive]
    Rotation {},
    /// This reader fell behind. Revocations may be among what it lost, so list the keys again.
    #[non_exhaustive]
    Missed {
        /// How many events it lost.
        count: u64,
    },
}

/// One reader's place in a gate's events. It does not keep the gate alive.
pub struct Events {
    subscription: Subscription,
    dropped: Counter,
}

impl Gate {
    /// Starts reading events. Each later one is delivered, or counted in an [`Event::Missed`]: a
    /// reader may fall 4096 behind, and never holds the gate up.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let gate = saltgate::Gate::builder(folder.path()).build().await?;
    /// let mut events = gate.events();
    /// gate.rotate().await?;
    /// assert!(matches!(events.next().await, Some(saltgate::Event::Rotation { .. })));
    /// # Ok(()) }
    /// ```
    pub fn events(&self) -> Events {
        let telemetry = self.auth().telemetry();
        let dropped = telemetry.metrics.dropped_events.clone();
        Events { subscription: telemetry.events.subscribe(), dropped }
    }
}

impl Events {
    /// The next event, or `None` once the gate has stopped. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Event> {
        use events::Event::*;
        loop {
            return Some(match self.subscription.next().await?.event.clone() {
                SignIn { outcome, minion, address, held, .. } => Event::SignIn {
                    outcome: Outcome::of(outcome),
                    id: minion.map(MinionId),
                    address,
                    held,
                },
                Unopened { refusal, address } => Event::Unopened { refusal, address },
                Key { id, state } => Event::Key { id: MinionId(id), state: KeyState::of(state) },
                Revocation { id } => Event::Revocation { id: MinionId(id) },
                Rotation { .. } => Event::Rotation {},
                Missed { count } => {
                    self.dropped.inc_by(count);
                    Event::Missed { count }
                }
                // The rest are the daemon's.
                _ => continue,
            });
        }
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
