//! `saltgate redirect`: apart from the daemon, so that only this needs root.

use std::net::SocketAddr;

use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use super::logging::Logging;
use super::say;
use crate::config::{Log, LogFormat};
use crate::redirect::{self, Plan};
use crate::subnet::Subnet;

#[derive(Args)]
pub(super) struct Arguments {
    /// The master's request port, which minions connect to
    #[arg(long, default_value_t = 4506, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Where saltgate listens on this host, such as 0.0.0.0:4507, [::]:4507 or 10.0.0.1:4507
    #[arg(long, value_name = "ADDRESS:PORT")]
    to: SocketAddr,
    /// The minions to redirect, IPv4 or IPv6; may be repeated
    #[arg(long, value_name = "CIDR", required = true, num_args = 1.., value_delimiter = ',')]
    subnet: Vec<Subnet>,
    /// Print what nft would be given, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How to write the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let plan = Plan::new(arguments.port, arguments.to, &arguments.subnet)?;
    if arguments.dry_run {
        describe(&plan);
        return Ok(());
    }
    let logging = Logging::start(Log { format: arguments.log_format, ..Log::default() })?;
    logging.start_thread()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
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
        redirect::hold(&plan, stop).await
    })
}

fn describe(plan: &Plan) {
    say(format_args!("# At the start\n{}", plan.install()));
    for route in &plan.routes {
        say(format_args!("# Each second, while saltgate answers at {}", route.to));
        say(plan.renew(route));
    }
    say(format_args!("# At the end\n{}", plan.remove().trim_end()));
}
