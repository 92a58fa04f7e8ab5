//! Finds what keeps minions from signing in, enrolling or returning jobs, in any mode.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_stock_master::front::{Front, Shadow};

use super::Assembly;
use super::admin::status::{Master, Probe};
use crate::redirect::{Lease, LeaseState};

/// How often the metrics are brought up to date.
const INTERVAL: Duration = Duration::from_secs(5);
/// The lease is looked at once in so many intervals, since that reads the master's settings.
const LEASE_ROUNDS: u32 = 6;
const DIAL_DEADLINE: Duration = Duration::from_secs(1);
/// A master that has requests and answers none for this long has hung.
const SILENCE: Duration = Duration::from_secs(30);

pub(super) struct Health {
    assembly: Assembly,
    salt_config: Option<PathBuf>,
    /// How many replies the master had given, when it last gave one or had nothing to do.
    progress: Mutex<(u64, Instant)>,
    has_had_lease: AtomicBool,
}

impl Health {
    pub(super) fn new(assembly: Assembly, salt_config: Option<&Path>) -> Arc<Self> {
        let salt_config = salt_config.and_then(|etc| std::path::absolute(etc).ok());
        Arc::new(Self {
            assembly,
            salt_config,
            progress: (0, Instant::now()).into(),
            has_had_lease: false.into(),
        })
    }

    /// Keeps the metrics true. Without a relay, the timekeeper does that.
    pub(super) async fn follow(self: Arc<Self>) {
        for round in (0..LEASE_ROUNDS).cycle() {
            let this = Arc::clone(&self);
            let show = move || {
                let metrics = &this.assembly.node.telemetry().metrics;
                metrics.show_faults(&Cause::OF_AUTH, &this.assembly.node.holder.faults());
                if let Some(front) = this.assembly.front() {
                    front.show_left_to_master();
                    if round == 0 {
                        this.lease();
                    }
                }
                metrics
                    .show_faults(&Cause::OF_RELAY, &this.relay_faults(this.is_unreachable(false)));
            };
            let _ = tokio::task::spawn_blocking(show).await;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// The redirect's lease, which it shows in the metrics too.
    fn lease(&self) -> Option<Lease> {
        let front = self.assembly.front()?;
        let lease = self.salt_config.as_deref().and_then(super::listen::lease);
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
        let is_in_doubt = self.assembly.front().map_or(is_asking, |front| !front.is_live());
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
}

impl Probe for Health {
    fn examine(&self) -> (Option<Master>, Vec<Fault>) {
        let (node, front) = (&self.assembly.node, self.assembly.front());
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

    fn shadow(&self) -> Option<Shadow> {
        self.assembly.front()?.shadow()
    }
}
