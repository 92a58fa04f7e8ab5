//! Live events for any number of readers. A slow reader loses events and holds nobody up.

use std::sync::Arc;

use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::refusal::Refusal;
use serde::Serialize;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::RecvError;

use crate::state::Folder;

/// How far a reader may fall behind. All readers share these, so they bound the memory too.
const BACKLOG: usize = 4096;

/// Something that happened. Minions supply values only, never a name or a field.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// A sign-in request reached its outcome.
    SignIn {
        outcome: Outcome,
        id: Option<String>,
        /// The same id, if it is a valid one.
        #[serde(skip)]
        minion: Option<MinionId>,
        address: std::net::IpAddr,
        transport: &'static str,
        version: Option<u8>,
        /// The key is pending, and no program should accept it.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        held: bool,
        reason: Option<String>,
    },
    /// A node inside another program did not believe a request.
    Unopened { refusal: Refusal, address: std::net::IpAddr },
    /// In shadow mode, the master's answer was not the one that saltgate would have given.
    Disagreement {
        id: String,
        address: std::net::IpAddr,
        saltgate: &'static str,
        master: &'static str,
    },
    /// The node stored a key, or changed its state.
    Key { id: MinionId, state: Folder },
    /// An id lost its accepted key.
    Revocation { id: MinionId },
    /// The publish key changed.
    Rotation { cause: &'static str },
    /// The settings were read again.
    Reload { applied: bool },
    /// From here on this reader is sent every event, or told that it missed some.
    Subscribed,
    /// This reader fell behind.
    Missed { count: u64 },
}

#[derive(Debug, Serialize)]
pub struct Stamped {
    #[serde(flatten)]
    pub event: Event,
    /// Seconds since 1970.
    pub time: f64,
}

impl From<Event> for Stamped {
    fn from(event: Event) -> Self {
        Self { event, time: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() }
    }
}

#[derive(Clone)]
pub struct Events(broadcast::Sender<Arc<Stamped>>);

pub struct Subscription(broadcast::Receiver<Arc<Stamped>>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl Events {
    /// Sends an event. With no reader it is not even built.
    pub fn publish(&self, event: impl FnOnce() -> Event) {
        if self.0.receiver_count() > 0 {
            let _ = self.0.send(Arc::new(event().into()));
        }
    }

    /// Starts reading. Every event published after this returns is delivered or counted.
    pub fn subscribe(&self) -> Subscription {
        Subscription(self.0.subscribe())
    }
}

impl Subscription {
    /// The next event, or `None` when the sending end is gone.
    pub async fn next(&mut self) -> Option<Arc<Stamped>> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(count)) => Some(Arc::new(Event::Missed { count }.into())),
            Err(RecvError::Closed) => None,
        }
    }
}
