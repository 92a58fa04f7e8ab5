//! Gathers the status, with what keeps minions from signing in, enrolling or returning jobs.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use saltgate_core::net::Port;
use saltgate_core::os::files::Identity;
use saltgate_core::state::{Folder, StoreError};
use saltgate_core::store::{KeyCount, PendingKey, Store};
use saltgate_postgres::InDatabase;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_stock_master::front::Front;

use super::Assembly;
use super::admin::status::{Master, Status};
use crate::config::Config;
use crate::history::{HistoryLocation, LockedOut};
use crate::redirect::{Lease, LeaseState};
use crate::setup::{Ports, is_loopback};

/// How often the metrics are brought up to date.
const INTERVAL: Duration = Duration::from_secs(5);
/// The lease is looked at once in so many intervals, since that reads the master's settings.
const LEASE_ROUNDS: u32 = 6;
const DIAL_DEADLINE: Duration = Duration::from_secs(1);
/// A master that has requests and answers none for this long has hung.
const SILENCE: Duration = Duration::from_secs(30);
/// How many sources, and how many pending keys, are named.
const NAMED: usize = 20;
/// The newest pending keys are picked from this many at most.
const PENDING_LOOKED_AT: usize = 1000;
/// A search for locked-out minions that takes longer than this is not repeated for a while.
const SLOW_SEARCH: Duration = Duration::from_millis(250);
/// That rest is this many times as long as the search took.
const SEARCH_REST: u32 = 20;

pub struct Health {
    pub assembly: Assembly,
    port: Arc<Port>,
    listen: Vec<SocketAddr>,
    /// `None` if the daemon keeps no history.
    history: Option<HistoryLocation>,
    salt_config: Option<PathBuf>,
    /// How many replies the master had given, when it last gave one or had nothing to do.
    progress: Mutex<(u64, Instant)>,
    has_had_lease: AtomicBool,
    key_counts: Mutex<[KeyCount; 4]>,
    /// What a slow search found, and until when that result is reused.
    locked_out: Mutex<Option<(LockedOut, Instant)>>,
}

impl Health {
    pub(super) fn new(
        assembly: Assembly,
        config: &Config,
        port: Arc<Port>,
        listen: Vec<SocketAddr>,
    ) -> Arc<Self> {
        Arc::new(Self {
            history: config.history.then(|| assembly.history.clone()),
            assembly,
            port,
            listen,
            salt_config: config.salt_config.as_ref().and_then(|etc| std::path::absolute(etc).ok()),
            progress: (0, Instant::now()).into(),
            has_had_lease: false.into(),
            key_counts: Folder::ALL.map(KeyCount::new).into(),
            locked_out: None.into(),
        })
    }

    /// Keeps the metrics true. Without a relay, the timekeeper does that.
    pub(super) async fn follow(self: Arc<Self>) {
        for round in (0..LEASE_ROUNDS).cycle() {
            let this = Arc::clone(&self);
            let show = move || {
                let metrics = &this.assembly.node.telemetry().metrics;
                metrics.show_faults(&Cause::OF_AUTH, &this.assembly.node.holder.faults());
                if let Some(front) = this.assembly.front.as_deref() {
                    front.show_left_to_master();
                    if round == 0 {
                        this.lease();
                    }
                }
                let faults = this.relay_faults(this.is_unreachable(false));
                metrics.show_faults(&Cause::OF_RELAY, &faults);
            };
            let _ = tokio::task::spawn_blocking(show).await;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// The redirect's lease, which it shows in the metrics too.
    fn lease(&self) -> Option<Lease> {
        let front = self.assembly.front.as_deref()?;
        let ports = self.salt_config.as_deref().and_then(|etc| Ports::read(etc).ok());
        // There is a redirect only if other hosts find the master on its own port.
        let ports = ports.filter(|it| it.moved_to.is_none() && !is_loopback(&it.own.interface));
        let lease = ports.map(|ports| Lease::of(ports.masters()));
        // Minions may reach saltgate some other way, so a redirect that never ran is no loss.
        let is_lost = |lease: Lease| {
            let has_run = self.has_had_lease.fetch_or(lease.state != LeaseState::Stopped, Relaxed);
            match lease.state {
                LeaseState::Active => false,
                LeaseState::Lapsed => true,
                LeaseState::Stopped => has_run || lease.locks_minions_out(),
            }
        };
        front.metrics().lease_lost.set(lease.is_some_and(is_lost).into());
        lease
    }

    /// The relay dials only when it has a request. A master may log each bare connection, so this
    /// dials only if there is cause for doubt, or if someone `is_asking` about an upstream.
    fn is_unreachable(&self, is_asking: bool) -> bool {
        let Some(relay) = self.assembly.node.relay() else { return false };
        let is_in_doubt = self.assembly.front.as_ref().map_or(is_asking, |it| !it.is_live());
        let refuses = || TcpStream::connect_timeout(&relay.address(), DIAL_DEADLINE).is_err();
        match relay.is_unreachable() {
            true => relay.requests() > 0 || refuses(),
            false => is_in_doubt && refuses(),
        }
    }

    fn relay_faults(&self, is_unreachable: bool) -> Vec<Fault> {
        let Some(relay) = self.assembly.node.relay() else { return Vec::new() };
        let (address, mut progress) = (relay.address(), self.progress.lock());
        if relay.requests() == 0 || relay.answers() != progress.0 || is_unreachable {
            *progress = (relay.answers(), Instant::now());
        }
        let master = match progress.1.elapsed() >= SILENCE {
            _ if is_unreachable => Some(format!("it cannot reach {address}, so no job returns")),
            true => Some(format!("the master at {address} has answered nothing for {SILENCE:?}")),
            false => None,
        };
        let spool =
            relay.spool_fault().map(|it| format!("job returns cannot be kept on disk: {it}"));
        let faults = [(Cause::Master, master), (Cause::Spool, spool)].into_iter();
        faults.filter_map(|(cause, what)| Some(cause.because(what?))).collect()
    }

    /// The master, if there is one, and all that is wrong.
    fn examine(&self) -> (Option<Master>, Vec<Fault>) {
        let (node, front) = (&self.assembly.node, self.assembly.front.as_deref());
        front.inspect(|front| front.show_left_to_master());
        let mut faults = node.holder.faults();
        let unreachable = self.is_unreachable(true);
        faults.extend(self.relay_faults(unreachable));
        let master = node.relay().map(|relay| Master {
            address: relay.address(),
            salt_config: self.salt_config.as_ref().map(|etc| etc.to_string_lossy().into()),
            unreachable,
            requests: relay.requests(),
            passing: front.and_then(Front::reason_to_pass),
            left: front.map(Front::left_to_master).unwrap_or_default(),
            lease: self.lease(),
            event_backlog: front.map(|front| front.metrics().bus_backlog.get()),
        });
        (master, faults)
    }

    /// It reads the key folders, and so blocks.
    pub(super) fn status(&self) -> Status {
        let node = &self.assembly.node;
        let (telemetry, connections) = (node.telemetry(), self.port.connections());
        let (reading, keys) = (telemetry.activity.read(Instant::now()), node.holder.keys());
        let (mut sign_ins, mut per_second) = (BTreeMap::new(), BTreeMap::new());
        for outcome in Outcome::ALL {
            *sign_ins.entry(outcome.name().into()).or_default() +=
                telemetry.metrics.counted(outcome);
            *per_second.entry(outcome.name().into()).or_default() += reading.rate(outcome);
        }
        let mirror = self.assembly.front.as_ref().and_then(|front| front.mirror()?.status());
        let is_cut_off = mirror.as_ref().is_some_and(|mirror| mirror.database_fault.is_some());
        let store =
            keys.as_ref().map(|keys| if is_cut_off { keys.store() } else { keys.records() });
        let (keys, pending) = store.map(|store| self.keys(store)).unwrap_or_default();
        let store = store.filter(|_| keys.is_some() && !is_cut_off);
        let locked_out = store.and_then(|store| self.locked_out(store));
        let masters = store.and_then(|store| store.database()?.masters().ok()).unwrap_or_default();
        let stopping = connections.is_draining().then_some("stopping");
        let (master, faults) = self.examine();
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: reading.uptime_seconds(),
            listen: self.listen.clone(),
            obstacle: stopping.or_else(|| node.holder.obstacle()).map(Into::into),
            faults,
            master,
            connections: connections.open(),
            max_connections: connections.capacity(),
            descriptor_limit: getrlimit(Resource::Nofile).current,
            queue: node.holder.queue_depth(),
            sign_ins,
            per_second,
            last_minute: reading.last_minute(),
            latency_seconds: reading.latency(),
            sources: reading.noisiest(NAMED),
            keys,
            pending,
            locked_out,
            mirror,
            masters,
            shadow: self.assembly.front.as_deref().and_then(Front::shadow),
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
            let activity = &self.assembly.node.telemetry().activity;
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
            address: self.assembly.node.telemetry().activity.waiting_at(&id),
            fingerprint: store.fingerprint(Folder::Pending, &id),
            id,
        };
        Ok(found.into_iter().take(NAMED).map(describe).collect())
    }
}
