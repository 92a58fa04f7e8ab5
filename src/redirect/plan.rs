//! What is redirected, and the nftables scripts that do it.
//!
//! A script is made of fixed words, and of addresses and numbers that were parsed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{bail, ensure};
use saltgate_proto::subnet::Subnet;

use crate::host::firewall::Table;
use crate::host::sockets::is_other_host;

/// Without a renewal, the kernel ends the redirect after this long.
pub const LEASE_SECONDS: u32 = 5;

/// Each chain's name, type, hook and priority.
const CHAINS: [(&str, &str, &str, i32); 3] = [
    // Runs just ahead of the usual destination NAT, because the first NAT match is final.
    ("prerouting", "nat", "prerouting", -101),
    // These two run ahead of and after the chains of any other firewall.
    ("input_first", "filter", "input", -100_000),
    ("input_last", "filter", "input", 100_000),
];

/// A redirect of one port.
#[derive(Clone, PartialEq, Eq)]
pub struct RedirectPlan {
    /// The master's request port.
    pub port: u16,
    /// One for each address family that has a subnet.
    pub routes: Vec<Route>,
    /// The master's only address, if it does not listen on all of the host's.
    pub masters_address: Option<IpAddr>,
    /// Whether the host's own firewall sees a redirected packet as one for the master's port.
    pub(super) shows_masters_port: bool,
}

/// The sources of one address family, and where they are sent.
#[derive(Clone, PartialEq, Eq)]
pub struct Route {
    subnets: Vec<Subnet>,
    /// Where saltgate listens. With loopback, a minion is sent to the address it came in on.
    pub to: SocketAddr,
}

impl RedirectPlan {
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
        Ok(Self { port, routes, masters_address: None, shows_masters_port: true })
    }

    /// For a table that only closes `port`. It never gets a lease, so it sends nobody anywhere.
    pub(super) fn closing(port: u16, subnets: &[Subnet]) -> anyhow::Result<Self> {
        let unused = (Ipv6Addr::UNSPECIFIED, port.checked_add(1).unwrap_or(1)).into();
        Ok(Self { shows_masters_port: false, ..Self::new(port, unused, subnets)? })
    }

    /// The table's family and name.
    pub fn table(&self) -> String {
        format!("inet {}", table(self.port).0)
    }

    pub fn remove(&self) -> String {
        table(self.port).removal()
    }

    /// Puts the table, with no lease yet, in place of any that an earlier run left.
    pub fn install(&self, closes: bool) -> String {
        let table = self.table();
        let mut script = self.remove() + &format!("add table {table}\n");
        for (name, kind, hook, priority) in CHAINS {
            script += &format!(
                "add chain {table} {name} \
                 {{ type {kind} hook {hook} priority {priority}; policy accept; }}\n"
            );
        }
        for (set, _) in self.routes.iter().map(Route::names) {
            script +=
                &format!("add set {table} {set} {{ type {set}_addr; flags interval, timeout; }}\n");
        }
        script + &self.rules(closes)
    }

    /// Writes the rules anew. With `closes`, the subnets never reach the master itself.
    pub(super) fn rules(&self, closes: bool) -> String {
        let (table, port) = (self.table(), self.port);
        let mut script = CHAINS.map(|(name, ..)| format!("flush chain {table} {name}\n")).concat();
        let mut add = |chain, rule: String| script += &format!("add rule {table} {chain} {rule}\n");
        for route in &self.routes {
            let ((set, protocol), to) = (route.names(), route.to);
            let action = match to.ip().is_loopback() {
                true => format!("redirect to :{}", to.port()),
                false => format!("dnat {protocol} to {to}"),
            };
            // Only packets for this host, and not those that it forwards.
            let ours = match self.masters_address.filter(|it| it.is_ipv4() == to.is_ipv4()) {
                Some(address) => format!("tcp dport {port} {protocol} daddr {address}"),
                None => format!("tcp dport {port} fib daddr type local"),
            };
            // An open connection looks new to a kernel that has just begun to track connections.
            let is_new = "tcp flags & (syn | ack) == syn";
            add("prerouting", format!("{protocol} saddr @{set} {ours} {is_new} {action}"));
            if closes {
                // A redirected packet has saltgate's port by now. The rule has no timeout, so it
                // holds after every process has died, and it ends the open connections too.
                let subnets = Vec::from_iter(route.subnets.iter().map(ToString::to_string));
                let from =
                    format!("iifname != \"lo\" {protocol} saddr {{ {} }}", subnets.join(", "));
                add("input_first", format!("{from} {ours} reject with tcp reset"));
            }
        }
        // Show the host's firewall the master's port. Otherwise a firewall that allows only that
        // port would drop every minion, and one that blocks it for some hosts would let them in.
        if let Some(route) = self.routes.first().filter(|_| self.shows_masters_port) {
            let ours = route.to.port();
            let redirected = format!(
                "ct status dnat ct direction original ct original proto-dst {port} \
                 ct reply proto-src {ours}"
            );
            add("input_first", format!("tcp dport {ours} {redirected} tcp dport set {port}"));
            add("input_last", format!("tcp dport {port} {redirected} tcp dport set {ours}"));
        }
        script
    }

    /// Ends a route's lease now.
    pub(super) fn end(&self, route: &Route) -> String {
        format!("flush set {} {}\n", self.table(), route.names().0)
    }

    /// Starts a route's lease anew. A script is one transaction, so no packet sees the empty set.
    pub fn renew(&self, route: &Route) -> String {
        let (table, (set, _)) = (self.table(), route.names());
        let leased = |subnet| format!("{subnet} timeout {LEASE_SECONDS}s");
        let elements = route.subnets.iter().map(leased).collect::<Vec<_>>().join(", ");
        self.end(route) + &format!("add element {table} {set} {{ {elements} }}\n")
    }
}

pub(super) fn table(port: u16) -> Table {
    Table(format!("saltgate_{port}"))
}

impl Route {
    /// Whether it is for a connection from `peer` to this host's address `local`.
    pub(super) fn covers(&self, peer: IpAddr, local: IpAddr) -> bool {
        is_other_host(peer, local) && self.subnets.iter().any(|it| it.contains(peer))
    }

    /// Its set, and nftables' word for its protocol.
    fn names(&self) -> (&'static str, &'static str) {
        if self.to.is_ipv4() { ("ipv4", "ip") } else { ("ipv6", "ip6") }
    }
}
