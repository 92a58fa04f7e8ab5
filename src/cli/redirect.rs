//! `saltgate redirect`: a process of its own, so that the daemon does not need root.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use saltgate_proto::subnet::Subnet;
use tokio::signal::unix::{SignalKind, signal};

use super::logging::Logging;
use super::say;
use crate::config::LogFormat;
use crate::daemon::notify;
use crate::host::runtime::block_on;
use crate::redirect::{self, Addresses, RedirectPlan, SettingsFiles, Terms};
use crate::setup::{Ports, USUAL_PORT, is_loopback};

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
        say(format!("Port {port} has no redirect now, so minions reach the master."));
        return Ok(());
    }
    let Some((etc, ports)) = etc.zip(ports) else {
        let to = arguments.to.context("--to is missing")?;
        return hold(arguments, RedirectPlan::new(port, to, &arguments.subnet)?, None);
    };
    let Arguments { config, to, subnet, dry_run, .. } = arguments;
    let files = SettingsFiles::new(etc, config.clone(), port, *to, subnet.clone());
    let terms = files.first_terms(&ports);
    // The master will start even if the redirect cannot, so its port may have to be closed. It is
    // never opened here, since the terms may come from a guess that has missed a setting.
    let give_up = |why| if terms == Terms::Close && !dry_run { files.close_port(why) } else { why };
    if let Some(error) = unread {
        return Err(give_up(error));
    }
    if terms == Terms::Over || is_loopback(&ports.own.interface) {
        say(format!("Nothing to redirect: no other host finds the master on port {port}."));
        notify::ready("Nothing to redirect");
        return if *dry_run { Ok(()) } else { redirect::release(port) };
    }
    let addresses = files.first_addresses(&ports).map_err(give_up)?;
    let plan = files.plan(addresses).map_err(give_up)?;
    hold(arguments, plan, Some((files, terms, addresses)))
}

fn hold(
    arguments: &Arguments,
    plan: RedirectPlan,
    files: Option<(SettingsFiles, Terms, Addresses)>,
) -> anyhow::Result<()> {
    if arguments.dry_run {
        describe(&plan, matches!(files, Some((_, Terms::Close, _))));
        return Ok(());
    }
    let _logging = Logging::start_now(arguments.log_format)?;
    let files = files.map(|(files, terms, addresses)| files.follow(terms, plan.clone(), addresses));
    let files = files.transpose()?;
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

fn describe(plan: &RedirectPlan, closes: bool) {
    say(format!("# At the start\n{}", plan.install(closes)));
    for route in &plan.routes {
        say(format!("# Each second, while saltgate answers at {}", route.to));
        say(plan.renew(route));
    }
    if !closes {
        say(format!("# At the end\n{}", plan.remove().trim_end()));
    }
}
