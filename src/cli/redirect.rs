//! `saltgate redirect`: apart from the daemon, so that only this needs root.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use saltgate_proto::subnet::Subnet;
use tokio::signal::unix::{SignalKind, signal};

use super::logging::Logging;
use super::say;
use crate::config::{Log, LogFormat};
use crate::daemon::notify;
use crate::host::runtime::block_on;
use crate::redirect::{self, RedirectPlan, SettingsFiles, Terms, subnets};
use crate::setup::{Ports, USUAL_PORT, has_bus, is_loopback};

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
    let files = etc.map(|etc| {
        SettingsFiles::new(
            etc,
            arguments.config.clone(),
            port,
            arguments.to,
            arguments.subnet.clone(),
        )
    });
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
