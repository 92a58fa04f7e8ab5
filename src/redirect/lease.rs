//! How the redirect of a port stands, as other processes can find out.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::time::Duration;

use anyhow::Context;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::plan::table_name;
use crate::host::firewall::{Rules, Table};
use crate::host::runtime::block_on;

const DEADLINE: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: u64 = 1024;
/// No local user can keep the redirect busy with questions.
const PAUSE: Duration = Duration::from_millis(10);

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

fn name(port: u16) -> String {
    format!("saltgate-lease-{port}")
}

fn ask(port: u16) -> io::Result<Lease> {
    // Not blocking, or a stopped process with a full backlog would hold this call for ever.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name(port).as_bytes())?)?;
    // Anyone can take the name.
    let owner = sockopt::socket_peercred(&socket)?.uid;
    if !owner.is_root() && owner != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let (stream, mut answer) = (UnixStream::from(socket), Vec::new());
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
    Ok(serde_json::from_slice(&answer)?)
}

/// Gives the latest value to each process that asks. Only root could read it from the kernel.
pub(super) fn show(first: Lease) -> watch::Sender<Lease> {
    let (sender, latest) = watch::channel(first);
    let bind = || {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name(first.port))?)?;
        listener.set_nonblocking(true)?;
        tokio::net::UnixListener::from_std(listener)
    };
    match bind() {
        Ok(listener) => drop(tokio::spawn(async move {
            loop {
                if let Ok((mut stream, _)) = listener.accept().await {
                    let answer = serde_json::to_vec(&*latest.borrow()).unwrap_or_default();
                    _ = stream.write_all(&answer).await;
                }
                tokio::time::sleep(PAUSE).await;
            }
        })),
        Err(error) => tracing::warn!(%error, "`saltgate status` will not see the lease"),
    }
    sender
}

async fn rules(port: u16) -> anyhow::Result<Rules> {
    Ok(Table::named(table_name(port)).rules().await?.unwrap_or_default())
}

/// Whether the table in the kernel keeps minions from the master's port.
pub(super) async fn table_closes(port: u16) -> anyhow::Result<bool> {
    Ok(rules(port).await?.rejects())
}

/// Whether the table closes `port` and has no lease. Only root can tell. It blocks.
pub fn is_left_closed(port: u16) -> bool {
    block_on(rules(port)).is_ok_and(|rules| rules.rejects() && !rules.has_elements())
}

/// Whether `saltgate redirect` is running for `port`.
pub fn is_running(port: u16) -> bool {
    claim_name(port).and_then(|name| UnixDatagram::unbound()?.connect_addr(&name)).is_ok()
}

fn claim_name(port: u16) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("saltgate-redirect-{port}"))
}

/// Keeps two commands from sharing a table. Like the table, the name belongs to the network
/// namespace, and unlike a file it goes when the process does.
pub(super) fn claim(port: u16) -> anyhow::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&claim_name(port)?)
        .with_context(|| format!("cannot claim port {port}; stop the other `saltgate redirect`"))
}
