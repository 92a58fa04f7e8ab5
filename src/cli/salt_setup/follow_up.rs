//! What salt-setup does for running programs, once it has changed the master's port or is undone.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::cli::say;
use crate::host::runtime::block_on;
use crate::redirect;
use crate::setup::{BootUnit, Forwarder, PortCloser, Ports, USUAL_PORT, is_loopback, systemctl};

/// Salt's services that read the master's port once, when they start.
const CLIENTS: [&str; 2] = ["salt-api.service", "salt-syndic.service"];

pub(super) struct FollowUp {
    etc: PathBuf,
    changes_port: bool,
    /// Those that are running, and so must be restarted.
    clients: Vec<&'static str>,
    /// A port that a stopped redirect holds closed, and that will have no redirect any more.
    held_port: Option<u16>,
}

impl FollowUp {
    /// For the ports as they will be `after` a plan, or for `--undo`. Call it before any change.
    pub(super) fn new(etc: &Path, after: Option<&Ports>) -> anyhow::Result<Self> {
        let (etc, before) = (std::path::absolute(etc)?, Ports::read(etc).ok());
        let moved_to = after.and_then(|ports| ports.moved_to);
        let changes_port = before.as_ref().is_some_and(|ports| ports.moved_to != moved_to);
        let clients = if changes_port { running_clients(&etc)? } else { Vec::new() };
        let is_local = before.as_ref().is_some_and(|ports| is_loopback(&ports.own.interface));
        let loses_redirect = !is_local && (after.is_none() || moved_to.is_some());
        // A redirect that is still running opens the port by itself.
        let port = before.map_or(USUAL_PORT, |ports| ports.own.ret_port);
        let opens = loses_redirect && !redirect::is_running(port) && redirect::is_left_closed(port);
        Ok(Self { etc, changes_port, clients, held_port: opens.then_some(port) })
    }

    /// Takes every step, even after one has failed, and gives the errors.
    pub(super) fn apply(&self) -> Vec<anyhow::Error> {
        let opened = self.held_port.map(redirect::release);
        let forwarded = self.changes_port.then(|| {
            start_forwarder(&self.etc)
                .context("`salt` commands time out until the master is restarted")
        });
        let restarted = self.clients.iter().try_for_each(|unit| {
            systemctl(&["try-restart", unit]).with_context(|| format!("restart {unit} yourself"))
        });
        let steps = [opened, forwarded, Some(restarted)];
        steps.into_iter().flatten().filter_map(Result::err).collect()
    }
}

impl fmt::Display for FollowUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(port) = self.held_port {
            writeln!(f, "  open   port {port}, which a stopped `saltgate redirect` holds closed")?;
        }
        self.clients.iter().try_for_each(|it| writeln!(f, "  restart {it}, which has the old port"))
    }
}

/// Salt's units are for the master in `/etc/salt`, so any other has none.
fn running_clients(etc: &Path) -> anyhow::Result<Vec<&'static str>> {
    let closer = PortCloser::of(etc)?;
    let has_units = closer.tag.is_none() && BootUnit::of(&closer).is_some();
    let is_running = |unit: &&str| has_units && systemctl(&["is-active", unit]).is_ok();
    Ok(CLIENTS.into_iter().filter(is_running).collect())
}

fn start_forwarder(etc: &Path) -> anyhow::Result<()> {
    let Some(forwarder) = Forwarder::needed(etc)? else { return Ok(()) };
    if !forwarder.start_process(etc)? {
        return Ok(());
    }
    let (from, to) = (forwarder.from.port(), forwarder.to.port());
    say(format!(
        "Until the master is restarted, a small process passes `salt` commands from port {from} \
         to port {to}."
    ));
    Ok(())
}

pub(super) fn serve_forwarder(etc: &Path) -> anyhow::Result<()> {
    let forwarder = Forwarder::needed(etc)?.context("the master is not running on an old port")?;
    block_on(forwarder.serve(etc, || say(Forwarder::LISTENING)))
}
