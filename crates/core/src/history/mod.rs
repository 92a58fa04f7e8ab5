//! What is known of each minion's sign-ins, wherever that is kept. No decision on a sign-in rests
//! on it.

pub mod bounds;
mod watch;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;

pub use watch::{Moment, Watch};

use crate::os::clock::Time;
use crate::telemetry::sightings::{Batch, Sighting, Tally, is_admitted};

/// Reads a history. A daemon may be writing it meanwhile.
pub trait History {
    /// Calls `visit` for each of `ids`, which are in order, with its attempts, the latest first.
    fn each_of(&self, ids: &[&MinionId], visit: &mut dyn FnMut(&[Attempt])) -> anyhow::Result<()>;

    /// The ids, in order, that have an attempt with one of these outcomes.
    fn ids_with(&self, outcomes: &[Outcome]) -> anyhow::Result<Vec<MinionId>>;

    /// Up to `reach` ids on either side of `id`, in the order of the alphabet.
    fn neighbours(&self, id: &str, reach: u32) -> anyhow::Result<Vec<MinionId>>;

    fn last_sightings(&self) -> anyhow::Result<BTreeMap<String, Time>>;

    fn watch(&self) -> anyhow::Result<Watch>;

    /// A name that is the same on every host, if several hosts share this history.
    fn shared_name(&self) -> Option<&str> {
        None
    }

    /// One id's attempts, the latest first.
    fn attempts(&self, id: &MinionId) -> anyhow::Result<Vec<Attempt>> {
        let mut found = Vec::new();
        self.each_of(&[id], &mut |attempts| found = attempts.into())?;
        Ok(found)
    }
}

/// Writes one daemon's sightings to a history, and keeps that within its [`bounds`].
pub trait HistoryWriter: Send {
    /// Writes a batch whole or not at all. It blocks. A failure leaves a gap in the [`Watch`].
    fn write(&mut self, batch: &Batch) -> anyhow::Result<()>;

    /// How often an idle daemon must write an empty batch, to show that it is still watching.
    fn heartbeat(&self) -> Duration;
}

/// An id's requests from one address, with one key and one outcome.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub address: IpAddr,
    pub outcome: String,
    pub fingerprint: Option<Fingerprint>,
    pub first: Time,
    pub last: Time,
    pub count: i64,
    pub transport: String,
    pub version: Option<u8>,
    pub reason: Option<String>,
    /// The master that it came to, where several share the history.
    pub master: Option<String>,
}

impl Attempt {
    pub fn of(what: &Sighting, tally: &Tally) -> Self {
        Self {
            address: what.address,
            outcome: what.outcome.into(),
            fingerprint: what.fingerprint,
            first: tally.first,
            last: tally.last,
            count: tally.count.into(),
            transport: tally.transport.into(),
            version: tally.version,
            reason: tally.reason.clone(),
            master: None,
        }
    }

    pub fn was(&self, outcome: Outcome) -> bool {
        self.outcome == outcome.name()
    }

    /// Whether the minion got in, which needs an accepted key.
    pub fn is_admitted(&self) -> bool {
        is_admitted(&self.outcome)
    }
}
