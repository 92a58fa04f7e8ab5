//! `saltgate redirect`: apart from the daemon, so that only this needs root.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::logging::Logging;
use super::say;
use crate::config::{Config, Log, LogFormat};
use crate::firewall::block_on;
use crate::redirect::{self, Plan, Terms};
use crate::salt::Engine;
use crate::salt::front::Mode;
use crate::salt::setup::{Conflict, Ports, USUAL_PORT, is_loopback, is_set_up, running_port};
use crate::server::{front_addresses, notify};
use crate::subnet::Subnet;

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
    let ports = arguments.salt_config.as_deref().map(Ports::read).transpose()?;
    let port = arguments.port.or(ports.as_ref().map(|it| it.own.ret_port)).unwrap_or(USUAL_PORT);
    if arguments.remove {
        block_on(redirect::remove(port))?;
        say(format_args!("Port {port} has no redirect now, so minions reach the master."));
        return Ok(());
    }
    let files = arguments.salt_config.as_deref().map(|etc| Files::new(etc, arguments, port));
    // Rules that cannot be read may be rules that stop keys.
    let terms = files.as_ref().map(|files| files.terms().unwrap_or(Terms::Close));
    if terms == Some(Terms::Over) || ports.as_ref().is_some_and(|it| is_loopback(&it.own.interface))
    {
        say(format_args!("Nothing to redirect: no other host finds the master on port {port}."));
        notify::ready("Nothing to redirect");
        return if arguments.dry_run { Ok(()) } else { redirect::release(port) };
    }
    let plan = plan(arguments, port, ports.as_ref())?;
    if arguments.dry_run {
        describe(&plan, terms == Some(Terms::Close));
        return Ok(());
    }
    let logging = Logging::start(Log { format: arguments.log_format, ..Log::default() })?;
    logging.start_thread()?;
    let terms = files.zip(terms).map(|(files, first)| files.follow(first)).transpose()?;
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
        redirect::hold(plan, terms, || notify::ready("Renewing the lease"), stop).await
    })
}

fn plan(arguments: &Arguments, port: u16, ports: Option<&Ports>) -> anyhow::Result<Plan> {
    let Some(ports) = ports else {
        return Plan::new(port, arguments.to.context("--to is missing")?, &arguments.subnet);
    };
    let masters = ports.default_listen()?.ip();
    let to = match arguments.to {
        Some(to) => to,
        None => {
            // The port must be closed even if saltgate cannot start on its settings.
            let config = Config::load(arguments.config.as_deref()).unwrap_or_default();
            let all = front_addresses(&config, ports)?;
            let best = all.into_iter().min_by_key(|it| (it.ip().is_loopback(), it.ip() != masters));
            best.context("saltgate listens nowhere")?
        }
    };
    let everyone = match masters {
        IpAddr::V4(_) => &["0.0.0.0/0"][..],
        IpAddr::V6(address) if address.is_unspecified() => &["0.0.0.0/0", "::/0"],
        IpAddr::V6(_) => &["::/0"],
    };
    let everyone = Vec::from_iter(everyone.iter().filter_map(|text| text.parse().ok()));
    let subnets = if arguments.subnet.is_empty() { &everyone } else { &arguments.subnet };
    let mut plan = Plan::new(port, to, subnets)?;
    plan.masters_address = Some(masters).filter(|address| !address.is_unspecified());
    Ok(plan)
}

/// The master's settings and saltgate's, which say what a lapse does while no daemon can.
struct Files {
    etc: PathBuf,
    config: Option<PathBuf>,
    port: u16,
    was_set_up: bool,
}

impl Files {
    fn new(etc: &Path, arguments: &Arguments, port: u16) -> Self {
        Self { etc: etc.into(), config: arguments.config.clone(), port, was_set_up: is_set_up(etc) }
    }

    fn terms(&self) -> anyhow::Result<Terms> {
        let ports = Ports::read(&self.etc)?;
        let has_left = ports.masters() != self.port && running_port(&ports.own) != Some(self.port);
        if has_left || self.was_set_up && !is_set_up(&self.etc) {
            return Ok(Terms::Over);
        }
        let config = Config::load(self.config.as_deref())?;
        let engine = Engine::connect(&ports.own.sock_dir).ok();
        let conflict = Conflict::find(&config.rules(), &ports.own, engine.as_ref());
        let closes = config.mode == Mode::Answer && conflict.is_some();
        Ok(if closes { Terms::Close } else { Terms::FallBack })
    }

    /// Reads them on a thread of its own, so that a slow disk cannot cost the lease.
    fn follow(self, first: Terms) -> std::io::Result<watch::Receiver<Terms>> {
        let (sender, receiver) = watch::channel(first);
        std::thread::Builder::new().name("settings".into()).spawn(move || {
            let mut reported = None;
            while !sender.is_closed() {
                let terms = self.terms().map_err(|error| format!("{error:#}"));
                match &terms {
                    Ok(new) => {
                        _ = sender.send_if_modified(|it| std::mem::replace(it, *new) != *new)
                    }
                    Err(error) if reported.as_ref() == Some(error) => {}
                    Err(error) => tracing::error!(error, "cannot read the settings"),
                }
                reported = terms.err();
                std::thread::sleep(ROUND);
            }
        })?;
        Ok(receiver)
    }
}

fn describe(plan: &Plan, closes: bool) {
    say(format_args!("# At the start\n{}", plan.install(closes)));
    for route in &plan.routes {
        say(format_args!("# Each second, while saltgate answers at {}", route.to));
        say(plan.renew(route));
    }
    if !closes {
        say(format_args!("# At the end\n{}", plan.remove().trim_end()));
    }
}
