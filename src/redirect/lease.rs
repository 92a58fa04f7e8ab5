//! The state of a port's redirect, and how other processes find it out.

use std::io::{self, Read};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::plan::table;
use crate::host::firewall::Rules;
use crate::host::runtime::block_on;
use crate::host::socket_name::SocketName;

const DEADLINE: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: u64 = 1024;

/// The redirect of the master's request port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub port: u16,
    pub state: LeaseState,
    /// Whether the port is closed without a lease. Otherwise minions go to the master.
    pub lapse_closes_port: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeaseState {
    /// Minions are sent to saltgate.
    Active,
    /// `saltgate redirect` runs, and gets no answer from saltgate.
    Lapsed,
    /// `saltgate redirect` does not run, or does not answer.
    Stopped,
}

impl Lease {
    /// What `saltgate redirect` says of `port`. It blocks.
    pub fn of(port: u16) -> Self {
        ask(port).unwrap_or(Self { port, state: LeaseState::Stopped, lapse_closes_port: false })
    }

    /// Whether minions reach neither saltgate nor the master. It blocks.
    pub fn locks_minions_out(self) -> bool {
        match self.state {
            LeaseState::Active => false,
            LeaseState::Lapsed => self.lapse_closes_port,
            LeaseState::Stopped => is_left_closed(self.port),
        }
    }
}

impl std::fmt::Display for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let port = self.port;
        let fate = match self.lapse_closes_port {
            true => "the port is held closed",
            false => "minions go to the master",
        };
        match self.state {
            LeaseState::Active => write!(f, "active on port {port}; if it lapses, {fate}"),
            LeaseState::Lapsed => write!(f, "LAPSED on port {port}, so {fate}"),
            LeaseState::Stopped => {
                write!(f, "NONE: `saltgate redirect` is not running for port {port}")
            }
        }
    }
}

fn lease_name(port: u16) -> SocketName {
    SocketName::new("lease", port)
}

fn ask(port: u16) -> io::Result<Lease> {
    let ((stream, owner), mut answer) = (lease_name(port).connect()?, Vec::new());
    // Anyone can take the name.
    if !owner.is_root() && owner != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
    Ok(serde_json::from_slice(&answer)?)
}

/// Gives the latest value to each process that asks. Only root could read it from the kernel.
pub(super) fn show(first: Lease) -> watch::Sender<Lease> {
    let (sender, latest) = watch::channel(first);
    let answer = move || serde_json::to_vec(&*latest.borrow()).unwrap_or_default();
    if let Err(error) = lease_name(first.port).serve(answer) {
        tracing::warn!(%error, "`saltgate status` will not see the lease");
    }
    sender
}

pub(super) async fn rules(port: u16) -> anyhow::Result<Rules> {
    Ok(table(port).rules().await?.unwrap_or_default())
}

/// Whether the table closes `port` and has no lease. Only root can tell. It blocks.
pub fn is_left_closed(port: u16) -> bool {
    block_on(rules(port)).is_ok_and(|rules| rules.rejects() && !rules.has_elements())
}

/// Whether `saltgate redirect` is running for `port`.
pub fn is_running(port: u16) -> bool {
    claim_name(port).is_claimed()
}

fn claim_name(port: u16) -> SocketName {
    SocketName::new("redirect", port)
}

/// Keeps two commands from changing the same table.
pub(super) fn claim(port: u16) -> anyhow::Result<UnixDatagram> {
    let taken = || format!("cannot claim port {port}; stop the other `saltgate redirect`");
    claim_name(port).claim().with_context(taken)
}
