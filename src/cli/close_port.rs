//! `saltgate close-port`: a process of its own, so that the daemon can stop being root.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use clap::{Args, ValueEnum};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};

use super::logging::Logging;
use super::say;
use crate::config::LogFormat;
use crate::daemon::notify;
use crate::host::runtime::block_on;
use crate::setup::{PortCloser, Ports};

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder of the master's settings
    #[arg(long, value_name = "DIR", default_value = "/etc/salt")]
    salt_config: PathBuf,
    /// Keep running, and close the port again whenever a firewall reload opens it
    #[arg(long)]
    keep: bool,
    /// End when standard input does, for `saltgate serve`
    #[arg(long, hide = true, requires = "keep")]
    until_input_ends: bool,
    /// With --keep: how to write the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let etc = &arguments.salt_config;
    etc.read_dir().with_context(|| format!("cannot read {}", etc.display()))?;
    let closer = PortCloser::of(etc)?;
    if !arguments.keep {
        let ports = block_on(closer.close())?;
        ports.iter().for_each(|port| say(format!("Port {port} is closed to other hosts.")));
        if ports.is_empty() {
            say("No port to close: it is not moved, is on loopback, or is left to your firewall.");
        }
        return Ok(());
    }
    let _logging = Logging::start_now(arguments.log_format)?;
    block_on(async {
        // A reload that is sent to every saltgate process must not end this one.
        let _hang_up = signal(SignalKind::hangup())?;
        if arguments.until_input_ends {
            let input = std::io::stdin().as_fd().try_clone_to_owned()?;
            let mut input = pipe::Receiver::from_owned_fd(input)?;
            tokio::select! {
                _ = input.read_u8() => return Ok(()),
                never = closer.keep_closed() => never,
            }
        }
        let ports = closer.close().await?;
        tracing::info!(?ports, "closed to other hosts");
        notify::ready("Keeping the port closed");
        closer.keep_closed().await
    })
}

/// Closes the moved port for `serve`, which must still be root. The process that this gives keeps
/// it closed until it is dropped. A failure stops no minion, so it is only logged.
pub(super) fn for_daemon(etc: &Path, format: LogFormat) -> anyhow::Result<Option<Child>> {
    let ports = Ports::read(etc)?;
    if let Some(Err(error)) = ports.exposed().map(|_| crate::redirect::release(ports.public())) {
        tracing::error!(error = format!("{error:#}"), "an earlier redirect holds the port closed");
    }
    let Some(port) = ports.to_close() else { return Ok(None) };
    let closer = PortCloser::of(etc)?;
    if let Err(error) = block_on(closer.close()) {
        if !block_on(closer.closed_by(port, true)).is_ok_and(|by| by.is_some()) {
            tracing::error!(
                port,
                error = format!("{error:#}"),
                "cannot close the master's port, so other hosts may bypass saltgate; run \
                 `saltgate doctor`"
            );
        }
        return Ok(None);
    }
    tracing::info!(port, "the master's port is closed to other hosts");
    let keeper = start_keeper(etc, format).inspect_err(|error| {
        tracing::warn!(%error, port, "a firewall reload may open the master's port again");
    });
    Ok(keeper.ok())
}

fn start_keeper(etc: &Path, format: LogFormat) -> std::io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["close-port", "--keep", "--until-input-ends", "--salt-config"]).arg(etc);
    command.args(format.to_possible_value().map(|it| format!("--log-format={}", it.get_name())));
    // It needs none of the daemon's secrets. HOME is for an include that starts with `~`.
    let kept = ["PATH", "HOME"].into_iter().filter_map(|it| Some((it, std::env::var_os(it)?)));
    command.env_clear().envs(kept).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()
}
