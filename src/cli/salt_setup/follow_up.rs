//! What is running, and must follow when salt-setup changes the master's port or is undone.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::cli::say;
use crate::host::runtime::block_on;
use crate::host::sockets::PortUse;
use crate::redirect;
use crate::setup::{Clients, Forwarder, Ports, USUAL_PORT, is_loopback};

/// The line by which a bridge says that it listens.
const LISTENING: &str = "listening";

pub(super) struct FollowUp {
    etc: PathBuf,
    changes_port: bool,
    clients: Clients,
    /// A port that a stopped redirect holds closed, and that will have no redirect any more.
    held_port: Option<u16>,
}

impl FollowUp {
    /// For the ports as they are `after` a plan, or for `--undo`. Call it before the plan is applied.
    pub(super) fn new(etc: &Path, after: Option<&Ports>) -> anyhow::Result<Self> {
        let (etc, before) = (std::path::absolute(etc)?, Ports::read(etc).ok());
        let moved_to = after.and_then(|ports| ports.moved_to);
        let changes_port = before.as_ref().is_some_and(|ports| ports.moved_to != moved_to);
        let clients = if changes_port { Clients::running(&etc)? } else { Clients::default() };
        let is_local = before.as_ref().is_some_and(|ports| is_loopback(&ports.own.interface));
        let loses_redirect = !is_local && (after.is_none() || moved_to.is_some());
        // One that is running ends by itself.
        let held_port =
            Some(before.map_or(USUAL_PORT, |ports| ports.own.ret_port)).filter(|port| {
                loses_redirect && !redirect::is_running(*port) && redirect::is_left_closed(*port)
            });
        Ok(Self { etc, changes_port, clients, held_port })
    }

    /// Gives what went wrong. No step depends on another.
    pub(super) fn apply(&self) -> Vec<anyhow::Error> {
        let opened = self.held_port.map(redirect::release);
        let bridged = self.changes_port.then(|| {
            start_forwarder(&self.etc)
                .context("`salt` commands time out until the master is restarted")
        });
        let steps = [opened, bridged, Some(self.clients.restart())];
        steps.into_iter().flatten().filter_map(Result::err).collect()
    }
}

impl fmt::Display for FollowUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(port) = self.held_port {
            writeln!(f, "  open   port {port}, which a stopped `saltgate redirect` holds closed")?;
        }
        self.clients.fmt(f)
    }
}

fn start_forwarder(etc: &Path) -> anyhow::Result<()> {
    let Some(Forwarder { from, to, .. }) = Forwarder::needed(etc)? else { return Ok(()) };
    if !Forwarder::is_on(from.port()) {
        if !PortUse::of(from.port())?.listeners.is_empty() {
            // saltgate still has the port, and passes the commands on itself.
            return Ok(());
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["salt-setup", "--bridge", "--salt-config"]).arg(etc);
        // It outlives this command, so it keeps none of the caller's pipes, folder or secrets.
        command.env_clear().envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let output = command.current_dir("/").process_group(0).spawn()?.stdout;
        let mut line = String::new();
        BufReader::new(output.context("the bridge has no output")?).read_line(&mut line)?;
        ensure!(line.trim() == LISTENING, "cannot listen on {from} for them");
    }
    let (from, to) = (from.port(), to.port());
    say(format_args!(
        "Until the master is restarted, a small process passes `salt` commands from port {from} \
         to port {to}."
    ));
    Ok(())
}

pub(super) fn serve_forwarder(etc: &Path) -> anyhow::Result<()> {
    let bridge = Forwarder::needed(etc)?.context("the master is not running on an old port")?;
    block_on(bridge.serve(etc, || say(LISTENING)))
}
