//! What differs between a daemon that stands alone and one before a stock master.

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::task::JoinSet;

use super::supervise;
use crate::autosign::Autosign;
use crate::config::Config;
use crate::gate::{Gate, Hooks, Journal, Service};
use crate::metrics::{FrontMetrics, Metrics};
use crate::relay::{Relay, spool};
use crate::salt::front::Front;
use crate::store::Disk;
use crate::transport::{SharedTls, Tls};

/// How often a rotation or a restarted master is looked for.
const TICK: Duration = Duration::from_millis(250);
/// How long a stopping daemon waits for the master to take job returns.
const RETURN_DEADLINE: Duration = Duration::from_secs(5);

pub(super) enum Role {
    Alone(Arc<Gate>),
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
        let metrics = Arc::new(Metrics::register(registry));
        let Some(settings) = config.front(addresses) else {
            *tls.write() = config.tls.as_ref().map(Tls::load).transpose()?;
            return Ok(Self::Alone(
                Gate::start(&config.gate(), config.rules(), metrics, hooks)?.into(),
            ));
        };
        let disk = Disk::create_state(&config.state_dir(), None)?;
        let claim = disk.claim()?;
        let (journal, metrics) = (Journal::new(metrics).into(), FrontMetrics::register(registry));
        Ok(Self::Front {
            front: Front::start(settings, journal, metrics, Arc::clone(tls))?.into(),
            _claim: claim,
        })
    }

    pub(super) fn service(&self) -> Arc<dyn Service> {
        match self {
            Self::Alone(gate) => gate.clone(),
            Self::Front { front, .. } => front.clone(),
        }
    }

    /// Starts the work that goes on between requests. Nothing may fail after this.
    pub(super) fn run(&self, state: &Disk, tasks: &mut JoinSet<()>) -> anyhow::Result<()> {
        let restarts = self.service().journal().metrics.listener_restarts.clone();
        match self {
            Self::Alone(gate) => {
                drop(tasks.spawn(supervise(restarts, Arc::clone(gate), keep_time)))
            }
            Self::Front { front, .. } => {
                spool::take(state)?.into_iter().for_each(|body| front.resume(body));
                for _ in 0..front.relay().carriers() {
                    tasks.spawn(supervise(
                        restarts.clone(),
                        Arc::clone(front.relay()),
                        Relay::carry,
                    ));
                }
                tasks.spawn(supervise(restarts, Arc::clone(front), follow_master));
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
        match (self, config.front(addresses)) {
            (Self::Alone(gate), None) => {
                let (rules, loaded) =
                    (config.rules(), config.tls.as_ref().map(Tls::load).transpose()?);
                Autosign::new(&rules.autosign, gate.store().disk().owner()).check()?;
                gate.set_rules(rules);
                *tls.write() = loaded;
                Ok(())
            }
            (Self::Front { front, .. }, Some(settings)) => front.reload(settings),
            _ => anyhow::bail!("setting or removing salt_config takes a restart"),
        }
    }

    /// Delivers the job returns that were taken in, or keeps them for the next run.
    pub(super) async fn finish(&self, state: &Disk) {
        let Self::Front { front, .. } = self else {
            return;
        };
        let unsent = front.relay().drain(RETURN_DEADLINE).await;
        match spool::save(state, &unsent) {
            Ok(()) if unsent.is_empty() => {}
            Ok(()) => {
                tracing::info!(count = unsent.len(), "job returns are kept for the next start")
            }
            Err(error) => tracing::error!(count = unsent.len(), %error, "job returns are lost"),
        }
        front.stop();
    }
}

async fn keep_time(gate: Arc<Gate>) {
    loop {
        tokio::time::sleep(TICK).await;
        gate.tick();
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
