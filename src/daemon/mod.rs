//! The daemon: start the parts, keep them running, reload, drain.

pub mod admin;
mod assembly;
mod health;
pub mod io_threads;
mod listen;
pub mod notify;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use saltgate_core::net::{self, Port};
use saltgate_core::node::{Node, Timekeeper};
use saltgate_core::relay::Relay;
use saltgate_core::sign_in::{Auth, TestHooks};
use saltgate_core::state::Disk;
use saltgate_core::telemetry::events::Event;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use admin::control::{self, Control};
use admin::http::Monitor;
use assembly::Assembly;
use health::Health;
use listen::Listen;
pub use listen::inherited_listeners;

use crate::config::Config;
use crate::history::Recorder;
use crate::setup::USUAL_PORT;

/// Longer than any sign-in waits.
const DRAIN_DEADLINE: Duration = Duration::from_secs(6);
/// How long a stopping daemon waits for the master to take job returns.
const RETURN_DEADLINE: Duration = Duration::from_secs(5);
/// Keeps a task that panics at once from spinning.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(50);

pub struct Server {
    /// The settings that it started with.
    config: Config,
    /// Before the node, so that its last batch is written while the folder is still claimed.
    history: Option<Recorder>,
    timekeeper: Option<Timekeeper>,
    assembly: Assembly,
    state: Disk,
    pub port: Arc<Port>,
    /// Where minions connect.
    pub addresses: Vec<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    listeners: JoinSet<()>,
    background: JoinSet<()>,
}

impl Server {
    /// Opens the state, binds every socket, and serves on the current runtime.
    pub fn start(config: Config, hooks: TestHooks) -> anyhow::Result<Self> {
        Self::start_on(Vec::new(), config, hooks)
    }

    /// The same, but any `inherited` listeners take the place of the `listen` setting.
    pub fn start_on(
        inherited: Vec<std::net::TcpListener>,
        config: Config,
        hooks: TestHooks,
    ) -> anyhow::Result<Self> {
        let mut registry = Registry::default();
        let listen = Listen::new(&config, &inherited)?;
        let wanted = &listen.addresses;
        let everywhere = [(Ipv6Addr::UNSPECIFIED, USUAL_PORT).into()];
        let planned = if wanted.is_empty() { &everywhere[..] } else { wanted };
        let assembly = Assembly::start(&config, planned, &mut registry, hooks)?;
        let (node, state) = (&assembly.node, Disk::open_state(&config.state_dir())?);
        config.salt_config.iter().try_for_each(|etc| state.record_master(etc))?;
        let restarts = &node.telemetry().metrics.listener_restarts;
        let request_listeners = if inherited.is_empty() {
            bind_request_port(wanted)?
        } else {
            let adopted = inherited.into_iter().map(net::adopt).collect::<Result<_, _>>();
            adopted.context("cannot use an inherited socket")?
        };
        let addresses: Vec<_> =
            request_listeners.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?;
        let port = Port::new(node.clone(), config.port(), Arc::clone(&assembly.tls), &addresses);
        port.set_balancers(&config.proxy_protocol_from);

        let location = config.history.then_some(&assembly.history);
        let history = location.map(|it| Recorder::start(Arc::clone(node.telemetry()), it));
        let history = history.transpose().context("cannot start the history writer")?;
        let mut background = JoinSet::new();
        let socket = control::bind(&state).context("cannot make the control socket")?;
        let health = Health::new(assembly.clone(), &config, Arc::clone(&port), addresses.clone());
        if node.relay().is_some() {
            background.spawn(Arc::clone(&health).follow());
        }
        let parts = (Control::new(health, state.owner()), Arc::new(socket));
        background.spawn(supervise(restarts.clone(), parts, |(control, s)| control.serve(s)));
        let mut metrics_address = None;
        if let Some(address) = &config.metrics_listen {
            let listener = bind(crate::config::listen_address(address)?, false)?;
            metrics_address = Some(listener.local_addr()?);
            let parts =
                (Monitor::new(registry, node.clone(), Arc::clone(&port)), Arc::new(listener));
            background.spawn(supervise(restarts.clone(), parts, |(monitor, l)| monitor.serve(l)));
        }
        let timekeeper = Timekeeper::start(node, None);
        let timekeeper = Some(timekeeper.context("cannot start the thread that rotates keys")?);
        // Nothing may fail after this, or the returns that it queues would be sent twice.
        if let Some(relay) = node.relay() {
            Arc::clone(&node.holder).resume_returns(relay, &state)?;
            background.spawn(supervise(restarts.clone(), Arc::clone(relay), Relay::keep_returns));
            let strangers = assembly.front.as_ref().map(|_| assembly::strangers as _);
            let watch = move |relay: Arc<Relay>| relay.watch_master(strangers);
            background.spawn(supervise(restarts.clone(), Arc::clone(relay), watch));
            for _ in 0..relay.carriers() {
                background.spawn(supervise(restarts.clone(), Arc::clone(relay), Relay::carry));
            }
        }
        let mut listeners = JoinSet::new();
        for (listener, address) in request_listeners.into_iter().zip(&addresses) {
            let parts = (Arc::new(listener), listen.limit(*address), Arc::clone(&port));
            let accept = |(listener, only, port)| net::accept_loop(listener, only, port);
            // A connection's task starts on the thread that has accepted it.
            for _ in 0..config.io_threads() {
                listeners.spawn(supervise(restarts.clone(), parts.clone(), accept));
            }
        }
        Ok(Self {
            config,
            history,
            timekeeper,
            assembly,
            state,
            port,
            addresses,
            metrics_address,
            listeners,
            background,
        })
    }

    /// What signs minions in, if the keys are saltgate's own.
    pub fn auth(&self) -> Option<&Auth> {
        self.assembly.auth.as_deref()
    }

    /// What stands behind the request port.
    pub fn node(&self) -> &Node {
        &self.assembly.node
    }

    /// Puts new rules and certificates in force: all of them, or after any error none.
    pub fn reload(&self, config: anyhow::Result<Config>) -> anyhow::Result<Config> {
        let result = config.and_then(|config| self.apply(&config).map(|()| config));
        let telemetry = self.node().telemetry();
        let metrics = &telemetry.metrics;
        if result.is_ok() { &metrics.reloads_applied } else { &metrics.reloads_refused }.inc();
        telemetry.events.publish(|| Event::Reload { applied: result.is_ok() });
        result
    }

    fn apply(&self, config: &Config) -> anyhow::Result<()> {
        self.assembly.reload(config, &self.addresses)?;
        self.port.set_balancers(&config.proxy_protocol_from);
        let fixed = |c: &Config| {
            (
                (c.auth(), c.database()),
                c.port(),
                c.listen.clone(),
                c.metrics_listen.clone(),
                (c.io_threads, c.history),
                c.log.format,
                c.relay.window,
                c.relay.queued_bytes,
            )
        };
        if fixed(config) != fixed(&self.config) {
            tracing::warn!(
                "changes to addresses, state_dir, store, history, the master key, threads, sizes under [limits] and \
                 the log's format wait for a restart"
            );
        }
        Ok(())
    }

    /// Stops accepting, answers the sign-ins that were taken in, and closes everything.
    pub async fn drain(mut self) {
        self.listeners.shutdown().await;
        let connections = self.port.connections();
        if tokio::time::timeout(DRAIN_DEADLINE, connections.drain()).await.is_err() {
            tracing::warn!(open = connections.open(), "some connections did not finish");
        }
        if let Some(relay) = self.node().relay() {
            relay.drain(RETURN_DEADLINE).await;
        }
        drop(self.timekeeper.take());
        self.node().holder.stop();
        self.background.shutdown().await;
        drop(self.history.take());
        // The next start removes it if this fails.
        let _ = self.state.remove(control::SOCKET);
    }
}

/// Runs a task again whenever it panics. Its sockets are in `parts`, so none is lost or leaked.
async fn supervise<P: Clone, F: Future<Output = ()>>(
    restarts: Counter,
    parts: P,
    run: impl Fn(P) -> F,
) {
    while AssertUnwindSafe(run(parts.clone())).catch_unwind().await.is_err() {
        restarts.inc();
        tokio::time::sleep(PAUSE_AFTER_PANIC).await;
    }
}

fn bind_request_port(addresses: &[SocketAddr]) -> anyhow::Result<Vec<TcpListener>> {
    if addresses.is_empty() {
        // Where the kernel has no IPv6, the second attempt serves; otherwise it names the fault.
        let both = net::bind((Ipv6Addr::UNSPECIFIED, USUAL_PORT).into(), false);
        let ipv4_only = |_| bind((Ipv4Addr::UNSPECIFIED, USUAL_PORT).into(), false);
        return Ok(vec![both.or_else(ipv4_only)?]);
    }
    let has_v4 = |port| addresses.iter().any(|other| other.is_ipv4() && other.port() == port);
    addresses.iter().map(|&address| bind(address, has_v4(address.port()))).collect()
}

fn bind(address: SocketAddr, v6_only: bool) -> anyhow::Result<TcpListener> {
    net::bind(address, v6_only).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "; stop what holds the port, or choose another",
            _ => "",
        };
        anyhow::anyhow!("cannot listen on {address}: {error}{remedy}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_counted_and_run_again() {
        let (restarts, runs) = (Counter::default(), Counter::<u64>::default());
        supervise(restarts.clone(), runs.clone(), |runs| async move {
            assert!(runs.inc() == 3, "injected fault");
        })
        .await;
        assert_eq!((restarts.get(), runs.get()), (3, 4));
    }
}
