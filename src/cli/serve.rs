//! `saltgate serve`: what belongs to the process, around a `Server`.

use std::net::TcpListener;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::Context;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use saltgate_core::net::Port;
use saltgate_core::sign_in::{Auth, TestHooks};
use saltgate_proto::crypto::Pem;
use saltgate_stock_master::front::Mode;
use saltgate_stock_master::user::become_master_user;
use tokio::signal::unix::{SignalKind, signal};

use super::logging::Logging;
use super::{Location, close_port};
use crate::config::{Config, LogFormat, LogLevel, UpstreamTransport};
use crate::daemon::{Server, inherited_listeners, io_threads, notify};
use crate::deployment::Deployment;
use crate::ops::masters;

/// What `systemctl status` shows.
const SERVING: &str = "Serving";
const NOT_RELOADED: &str = "Serving on the old settings; the log says why the reload failed";

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Where minions connect; may be repeated [default: where the master listened before
    /// salt-setup moved it; without a master, port 4506 on IPv4 and IPv6]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Vec<String>,
    /// Accept every new key without asking
    #[arg(long)]
    auto_accept: bool,
    /// With --salt-config: who answers sign-ins [default: answer]
    #[arg(long)]
    mode: Option<Mode>,
    /// Relay all requests but sign-ins to a master here, which takes its keys from the control
    /// socket
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "salt_config")]
    upstream: Option<String>,
    /// With --upstream: what that master speaks, whatever minions do [default: zeromq]
    #[arg(long, value_name = "TRANSPORT")]
    upstream_transport: Option<UpstreamTransport>,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "HOST:PORT")]
    metrics_listen: Option<String>,
    /// How much to log [default: info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// How to write the log [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

impl Arguments {
    /// The file's settings, under those of the flags.
    fn resolve(&self) -> anyhow::Result<Deployment> {
        let mut config = self.location.config()?;
        if !self.listen.is_empty() {
            config.listen.clone_from(&self.listen);
        }
        config.auto_accept |= self.auto_accept;
        config.metrics_listen = self.metrics_listen.clone().or(config.metrics_listen);
        config.mode = self.mode.unwrap_or(config.mode);
        config.upstream = self.upstream.clone().or(config.upstream);
        config.upstream_transport = self.upstream_transport.unwrap_or(config.upstream_transport);
        config.log.level = self.log_level.unwrap_or(config.log.level);
        config.log.format = self.log_format.unwrap_or(config.log.format);
        let deployment = Deployment::resolve(config)?;
        deployment.config.check_role()?;
        Ok(deployment)
    }
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let inherited = inherited_listeners()?;
    let deployment = arguments.resolve()?;
    let config = deployment.config.clone();
    let logging = Logging::start(config.log)?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on descriptors");
    }
    let master = deployment.master()?;
    let close = |etc| close_port::for_daemon(etc, config.log.format);
    let _keeper = config.salt_config.as_deref().map(close).transpose()?;
    if let Some(master) = master {
        become_master_user(&master.user)?;
    }
    if deployment.shared_master()?.is_some() {
        masters::join_if_nothing_is_new(&deployment)?;
    }
    logging.start_thread().context("cannot start the log's thread")?;
    let (runtime, port) = io_threads::runtime(&config)?;
    runtime.block_on(serve(arguments, config, inherited, &logging, &port))
}

async fn serve(
    arguments: &Arguments,
    config: Config,
    inherited: Vec<TcpListener>,
    logging: &Logging,
    port: &OnceLock<Weak<Port>>,
) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let server = Server::start_on(inherited, config.clone(), TestHooks::default())?;
    port.get_or_init(|| Arc::downgrade(&server.port));
    announce(&server, &config);
    notify::ready(SERVING);
    notify::feed_watchdog().context("cannot start the watchdog's thread")?;
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hang_up.recv() => reload(&server, arguments, logging),
        }
    }
    tracing::info!("stopping");
    notify::stopping();
    server.drain().await;
    tracing::info!("stopped");
    Ok(())
}

fn reload(server: &Server, arguments: &Arguments, logging: &Logging) {
    notify::reloading();
    match server.reload(arguments.resolve().map(|deployment| deployment.config)) {
        Ok(config) => {
            logging.set_level(config.log.level);
            tracing::info!("reloaded");
            warn_if_open(&config);
            notify::ready(SERVING);
        }
        Err(error) => {
            tracing::error!(error = format!("{error:#}"), "not reloaded; the old settings stand");
            notify::ready(NOT_RELOADED);
        }
    }
}

fn announce(server: &Server, config: &Config) {
    let master = server.auth().map(Auth::master);
    let master = master.as_deref();
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        state_dir = %config.state_dir().display(),
        key_bits = master.map(|master| master.key.public().bits()),
        master_finger = master.and_then(|master| Pem::find(&master.pub_key)).map(|pem| pem.fingerprint().to_string()),
        pub_sig = master.map(|master| master.pub_sig.is_some()),
        store = config.store.as_ref().map(ToString::to_string),
        upstream = config.upstream,
        rsa_backend = master.map_or(config.rsa_backend.resolved(), |master| master.key.backend()).name(),
        max_connections = server.port.connections().capacity(),
        "started"
    );
    warn_if_open(config);
    if let Some(address) = server.metrics_address {
        tracing::info!(%address, "serving metrics");
    }
    for address in &server.addresses {
        tracing::info!(%address, "listening");
    }
}

fn warn_if_open(config: &Config) {
    if config.open_mode {
        tracing::warn!("open mode: anyone who can reach the port gets in, under any id");
    } else if config.auto_accept {
        tracing::warn!("auto-accept: anyone who can reach the port gets in, under any free id");
    }
}
