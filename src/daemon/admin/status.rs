//! What a daemon says of itself. `docs/operating.md` describes the fields.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use saltgate_core::net::Port;
use saltgate_core::node::Node;
use saltgate_core::os::files::Identity;
use saltgate_core::state::{Folder, StoreError};
use saltgate_core::store::{KeyCount, PendingKey, Store};
use saltgate_core::telemetry::activity::{Latency, Source};
use saltgate_postgres::InDatabase;
use saltgate_proto::fault::{Fault, PassReason};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_stock_master::front::Shadow;
use serde::{Deserialize, Serialize};

use crate::history::{HistoryLocation, LockedOut};

/// How many sources, and how many pending keys, are named.
const NAMED: usize = 20;
/// The newest pending keys are picked from this many at most.
const PENDING_LOOKED_AT: usize = 1000;
/// A search for locked-out minions that takes longer than this is not repeated for a while.
const SLOW_SEARCH: Duration = Duration::from_millis(250);
/// That rest is this many times as long as the search took.
const SEARCH_REST: u32 = 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub release: String,
    pub pid: u32,
    pub uptime_seconds: usize,
    pub listen: Vec<SocketAddr>,
    /// Why no minion can be served, if that is so.
    pub obstacle: Option<String>,
    /// Why some cannot sign in, enrol or return jobs.
    pub faults: Vec<Fault>,
    pub master: Option<Master>,
    pub connections: usize,
    pub max_connections: usize,
    pub descriptor_limit: Option<u64>,
    pub queue: usize,
    /// By outcome, since the start.
    pub sign_ins: BTreeMap<String, u64>,
    /// By outcome, over the last few seconds.
    pub per_second: BTreeMap<String, f64>,
    pub last_minute: Vec<u32>,
    pub latency_seconds: Option<Latency>,
    pub sources: Vec<Source>,
    /// By state. Absent if they cannot be read.
    pub keys: Option<BTreeMap<String, usize>>,
    pub pending: Vec<PendingKey>,
    /// Absent if no history is kept, or if it cannot be read.
    pub locked_out: Option<LockedOut>,
    /// Only in shadow mode.
    pub shadow: Option<Shadow>,
}

/// The master that requests are relayed to.
#[derive(Debug, Serialize, Deserialize)]
pub struct Master {
    pub address: SocketAddr,
    /// The folder of its settings, if it is a stock one.
    pub salt_config: Option<String>,
    /// Whether the latest attempt to connect failed.
    pub unreachable: bool,
    /// Requests that wait for it or are with it.
    pub requests: i64,
    /// Why sign-ins are left to it, if they are.
    pub passing: Option<String>,
    /// Why it gets some or all of them although the mode is `answer`.
    pub left: Vec<PassReason>,
    /// The redirect, if the master has kept the port that minions use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<crate::redirect::Lease>,
    /// Events that wait for its bus, if it is a stock one.
    pub event_backlog: Option<i64>,
}

/// What only the whole daemon knows. Its calls block.
pub trait Probe: Send + Sync {
    /// The master, if there is one, and all that is wrong.
    fn examine(&self) -> (Option<Master>, Vec<Fault>);
    /// What shadow mode has shown, if that is the mode.
    fn shadow(&self) -> Option<Shadow>;
}

/// Gathers a daemon's status.
pub struct Reporter {
    node: Node,
    port: Arc<Port>,
    listen: Vec<SocketAddr>,
    probe: Arc<dyn Probe>,
    /// `None` if the daemon keeps no history.
    history: Option<HistoryLocation>,
    key_counts: Mutex<[KeyCount; 4]>,
    /// What a slow search found, and until when that result is reused.
    locked_out: Mutex<Option<(LockedOut, Instant)>>,
}

impl Reporter {
    pub fn new(
        node: Node,
        port: Arc<Port>,
        listen: Vec<SocketAddr>,
        probe: Arc<dyn Probe>,
        history: Option<HistoryLocation>,
    ) -> Arc<Self> {
        let key_counts = Mutex::new(Folder::ALL.map(KeyCount::new));
        Arc::new(Self { node, port, listen, probe, history, key_counts, locked_out: None.into() })
    }

    /// It reads the key folders, and so blocks.
    pub fn status(&self) -> Status {
        let (telemetry, connections) = (self.node.telemetry(), self.port.connections());
        let (reading, keys) = (telemetry.activity.read(Instant::now()), self.node.holder.keys());
        let (mut sign_ins, mut per_second) = (BTreeMap::new(), BTreeMap::new());
        for outcome in Outcome::ALL {
            *sign_ins.entry(outcome.name().into()).or_default() +=
                telemetry.metrics.counted(outcome);
            *per_second.entry(outcome.name().into()).or_default() += reading.rate(outcome);
        }
        let store = keys.as_ref().map(|keys| keys.store());
        let (keys, pending) = store.map(|store| self.keys(store)).unwrap_or_default();
        let locked_out = store.filter(|_| keys.is_some()).and_then(|store| self.locked_out(store));
        let stopping = connections.is_draining().then_some("stopping");
        let (master, faults) = self.probe.examine();
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: reading.uptime_seconds(),
            listen: self.listen.clone(),
            obstacle: stopping.or_else(|| self.node.holder.obstacle()).map(Into::into),
            faults,
            master,
            connections: connections.open(),
            max_connections: connections.capacity(),
            descriptor_limit: getrlimit(Resource::Nofile).current,
            queue: self.node.holder.queue_depth(),
            sign_ins,
            per_second,
            last_minute: reading.last_minute(),
            latency_seconds: reading.latency(),
            sources: reading.noisiest(NAMED),
            keys,
            pending,
            locked_out,
            shadow: self.probe.shadow(),
        }
    }

    fn locked_out(&self, store: &Store) -> Option<LockedOut> {
        let history = self.history.as_ref()?;
        let (mut kept, began) = (self.locked_out.lock(), Instant::now());
        if let Some((found, _)) = kept.as_ref().filter(|(_, until)| began < *until) {
            return Some(found.clone());
        }
        let found = LockedOut::find(store, &*history.open().ok()?).ok()?;
        let took = began.elapsed();
        *kept = (took > SLOW_SEARCH).then(|| (found.clone(), began + took * SEARCH_REST));
        Some(found)
    }

    fn keys(&self, store: &Store) -> (Option<BTreeMap<String, usize>>, Vec<PendingKey>) {
        if let Some(database) = store.database() {
            let (counts, pending) = database.key_overview(NAMED).ok().unzip();
            let activity = &self.node.telemetry().activity;
            let place = |it: PendingKey| PendingKey {
                address: it.address.or_else(|| activity.waiting_at(&it.id)),
                ..it
            };
            return (counts, pending.into_iter().flatten().map(place).collect());
        }
        (self.count(store).ok(), self.pending(store).unwrap_or_default())
    }

    fn count(&self, store: &Store) -> Result<BTreeMap<String, usize>, StoreError> {
        (Folder::ALL.iter().zip(self.key_counts.lock().iter_mut()))
            .map(|(folder, key_count)| Ok((folder.name().into(), key_count.count(store)?)))
            .collect()
    }

    fn pending(&self, store: &Store) -> Result<Vec<PendingKey>, StoreError> {
        let mut ids = Vec::new();
        for shard in store.disk().layout().shards() {
            if ids.len() < PENDING_LOOKED_AT {
                store.disk().list_keys(&shard.folder(Folder::Pending), |name| {
                    let has_room = ids.len() < PENDING_LOOKED_AT;
                    ids.extend(has_room.then(|| MinionId::stored(name).ok()).flatten());
                })?;
            }
        }
        let mut found = Vec::new();
        for id in ids {
            found.extend(store.seen(Folder::Pending, &id)?.map(|seen| (seen.identity, id)));
        }
        found.sort_by_key(|(file, _)| std::cmp::Reverse(file.modified));
        let describe = |(file, id): (Identity, MinionId)| PendingKey {
            age_seconds: file.age().as_secs(),
            address: self.node.telemetry().activity.waiting_at(&id),
            fingerprint: store.fingerprint(Folder::Pending, &id),
            id,
        };
        Ok(found.into_iter().take(NAMED).map(describe).collect())
    }
}
