//! What is redirected, and the nftables scripts that do it.
//!
//! A script is made of fixed words, and of addresses and numbers that were parsed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{bail, ensure};

use crate::subnet::Subnet;

/// Without a renewal, the kernel ends the redirect after this long.
pub const LEASE_SECONDS: u32 = 5;

/// A redirect of one port.
pub struct Plan {
    /// The master's request port.
    pub port: u16,
    /// One for each address family that has a subnet.
    pub routes: Vec<Route>,
}

/// The sources of one address family, and where they are sent.
pub struct Route {
    subnets: Vec<Subnet>,
    /// Where saltgate is probed. Loopback stands for the address of the incoming interface.
    pub to: SocketAddr,
}

impl Plan {
    /// Sends connections from `subnets` to `port` on to saltgate at `to`.
    pub fn new(port: u16, to: SocketAddr, subnets: &[Subnet]) -> anyhow::Result<Self> {
        ensure!(to.port() != 0, "--to needs the port that saltgate listens on");
        ensure!(to.port() != port, "--port is the master's, so --to needs another");
        let (host, subnets) = (to.ip().to_canonical(), Subnet::merge(subnets));
        let mut routes = Vec::new();
        for loopback in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let of_family = |subnet: &Subnet| subnet.is_ipv4() == loopback.is_ipv4();
            let subnets: Vec<_> = subnets.iter().copied().filter(of_family).collect();
            let host = match subnets.first() {
                None => continue,
                Some(_) if host.is_unspecified() || host.is_loopback() => loopback,
                Some(_) if host.is_ipv4() == loopback.is_ipv4() => host,
                Some(subnet) => bail!(
                    "{subnet} cannot be sent to {host}, which is of the other IP version; to \
                     redirect both, have saltgate listen on [::]:{0} and give --to [::]:{0}",
                    to.port()
                ),
            };
            routes.push(Route { subnets, to: (host, to.port()).into() });
        }
        Ok(Self { port, routes })
    }

    /// The table's family and name.
    pub fn table(&self) -> String {
        format!("inet {}", table_name(self.port))
    }

    /// Removes the table. Adding it first makes that no error if it is gone.
    pub fn remove(&self) -> String {
        format!("add table {0}\ndelete table {0}\n", self.table())
    }

    /// Puts the table, with no lease yet, in place of any that an earlier run left.
    pub fn install(&self) -> String {
        let table = self.table();
        // Just ahead of the usual destination NAT, whose first match would be final.
        let hook = "type nat hook prerouting priority -101; policy accept;";
        let mut script = self.remove()
            + &format!("add table {table}\nadd chain {table} prerouting {{ {hook} }}\n");
        for route in &self.routes {
            let ((set, protocol), port, to) = (route.names(), self.port, route.to);
            let action = match to.ip().is_loopback() {
                true => format!("redirect to :{}", to.port()),
                false => format!("dnat {protocol} to {to}"),
            };
            // Not what this host only forwards, and not a connection that is already open, which
            // looks new to a kernel that has just begun to track connections.
            let only_ours = "fib daddr type local tcp flags & (syn | ack) == syn";
            script += &format!(
                "add set {table} {set} {{ type {set}_addr; flags interval, timeout; }}\n\
                 add rule {table} prerouting {protocol} saddr @{set} tcp dport {port} {only_ours} \
                 counter {action}\n"
            );
        }
        script
    }

    /// Starts a route's lease anew. A script is one transaction, so no packet sees the empty set.
    pub fn renew(&self, route: &Route) -> String {
        let (table, (set, _)) = (self.table(), route.names());
        let leased = |subnet| format!("{subnet} timeout {LEASE_SECONDS}s");
        let elements = route.subnets.iter().map(leased).collect::<Vec<_>>().join(", ");
        format!("flush set {table} {set}\nadd element {table} {set} {{ {elements} }}\n")
    }
}

pub(super) fn table_name(port: u16) -> String {
    format!("saltgate_{port}")
}

impl Route {
    /// Its set, and nftables' word for its protocol.
    fn names(&self) -> (&'static str, &'static str) {
        if self.to.is_ipv4() { ("ipv4", "ip") } else { ("ipv6", "ip6") }
    }
}
