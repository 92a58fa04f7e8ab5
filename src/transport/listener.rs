//! Binding, and an accept loop that outlasts a lack of descriptors.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket};

use super::{Port, connection};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// A peer that vanished is noticed after this silence and three probes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(300);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

/// Listens on `address`. `[::]` takes IPv4 too, unless `v6_only`.
pub fn bind(address: SocketAddr, v6_only: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, v6_only)?;
    }
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit these, which saves five system calls on each.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, 3)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves each connection on a task of its own, until this future is dropped.
pub async fn accept_loop(listener: Arc<TcpListener>, port: Arc<Port>) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let seat = port.connections.seat().await;
                let address = peer.ip().to_canonical();
                tokio::spawn(connection::serve(stream, address, seat, Arc::clone(&port)));
            }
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
