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

use super::{RedirectPlan, Terms};
use crate::config::Config;
use crate::host::sockets::PortUse;
use crate::setup::{Ports, running_port};

/// How often the settings files are read again.
const ROUND: Duration = Duration::from_secs(1);

pub fn subnets(given: &[Subnet], otherwise: &[&str]) -> Vec<Subnet> {
    match given {
        [] => otherwise.iter().filter_map(|text| text.parse().ok()).collect(),
        given => given.to_vec(),
    }
}

/// Where the master and saltgate listen.
#[derive(Clone, Copy)]
pub struct Ends {
    masters: SocketAddr,
    to: SocketAddr,
}

/// A process keeps its `old` address until it is restarted, whatever its files say.
fn in_use(old: SocketAddr, written: SocketAddr) -> SocketAddr {
    let is_old = |it: &IpAddr| *it == old.ip() || it.is_unspecified() && old.ip().is_unspecified();
    let stays = || PortUse::of(old.port()).is_ok_and(|it| it.listeners.iter().any(is_old));
    if old != written && stays() { old } else { written }
}

/// The master's settings and saltgate's. They give the plan, and say what a lapse does while no
/// daemon can.
pub struct SettingsFiles {
    etc: PathBuf,
    config: Option<PathBuf>,
    port: u16,
    to: Option<SocketAddr>,
    subnets: Vec<Subnet>,
    was_set_up: bool,
}

impl SettingsFiles {
    pub fn new(
        etc: &Path,
        config: Option<PathBuf>,
        port: u16,
        to: Option<SocketAddr>,
        subnets: Vec<Subnet>,
    ) -> Self {
        Self { etc: etc.into(), config, port, to, subnets, was_set_up: is_set_up(etc) }
    }

    /// `may_run` says whether what listens on the port can be the master.
    pub fn terms(&self, ports: &Ports, may_run: impl FnOnce() -> bool) -> anyhow::Result<Terms> {
        let is_free = || PortUse::of(self.port).is_ok_and(|it| it.listeners.is_empty());
        let has_left = ports.masters() != self.port
            && running_port(&ports.own)
                .map_or_else(|| !may_run() || is_free(), |it| it != self.port);
        if has_left || self.was_set_up && !is_set_up(&self.etc) {
            return Ok(Terms::Over);
        }
        let config = Config::load(self.config.as_deref())?;
        let engine = Engine::connect(&ports.own.sock_dir).ok();
        let conflict = Conflict::find(&config.rules(), &ports.own, engine.as_ref());
        let closes = config.mode == Mode::Answer && conflict.is_some();
        Ok(if closes { Terms::Close } else { Terms::FallBack })
    }

    pub fn ends(&self, ports: &Ports, old: Option<Ends>) -> anyhow::Result<Ends> {
        let masters = SocketAddr::new(ports.default_listen()?.ip(), self.port);
        let listen = |config: Config| {
            let all = ports.listen(&config)?.into_iter();
            let best = all.min_by_key(|it| (it.ip().is_loopback(), it.ip() != masters.ip()));
            best.context("saltgate listens nowhere")
        };
        let config = || Config::load(self.config.as_deref());
        let to = match (self.to, old) {
            (Some(to), _) => to,
            // The port must be closed even if saltgate cannot start on its settings.
            (None, None) => listen(config().unwrap_or_default())?,
            // Once the master has left the port, saltgate takes it, and the redirect ends.
            (None, Some(old)) => {
                let written = config().and_then(listen).ok().filter(|it| it.port() != self.port);
                written.map_or(old.to, |written| in_use(old.to, written))
            }
        };
        Ok(Ends { masters: old.map_or(masters, |old| in_use(old.masters, masters)), to })
    }

    pub fn plan(&self, Ends { masters, to }: Ends) -> anyhow::Result<RedirectPlan> {
        let everyone = match masters.ip() {
            IpAddr::V4(_) => &["0.0.0.0/0"][..],
            IpAddr::V6(address) if address.is_unspecified() => &["0.0.0.0/0", "::/0"],
            IpAddr::V6(_) => &["::/0"],
        };
        let mut plan = RedirectPlan::new(self.port, to, &subnets(&self.subnets, everyone))?;
        plan.masters_address = Some(masters.ip()).filter(|address| !address.is_unspecified());
        Ok(plan)
    }

    /// Reads them on a thread of its own, so that a slow disk cannot cost the lease. The channel
    /// closes if the new addresses allow no plan.
    pub fn follow(
        self,
        mut terms: Terms,
        plan: RedirectPlan,
        mut ends: Ends,
    ) -> std::io::Result<watch::Receiver<(Terms, RedirectPlan)>> {
        let (sender, receiver) = watch::channel((terms, plan));
        std::thread::Builder::new().name("settings".into()).spawn(move || {
            let mut reported = None;
            while !sender.is_closed() {
                let read = Ports::read(&self.etc).and_then(|ports| {
                    let moved = self.ends(&ports, Some(ends)).map(|new| ends = new);
                    terms = self.terms(&ports, || true)?;
                    moved
                });
                let fault = read.err().map(|error| format!("{error:#}"));
                if let Some(error) = fault.as_ref().filter(|_| fault != reported) {
                    tracing::error!(error, "cannot read the settings");
                }
                reported = fault;
                match self.plan(ends) {
                    Ok(plan) => _ = sender.send_replace((terms, plan)),
                    Err(error) => return tracing::error!(%error, "cannot use the new addresses"),
                }
                std::thread::sleep(ROUND);
            }
        })?;
        Ok(receiver)
    }
}
