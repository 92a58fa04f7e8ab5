//! The host's nftables: a table that closes ports to other hosts, and what the rules in force do.

pub mod nft;
mod rules;

use std::collections::BTreeSet;
use std::io;

use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UnixDatagram;

pub use rules::Rules;

/// A table of the `inet` family, which covers IPv4 and IPv6.
/// Its name goes into scripts, so that must be made of fixed words and numbers.
pub struct Table(pub String);

impl Table {
    /// Its rules, or `None` if there is no such table.
    pub async fn rules(&self) -> anyhow::Result<Option<Rules>> {
        Ok(nft::list(&["list", "table", "inet", &self.0]).await?.as_deref().map(Rules::parse))
    }

    /// The script that removes it. It adds the table first, so that a missing one is no error.
    pub fn removal(&self) -> String {
        format!("add {self}\ndelete {self}\n")
    }

    /// Makes it close exactly `ports`, in one step. With none, it is removed.
    pub async fn close(&self, ports: &BTreeSet<u16>) -> anyhow::Result<()> {
        let mut script = self.removal();
        let table = format!("inet {}", self.0);
        if !ports.is_empty() {
            let hook = "type filter hook input priority -10; policy accept;";
            script += &format!("add {self}\nadd chain {table} input {{ {hook} }}\n");
        }
        for port in ports {
            // The rule ignores connection state, so it also ends open connections.
            script += &format!(
                "add rule {table} input iifname != \"lo\" tcp dport {port} counter \
                 reject with tcp reset\n"
            );
        }
        nft::run(&script).await
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "table inet {}", self.0)
    }
}

/// The rules of every table.
pub async fn all_rules() -> anyhow::Result<Rules> {
    Ok(Rules::parse(&nft::list(&["--terse", "list", "ruleset"]).await?.unwrap_or_default()))
}

/// `NFNLGRP_NFTABLES`, in linux/netfilter/nfnetlink.h.
const NFTABLES_GROUP: u32 = 7;
/// A limit, so that a busy firewall cannot keep the reader from its other work.
const MAX_SKIPPED: usize = 10_000;

/// The kernel's notices of changes to nftables. They take the same right as making a change.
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
