//! What the master's settings and saltgate's say of the redirect, read again each second.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use saltgate_proto::subnet::Subnet;
use saltgate_stock_master::front::Mode;
use saltgate_stock_master::settings::paths::is_set_up;
use saltgate_stock_master::{Conflict, Engine};
use tokio::sync::watch;

use super::{RedirectPlan, Terms, is_left_closed};
use crate::config::Config;
use crate::host::sockets::PortUse;
use crate::setup::{Ports, has_bus, running_port};

/// How often the settings files are read again.
const ROUND: Duration = Duration::from_secs(1);
const ALL_IPV4: &str = "0.0.0.0/0";
const ALL_IPV6: &str = "::/0";

/// The master's settings and saltgate's. They give the plan. While no daemon answers, they also say
/// whether the port is closed without a lease.
pub struct SettingsFiles {
    etc: PathBuf,
    config_file: Option<PathBuf>,
    port: u16,
    /// This and `subnets` come from flags, which outrank the files.
    to: Option<SocketAddr>,
    subnets: Vec<Subnet>,
    was_set_up: bool,
}

/// Where the master and saltgate listen.
#[derive(Clone, Copy)]
pub struct Addresses {
    master: SocketAddr,
    saltgate: SocketAddr,
}

impl SettingsFiles {
    pub fn new(
        etc: &Path,
        config_file: Option<PathBuf>,
        port: u16,
        to: Option<SocketAddr>,
        subnets: Vec<Subnet>,
    ) -> Self {
        Self { etc: etc.into(), config_file, port, to, subnets, was_set_up: is_set_up(etc) }
    }

    /// The terms when the redirect starts.
    pub fn first_terms(&self, ports: &Ports) -> Terms {
        // At boot, what listens on a port that the master has left is saltgate's own socket.
        let may_run = || has_bus(&ports.own) || is_left_closed(self.port);
        // Rules that cannot be read may be rules that stop keys.
        self.terms(ports, self.config(), may_run).unwrap_or(Terms::Close)
    }

    /// The addresses when the redirect starts.
    pub fn first_addresses(&self, ports: &Ports) -> anyhow::Result<Addresses> {
        // The port must be closed even if saltgate cannot start on its settings.
        self.addresses(ports, Some(&self.config().unwrap_or_default()), None)
    }

    fn config(&self) -> anyhow::Result<Config> {
        Config::load(self.config_file.as_deref())
    }

    /// `may_run` says whether what listens on the port can be the master.
    fn terms(
        &self,
        ports: &Ports,
        config: anyhow::Result<Config>,
        may_run: impl FnOnce() -> bool,
    ) -> anyhow::Result<Terms> {
        let is_free = || PortUse::of(self.port).is_ok_and(|it| it.listeners.is_empty());
        let has_left = ports.masters() != self.port
            && running_port(&ports.own)
                .map_or_else(|| !may_run() || is_free(), |it| it != self.port);
        if has_left || self.was_set_up && !is_set_up(&self.etc) {
            return Ok(Terms::Over);
        }
        let (config, engine) = (config?, Engine::connect(&ports.own.sock_dir).ok());
        let conflict = Conflict::find(&config.rules(), &ports.own, engine.as_ref());
        let closes = config.mode == Mode::Answer && conflict.is_some();
        Ok(if closes { Terms::Close } else { Terms::FallBack })
    }

    /// Without a `config`, saltgate's address stays the `old` one.
    fn addresses(
        &self,
        ports: &Ports,
        config: Option<&Config>,
        old: Option<Addresses>,
    ) -> anyhow::Result<Addresses> {
        let master = SocketAddr::new(ports.default_listen()?.ip(), self.port);
        let listen = || {
            let all = config.map_or(Ok(Vec::new()), |config| ports.listen(config))?.into_iter();
            let best = all.min_by_key(|it| (it.ip().is_loopback(), it.ip() != master.ip()));
            best.context("saltgate listens nowhere")
        };
        let saltgate = match (self.to, old) {
            (Some(to), _) => to,
            (None, None) => listen()?,
            // Once the master has left the port, saltgate takes it, and the redirect ends.
            (None, Some(old)) => {
                let written = listen().ok().filter(|it| it.port() != self.port);
                written.map_or(old.saltgate, |written| in_use(old.saltgate, written))
            }
        };
        Ok(Addresses { master: old.map_or(master, |old| in_use(old.master, master)), saltgate })
    }

    pub fn plan(&self, Addresses { master, saltgate }: Addresses) -> anyhow::Result<RedirectPlan> {
        let everyone = match master.ip() {
            IpAddr::V4(_) => &[ALL_IPV4][..],
            IpAddr::V6(address) if address.is_unspecified() => &[ALL_IPV4, ALL_IPV6],
            IpAddr::V6(_) => &[ALL_IPV6],
        };
        let mut plan = RedirectPlan::new(self.port, saltgate, &self.subnets_or(everyone))?;
        plan.masters_address = Some(master.ip()).filter(|address| !address.is_unspecified());
        Ok(plan)
    }

    fn subnets_or(&self, everyone: &[&str]) -> Vec<Subnet> {
        match self.subnets.is_empty() {
            true => everyone.iter().filter_map(|text| text.parse().ok()).collect(),
            false => self.subnets.clone(),
        }
    }

    /// Closes the port for good, because no redirect can start. It adds the result to `why`.
    pub fn close_port(&self, why: anyhow::Error) -> anyhow::Error {
        let port = self.port;
        why.context(match super::close(port, &self.subnets_or(&[ALL_IPV4, ALL_IPV6])) {
            Ok(()) => format!(
                "port {port} is held closed, since the master would accept keys that saltgate stops, \
                 and the redirect cannot start"
            ),
            Err(error) => format!("{error:#}; and the redirect cannot start"),
        })
    }

    /// Reads the files on a thread of its own, so that a slow disk cannot delay a renewal. The
    /// channel closes if the new addresses allow no plan.
    pub fn follow(
        self,
        mut terms: Terms,
        plan: RedirectPlan,
        mut addresses: Addresses,
    ) -> std::io::Result<watch::Receiver<(Terms, RedirectPlan)>> {
        let (sender, receiver) = watch::channel((terms, plan));
        std::thread::Builder::new().name("settings".into()).spawn(move || {
            let mut reported = None;
            while !sender.is_closed() {
                let read = Ports::read(&self.etc).and_then(|ports| {
                    let config = self.config();
                    let found = self.addresses(&ports, config.as_ref().ok(), Some(addresses));
                    let moved = found.map(|new| addresses = new);
                    terms = self.terms(&ports, config, || true)?;
                    moved
                });
                let fault = read.err().map(|error| format!("{error:#}"));
                if let Some(error) = fault.as_ref().filter(|_| fault != reported) {
                    tracing::error!(error, "cannot read the settings");
                }
                reported = fault;
                match self.plan(addresses) {
                    Ok(plan) => _ = sender.send_replace((terms, plan)),
                    Err(error) => return tracing::error!(%error, "cannot use the new addresses"),
                }
                std::thread::sleep(ROUND);
            }
        })?;
        Ok(receiver)
    }
}

/// A process keeps its `old` address until it is restarted, whatever its files say.
fn in_use(old: SocketAddr, written: SocketAddr) -> SocketAddr {
    let is_old = |it: &IpAddr| *it == old.ip() || it.is_unspecified() && old.ip().is_unspecified();
    let stays = || PortUse::of(old.port()).is_ok_and(|it| it.listeners.iter().any(is_old));
    if old != written && stays() { old } else { written }
}
