//! `saltgate redirect`: apart from the daemon, so that only this needs root.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use saltgate_proto::subnet::Subnet;
use saltgate_stock_master::front::Mode;
use saltgate_stock_master::settings::paths::is_set_up;
use saltgate_stock_master::{Conflict, Engine};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::logging::Logging;
use super::say;
use crate::config::{Config, Log, LogFormat};
use crate::daemon::{front_addresses, notify};
use crate::host::firewall::block_on;
use crate::host::sockets::PortUse;
use crate::redirect::{self, RedirectPlan, Terms};
use crate::setup::{Ports, USUAL_PORT, has_bus, is_loopback, running_port};

/// How often the settings files are read again.
const ROUND: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder of the master's settings, usually /etc/salt. It gives the other flags' defaults
    #[arg(long, value_name = "DIR")]
    salt_config: Option<PathBuf>,
    /// With --salt-config: saltgate's settings file [default: /etc/saltgate/saltgate.toml, if it
    /// exists]
    #[arg(long, value_name = "FILE", requires = "salt_config")]
    config: Option<PathBuf>,
    /// The master's request port, which minions connect to [default: its ret_port, or 4506]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Where saltgate listens on this host, such as 0.0.0.0:4507, [::]:4507 or 10.0.0.1:4507
    /// [default with --salt-config: where `saltgate serve` does]
    #[arg(long, value_name = "ADDRESS:PORT", required_unless_present_any = ["salt_config", "remove"])]
    to: Option<SocketAddr>,
    /// The minions to redirect, IPv4 or IPv6; may be repeated [default with --salt-config: all]
    #[arg(long, value_name = "CIDR", num_args = 1.., value_delimiter = ',')]
    #[arg(required_unless_present_any = ["salt_config", "remove"])]
    subnet: Vec<Subnet>,
    /// Print what nft would be given, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Remove the table that a stopped redirect has left. This opens a port that it held closed
    #[arg(long, conflicts_with_all = ["to", "subnet", "dry_run"])]
    remove: bool,
    /// How to write the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let etc = arguments.salt_config.as_deref();
    let (ports, unread) = match etc.map(Ports::read).transpose() {
        Ok(ports) => (ports, None),
        Err(error) => match etc.and_then(Ports::guess) {
            Some(guess) => (Some(guess), Some(error)),
            None => return Err(error),
        },
    };
    let port = arguments.port.or(ports.as_ref().map(|it| it.own.ret_port)).unwrap_or(USUAL_PORT);
    if arguments.remove {
        block_on(redirect::remove(port))?;
        say(format_args!("Port {port} has no redirect now, so minions reach the master."));
        return Ok(());
    }
    let files = etc.map(|etc| Files::new(etc, arguments, port));
    let terms = files.as_ref().zip(ports.as_ref()).map(|(files, ports)| {
        // At boot, what listens on a port that the master has left is saltgate's own socket.
        let may_run = || has_bus(&ports.own) || redirect::is_left_closed(port);
        // Rules that cannot be read may be rules that stop keys.
        files.terms(ports, may_run).unwrap_or(Terms::Close)
    });
    if let Some(error) = unread {
        return Err(give_up(arguments, port, terms, error));
    }
    if terms == Some(Terms::Over) || ports.as_ref().is_some_and(|it| is_loopback(&it.own.interface))
    {
        say(format_args!("Nothing to redirect: no other host finds the master on port {port}."));
        notify::ready("Nothing to redirect");
        return if arguments.dry_run { Ok(()) } else { redirect::release(port) };
    }
    let planned = match files.as_ref().zip(ports.as_ref()) {
        Some((files, ports)) => {
            files.ends(ports, None).and_then(|it| Ok((files.plan(it)?, Some(it))))
        }
        None => {
            let to = arguments.to.context("--to is missing")?;
            RedirectPlan::new(port, to, &arguments.subnet).map(|plan| (plan, None))
        }
    };
    let (plan, ends) = planned.map_err(|error| give_up(arguments, port, terms, error))?;
    if arguments.dry_run {
        describe(&plan, terms == Some(Terms::Close));
        return Ok(());
    }
    let logging = Logging::start(Log { format: arguments.log_format, ..Log::default() })?;
    logging.start_thread()?;
    let files = files.zip(terms).zip(ends);
    let files =
        files.map(|((files, terms), ends)| files.follow(terms, plan.clone(), ends)).transpose()?;
    block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut hang_up = signal(SignalKind::hangup())?;
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
                _ = hang_up.recv() => {}
            }
        };
        redirect::hold(plan, files, || notify::ready("Renewing the lease"), stop).await
    })
}

/// No redirect can start, and the master will. Closes its port if a lapsed lease would.
fn give_up(
    arguments: &Arguments,
    port: u16,
    terms: Option<Terms>,
    why: anyhow::Error,
) -> anyhow::Error {
    // The terms may rest on a guess that has missed an accept, so they open no port.
    if arguments.dry_run || terms != Some(Terms::Close) {
        return why;
    }
    let done = redirect::close(port, &subnets(&arguments.subnet, &["0.0.0.0/0", "::/0"]));
    why.context(match done {
        Ok(()) => format!(
            "port {port} is held closed, since the master would accept keys that saltgate stops, \
             and the redirect cannot start"
        ),
        Err(error) => format!("{error:#}; and the redirect cannot start"),
    })
}

fn subnets(given: &[Subnet], otherwise: &[&str]) -> Vec<Subnet> {
    match given {
        [] => otherwise.iter().filter_map(|text| text.parse().ok()).collect(),
        given => given.to_vec(),
    }
}

/// Where the master and saltgate listen.
#[derive(Clone, Copy)]
struct Ends {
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
struct Files {
    etc: PathBuf,
    config: Option<PathBuf>,
    port: u16,
    to: Option<SocketAddr>,
    subnets: Vec<Subnet>,
    was_set_up: bool,
}

impl Files {
    fn new(etc: &Path, arguments: &Arguments, port: u16) -> Self {
        let (config, to, subnets) =
            (arguments.config.clone(), arguments.to, arguments.subnet.clone());
        Self { etc: etc.into(), config, port, to, subnets, was_set_up: is_set_up(etc) }
    }

    /// `may_run` says whether what listens on the port can be the master.
    fn terms(&self, ports: &Ports, may_run: impl FnOnce() -> bool) -> anyhow::Result<Terms> {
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

    fn ends(&self, ports: &Ports, old: Option<Ends>) -> anyhow::Result<Ends> {
        let masters = SocketAddr::new(ports.default_listen()?.ip(), self.port);
        let listen = |config: Config| {
            let all = front_addresses(&config, ports)?.into_iter();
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

    fn plan(&self, Ends { masters, to }: Ends) -> anyhow::Result<RedirectPlan> {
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
    fn follow(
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

fn describe(plan: &RedirectPlan, closes: bool) {
    say(format_args!("# At the start\n{}", plan.install(closes)));
    for route in &plan.routes {
        say(format_args!("# Each second, while saltgate answers at {}", route.to));
        say(plan.renew(route));
    }
    if !closes {
        say(format_args!("# At the end\n{}", plan.remove().trim_end()));
    }
}
