//! Binding, and an accept loop that outlasts a lack of descriptors.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::{Port, connection};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u16 = 65_535;
/// A peer that vanished is noticed after this silence and three probes. These are Salt's times,
/// so a firewall that keeps a master's idle connections keeps these too.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

/// Listens on `address`. `[::]` takes IPv4 too, unless `v6_only`.
pub fn bind(address: SocketAddr, v6_only: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, v6_only)?;
    }
    socket.set_reuseaddr(true)?;
    set_options(&socket)?;
    socket.bind(address)?;
    socket.listen(BACKLOG.into())
}

/// Makes a listener from elsewhere like one of [`bind`]'s. Dropping it closes only this process's
/// descriptor, so connections that were not accepted wait for the next process.
pub fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    set_options(&listener)?;
    rustix::net::listen(&listener, BACKLOG.into())?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Accepted sockets inherit these, which saves five system calls on each.
fn set_options(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_tcp_keepcnt(&socket, 3)?)
}

/// Serves each connection on a task of its own, until this future is dropped.
///
/// With `only`, a connection to any other of the host's addresses is closed unread.
pub async fn accept_loop(listener: Arc<TcpListener>, only: Option<Vec<IpAddr>>, port: Arc<Port>) {
    loop {
        let ((stream, address), port) = (accept(&listener, &port).await, Arc::clone(&port));
        if only.as_ref().is_some_and(|only| !came_to(only, &stream, address)) {
            if port.complaints.take().is_ok() {
                let reason = "it came to an address that the master's interface does not cover";
                tracing::warn!(%address, reason, "closed a connection");
            }
            continue;
        }
        if let Some(slot) = port.connections.free_slot() {
            tokio::spawn(connection::serve(stream, address, slot, port));
            continue;
        }
        // On a task of its own, a connection that waits for a slot outlasts this loop.
        let waiting = tokio::spawn(async move {
            let slot = port.connections.slot().await;
            tokio::spawn(connection::serve(stream, address, slot, port));
        });
        let _ = waiting.await;
    }
}

/// `0.0.0.0` among the `addresses` stands for all of IPv4.
fn came_to(addresses: &[IpAddr], stream: &TcpStream, peer: IpAddr) -> bool {
    peer.is_ipv4() && addresses.contains(&Ipv4Addr::UNSPECIFIED.into())
        || stream.local_addr().is_ok_and(|local| addresses.contains(&local.ip().to_canonical()))
}

/// Like [`accept_loop`], but dropping this future ends the connections too.
pub async fn serve_until_dropped(listener: TcpListener, port: Arc<Port>) {
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = tasks.join_next() => {}
            (stream, address) = accept(&listener, &port) => {
                let slot = port.connections.slot().await;
                tasks.spawn(connection::serve(stream, address, slot, Arc::clone(&port)));
            }
        }
    }
}

async fn accept(listener: &TcpListener, port: &Port) -> (TcpStream, IpAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return (stream, peer.ip().to_canonical()),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if port.complaints.take().is_ok() {
                    tracing::warn!(%error, "cannot accept a connection");
                }
                if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
                    port.connections.make_room();
                }
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}
