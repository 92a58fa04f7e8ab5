//! What differs between a daemon with keys of its own and one before a stock master.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::task::JoinSet;

use super::health::{Decider, Health};
use super::supervise;
use crate::audit::Audit;
use crate::autosign::Autosign;
use crate::config::Config;
use crate::gate::{Gate, Hooks, Journal, Service};
use crate::metrics::{FrontMetrics, Metrics, RelayMetrics};
use crate::relay::Relay;
use crate::salt::front::Front;
use crate::store::Disk;
use crate::transport::{SharedTls, Tls};
use crate::upstream::Forwarder;

/// How often a restarted master is looked for.
const TICK: Duration = Duration::from_millis(250);
/// How long a stopping daemon waits for the master to take job returns.
const RETURN_DEADLINE: Duration = Duration::from_secs(5);

pub(super) enum Role {
    Alone { gate: crate::Gate, upstream: Option<Arc<Forwarder>> },
    Front { front: Arc<Front>, _claim: File },
}

impl Role {
    pub(super) fn start(
        config: &Config,
        addresses: &[SocketAddr],
        tls: &SharedTls,
        registry: &mut Registry,
        hooks: Hooks,
    ) -> anyhow::Result<Self> {
        config.check_hook()?;
        let metrics = Arc::new(Metrics::register(registry));
        let Some(settings) = config.front(addresses) else {
            *tls.write() = config.tls.as_ref().map(Tls::load).transpose()?;
            let wanted = config.upstream();
            let target = wanted.as_ref().map(|wanted| wanted.target(addresses)).transpose()?;
            let gate = crate::Gate::for_daemon(config, metrics, hooks)?;
            let upstream = wanted.zip(target).map(|(wanted, target)| {
                let metrics = RelayMetrics::register(registry);
                Arc::new(Forwarder::new(Arc::clone(gate.core()), target, wanted.relay, metrics))
            });
            return Ok(Self::Alone { gate, upstream });
        };
        let disk = Disk::create_state(&config.state_dir(), None)?;
        disk.ensure_not_joined()?;
        let (claim, disk) = (disk.claim()?, disk.following_its_name()?);
        let (journal, metrics) =
            (Journal::new(metrics, Audit::new(disk)).into(), FrontMetrics::register(registry));
        Ok(Self::Front {
            front: Front::start(settings, journal, metrics, Arc::clone(tls))?.into(),
            _claim: claim,
        })
    }

    pub(super) fn service(&self) -> Arc<dyn Service> {
        match self {
            Self::Alone { gate, upstream: None } => gate.core().clone(),
            Self::Alone { upstream: Some(upstream), .. } => upstream.clone(),
            Self::Front { front, .. } => front.clone(),
        }
    }

    pub(super) fn journal(&self) -> Arc<Journal> {
        match self {
            Self::Alone { gate, .. } => gate.core().shared_journal(),
            Self::Front { front, .. } => front.shared_journal(),
        }
    }

    /// The gate, if its keys are saltgate's own.
    pub(super) fn gate(&self) -> Option<&Arc<Gate>> {
        if let Self::Alone { gate, .. } = self { Some(gate.core()) } else { None }
    }

    fn relay(&self) -> Option<&Arc<Relay>> {
        match self {
            Self::Alone { upstream, .. } => upstream.as_deref().map(Forwarder::relay),
            Self::Front { front, .. } => Some(front.relay()),
        }
    }

    /// Starts to follow the daemon's health. A stock master's settings are in `etc`.
    pub(super) fn health(&self, etc: Option<&Path>, tasks: &mut JoinSet<()>) -> Arc<Health> {
        let decider = match self {
            Self::Alone { gate, .. } => Decider::Gate(Arc::clone(gate.core())),
            Self::Front { front, .. } => Decider::Front(Arc::clone(front)),
        };
        let health = Health::new(decider, self.journal(), self.relay().cloned(), etc);
        if self.relay().is_some() {
            tasks.spawn(Arc::clone(&health).follow());
        }
        health
    }

    /// Starts the work that goes on between requests. Nothing may fail after this.
    pub(super) fn run(&self, state: &Disk, tasks: &mut JoinSet<()>) -> anyhow::Result<()> {
        let restarts = self.service().journal().metrics.listener_restarts.clone();
        match self {
            Self::Alone { upstream, .. } => {
                upstream.as_ref().map(|upstream| upstream.resume(state)).transpose()?;
            }
            Self::Front { front, .. } => {
                front.resume(state)?;
                tasks.spawn(supervise(restarts.clone(), Arc::clone(front), follow_master));
            }
        }
        if let Some(relay) = self.relay() {
            tasks.spawn(supervise(restarts.clone(), Arc::clone(relay), Relay::keep_returns));
            let parts = (Arc::clone(relay), matches!(self, Self::Front { .. }));
            tasks.spawn(supervise(restarts.clone(), parts, |(it, stock)| it.watch_master(stock)));
            for _ in 0..relay.carriers() {
                tasks.spawn(supervise(restarts.clone(), Arc::clone(relay), Relay::carry));
            }
        }
        Ok(())
    }

    pub(super) fn reload(
        &self,
        config: &Config,
        addresses: &[SocketAddr],
        tls: &SharedTls,
    ) -> anyhow::Result<()> {
        config.check_hook()?;
        match (self, config.front(addresses)) {
            (Self::Alone { gate, upstream }, None) => {
                let target =
                    config.upstream().map(|wanted| wanted.target(addresses)).transpose()?;
                anyhow::ensure!(
                    target.is_some() == upstream.is_some(),
                    "setting or removing upstream takes a restart"
                );
                let (rules, loaded) =
                    (config.rules(), config.tls.as_ref().map(Tls::load).transpose()?);
                let disk = gate.core().store().disk();
                Autosign::new(&rules.autosign, disk.owner(), disk.path()).check()?;
                gate.core().set_rules(rules);
                *tls.write() = loaded;
                if let Some((upstream, target)) = upstream.as_ref().zip(target) {
                    upstream.relay().set_target(target);
                }
                Ok(())
            }
            (Self::Front { front, .. }, Some(settings)) => front.reload(settings),
            _ => anyhow::bail!("setting or removing salt_config takes a restart"),
        }
    }

    /// Delivers the job returns that were taken in, or keeps them for the next run.
    pub(super) async fn finish(&self) {
        let Some(relay) = self.relay() else {
            return;
        };
        relay.drain(RETURN_DEADLINE).await;
        if let Self::Front { front, .. } = self {
            front.stop();
        }
    }
}

async fn follow_master(front: Arc<Front>) {
    loop {
        let front = Arc::clone(&front);
        if let Some(panic) = tokio::task::spawn_blocking(move || front.tick())
            .await
            .err()
            .and_then(|error| error.try_into_panic().ok())
        {
            std::panic::resume_unwind(panic);
        }
        tokio::time::sleep(TICK).await;
    }
}
