//! Asking, from the same host, whether saltgate serves a port.
//!
//! The exchange is saltgate's own, so no other server passes for it. It comes before the PROXY
//! protocol and TLS, so it works under any settings, and it is neither counted nor logged.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::Port;

/// Short enough to arrive whole.
const QUESTION: &[u8] = b"saltgate?\n";
const EVERYWHERE: &[u8; 13] = b"saltgate all\n";
const ONLY_HERE: &[u8; 13] = b"saltgate one\n";
/// Follows either, from a daemon that the master must not stand in for.
const CLOSE_ON_LAPSE: &[u8] = b"close\n";

#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub reach: Reach,
    /// Whether the master's port must be closed if this daemon dies.
    pub lapse_closes_port: bool,
}

/// Which of the host's addresses the listener that answered is bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Everywhere,
    OnlyHere,
}

/// Asks at `address`, which must be one of this host's. The caller sets the deadline.
pub async fn ask(address: SocketAddr) -> io::Result<Answer> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    // Coming from the very address that it goes to shows the probe to be local.
    socket.bind((address.ip(), 0).into())?;
    let mut stream = socket.connect(address).await?;
    stream.write_all(QUESTION).await?;
    let mut answer = [0; EVERYWHERE.len()];
    let reach = match (stream.read_exact(&mut answer).await, &answer) {
        (Ok(_), EVERYWHERE) => Reach::Everywhere,
        (Ok(_), ONLY_HERE) => Reach::OnlyHere,
        _ => return Err(io::Error::other("what listens there does not answer as saltgate does")),
    };
    let mut rest = Vec::new();
    stream.take(CLOSE_ON_LAPSE.len() as u64).read_to_end(&mut rest).await?;
    Ok(Answer { reach, lapse_closes_port: rest == CLOSE_ON_LAPSE })
}

/// The answer that is due, if a connection's first bytes are a probe from this host.
pub(super) fn answer(input: &[u8], stream: &TcpStream, port: &Port) -> Option<Vec<u8>> {
    if input != QUESTION {
        return None;
    }
    let (local, peer) = (stream.local_addr().ok()?, stream.peer_addr().ok()?);
    (local.ip() == peer.ip()).then(|| {
        let reach = if port.addresses.contains(&local) { ONLY_HERE } else { EVERYWHERE };
        let lapse = if port.node.holder.lapse_closes_port() { CLOSE_ON_LAPSE } else { b"" };
        [reach, lapse].concat()
    })
}
