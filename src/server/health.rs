//! Finds what keeps minions from signing in, enrolling or returning jobs, in any mode.

use std::net::{IpAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::admin::status::{Master, Probe};
use crate::fault::{Cause, Fault};
use crate::gate::{Forecast, Gate, Journal};
use crate::id::MinionId;
use crate::redirect::{Lease, LeaseState};
use crate::relay::Relay;
use crate::salt::front::{Front, Shadow};
use crate::store::StoreError;

/// How often the metrics are brought up to date.
const INTERVAL: Duration = Duration::from_secs(5);
/// The lease is looked at once in so many intervals, since that reads the master's settings.
const LEASE_ROUNDS: u32 = 6;
const DIAL_DEADLINE: Duration = Duration::from_secs(1);
/// A master that has requests and answers none for this long has hung.
const SILENCE: Duration = Duration::from_secs(30);

/// Who decides on sign-ins.
pub(super) enum Decider {
    Gate(Arc<Gate>),
    Front(Arc<Front>),
}

pub(super) struct Health {
    decider: Decider,
    journal: Arc<Journal>,
    relay: Option<Arc<Relay>>,
    salt_config: Option<PathBuf>,
    /// How many replies the master had given, when it last gave one or had nothing to do.
    progress: Mutex<(u64, Instant)>,
    has_had_lease: AtomicBool,
}

impl Health {
    pub(super) fn new(
        decider: Decider,
        journal: Arc<Journal>,
        relay: Option<Arc<Relay>>,
        salt_config: Option<&Path>,
    ) -> Arc<Self> {
        let salt_config = salt_config.and_then(|etc| std::path::absolute(etc).ok());
        Arc::new(Self {
            decider,
            journal,
            relay,
            salt_config,
            progress: (0, Instant::now()).into(),
            has_had_lease: false.into(),
        })
    }

    /// Keeps the metrics true. A gate of saltgate's own shows its faults by itself.
    pub(super) async fn follow(self: Arc<Self>) {
        for round in (0..LEASE_ROUNDS).cycle() {
            let this = Arc::clone(&self);
            let show = move || {
                let metrics = &this.journal.metrics;
                if let Decider::Front(front) = &this.decider {
                    metrics.show_faults(&Cause::OF_GATE, &front.faults());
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
        let Decider::Front(front) = &self.decider else { return None };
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
        let Some(relay) = &self.relay else { return false };
        let is_in_doubt = match &self.decider {
            Decider::Front(front) => !front.is_live(),
            Decider::Gate(_) => is_asking,
        };
        let refuses = || TcpStream::connect_timeout(&relay.address(), DIAL_DEADLINE).is_err();
        match relay.is_unreachable() {
            true => relay.requests() > 0 || refuses(),
            false => is_in_doubt && refuses(),
        }
    }

    fn relay_faults(&self, is_unreachable: bool) -> Vec<Fault> {
        let Some(relay) = &self.relay else { return Vec::new() };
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
        let (mut faults, passing, left) = match &self.decider {
            Decider::Gate(gate) => (gate.faults(), None, Vec::new()),
            Decider::Front(front) => {
                front.show_left_to_master();
                (front.faults(), front.reason_to_pass(), front.left_to_master())
            }
        };
        let unreachable = self.is_unreachable(true);
        faults.extend(self.relay_faults(unreachable));
        let master = self.relay.as_ref().map(|relay| Master {
            address: relay.address(),
            salt_config: self.salt_config.as_ref().map(|etc| etc.to_string_lossy().into()),
            unreachable,
            requests: relay.requests(),
            passing,
            left,
            lease: self.lease(),
            event_backlog: match &self.decider {
                Decider::Gate(_) => None,
                Decider::Front(front) => Some(front.event_backlog()),
            },
        });
        (master, faults)
    }

    fn shadow(&self) -> Option<Shadow> {
        if let Decider::Front(front) = &self.decider { front.shadow() } else { None }
    }

    fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        match &self.decider {
            Decider::Gate(gate) => gate.forecast(id, address),
            Decider::Front(front) => front.forecast(id, address),
        }
    }
}
