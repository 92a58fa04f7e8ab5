//! Keeps `salt` commands working between a change of the master's port and its restart.
//!
//! They use the new port at once. The forwarder listens there, for this host only, and passes
//! everything on to the old port. It ends with that master, so the next one finds the port free.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::net;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use saltgate_stock_master::bus;
use saltgate_stock_master::settings::MasterSettings;
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::{Ports, running_port};
use crate::host::socket_name::SocketName;
use crate::host::sockets::PortUse;

const MAX_CONNECTIONS: usize = 256;
/// How often the master's files are read, to see whether the port has changed again.
const ROUND: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAULT: Duration = Duration::from_millis(100);

pub struct Forwarder {
    /// Where `salt` commands go now.
    pub from: SocketAddr,
    /// Where the running master still is.
    pub to: SocketAddr,
    /// The master's event bus, which closes when the master ends.
    master: net::UnixStream,
}

impl Forwarder {
    /// The line that a forwarder's process prints once it listens.
    pub const LISTENING: &str = "listening";

    /// `None` unless the master in `etc` is running on another port than its files name.
    pub fn needed(etc: &Path) -> anyhow::Result<Option<Self>> {
        let ports = Ports::read(etc)?;
        let Ok(master) = net::UnixStream::connect(ports.own.sock_dir.join(bus::SOCKET)) else {
            return Ok(None);
        };
        // A master without the engine has started without the drop-in.
        let running = running_port(&ports.own).unwrap_or(ports.own.ret_port);
        if running == ports.masters() || PortUse::of(running)?.listeners.is_empty() {
            return Ok(None);
        }
        let host = match ports.default_listen()?.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            host => host,
        };
        Ok(Some(Self { from: (host, ports.masters()).into(), to: (host, running).into(), master }))
    }

    /// Whether a forwarder is what listens on `port`.
    pub fn is_on(port: u16) -> bool {
        name(port).is_claimed()
    }

    /// Starts the process that serves, unless it runs. It gives false if none is needed.
    pub fn start_process(&self, etc: &Path) -> anyhow::Result<bool> {
        if Self::is_on(self.from.port()) {
            return Ok(true);
        }
        if !PortUse::of(self.from.port())?.listeners.is_empty() {
            // saltgate still has the port, and passes the commands on itself.
            return Ok(false);
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["salt-setup", "--bridge", "--salt-config"]).arg(etc);
        // It outlives this command, so it keeps none of the caller's pipes, folder or secrets.
        command.env_clear().envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let output = command.current_dir("/").process_group(0).spawn()?.stdout;
        let mut line = String::new();
        BufReader::new(output.context("the forwarder has no output")?).read_line(&mut line)?;
        ensure!(line.trim() == Self::LISTENING, "cannot listen on {} for them", self.from);
        Ok(true)
    }

    /// Serves until the master ends, or its files name another port. It is `ready` once it listens.
    pub async fn serve(self, etc: &Path, ready: impl FnOnce()) -> anyhow::Result<()> {
        let Self { from, to, master } = self;
        let listener = TcpListener::bind(from).await;
        let listener = listener.with_context(|| format!("cannot listen on {from}"))?;
        let _claim = name(from.port()).claim()?;
        master.set_nonblocking(true)?;
        let mut master = UnixStream::from_std(master)?;
        ready();
        let moved_again = async {
            while !MasterSettings::load(etc).is_ok_and(|now| now.ret_port != from.port())
                && etc.exists()
            {
                sleep(ROUND).await;
            }
        };
        tokio::select! {
            _ = master.read_u8() => {}
            () = moved_again => {}
            () = pass_on(&listener, to) => {}
        }
        Ok(())
    }
}

fn name(port: u16) -> SocketName {
    SocketName::new("bridge", port)
}

async fn pass_on(listener: &TcpListener, to: SocketAddr) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        match listener.accept().await {
            // A program on this host connects from the same address that it connects to.
            Ok((mut client, peer)) if peer.ip() == to.ip() => drop(tokio::spawn(async move {
                let _slot = slot;
                copy_bidirectional(&mut client, &mut TcpStream::connect(to).await?).await
            })),
            Ok(_) => {}
            Err(_) => sleep(PAUSE_AFTER_FAULT).await,
        }
    }
}
