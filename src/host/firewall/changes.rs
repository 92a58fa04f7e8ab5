//! The kernel's notices that someone has changed nftables.

use std::io;

use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UnixDatagram;

/// `NFNLGRP_NFTABLES`, in linux/netfilter/nfnetlink.h.
const NFTABLES_GROUP: u32 = 7;
/// A limit, so that a busy firewall cannot keep the reader from its other work.
const MAX_SKIPPED: usize = 10_000;

/// A subscription, which takes the same right as changing the rules.
pub struct Changes(UnixDatagram);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let (family, flags) =
            (AddressFamily::NETLINK, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let socket = rustix::net::socket_with(family, SocketType::RAW, flags, Some(NETFILTER))?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (NFTABLES_GROUP - 1)))?;
        // tokio has no type for netlink, and receives from any datagram socket alike.
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    /// Waits until there has been a change since the last call.
    pub async fn next(&self) {
        // An error says that messages were lost, which is a change too.
        let _ = self.0.recv(&mut [0]).await;
        for _ in 0..MAX_SKIPPED {
            if self.0.try_recv(&mut [0]).is_err() {
                break;
            }
        }
    }
}
