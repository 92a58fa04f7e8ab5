//! Salt's messages and framings, as bytes. Nothing here touches a socket.

pub mod framing;
pub mod pack;
pub mod proxy;
pub mod reply;
pub mod request;
pub mod scan;
pub mod sealed;
pub mod value;

/// Bytes that break the protocol. The text names what was wrong, and never quotes the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// A message past the size limit.
pub const TOO_LARGE: Malformed = Malformed("the message is larger than the size limit");

/// Where a request came from.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub address: std::net::IpAddr,
    pub transport: framing::Transport,
}
