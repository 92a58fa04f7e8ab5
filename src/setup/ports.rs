//! A master's request ports: which one minions use, and which one is for saltgate alone.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Context;
use saltgate_stock_master::settings::MasterSettings;
use saltgate_stock_master::settings::sources::Pretend;
use saltgate_stock_master::{Engine, bus};

use super::is_our_drop_in;
use super::record::Record;
use crate::config::{Config, listen_address};

/// Where minions connect unless they are told otherwise.
pub const USUAL_PORT: u16 = 4506;
/// For saltgate behind a redirect: the first of these that the master does not use.
const SPARE_PORTS: [u16; 3] = [USUAL_PORT, 4507, 4508];

/// What the master's files say now.
pub struct Ports {
    /// The user's own settings. Their `ret_port` is the one that minions use.
    pub own: MasterSettings,
    /// Where `salt-setup` has moved the master's request port to, if it has.
    pub moved_to: Option<u16>,
    /// Whether the operator has said that a firewall of theirs closes that port.
    pub has_own_firewall: bool,
}

impl Ports {
    pub fn read(etc: &Path) -> anyhow::Result<Self> {
        let (now, sources) = MasterSettings::with_sources(etc, None)?;
        let (own, moved_to) = match sources.get("ret_port") {
            Some(set) if is_our_drop_in(&set.file)? == Some(true) => {
                let without = Some(Pretend { path: &set.file, text: "" });
                (MasterSettings::with_sources(etc, without)?.0, Some(now.ret_port))
            }
            _ => (now, None),
        };
        // If the record cannot be read, assume that the operator has no firewall.
        let firewalled = Record::read(etc).ok().flatten().and_then(|it| it.firewalled_port);
        Ok(Self { own, moved_to, has_own_firewall: moved_to.is_some() && firewalled == moved_to })
    }

    /// A best guess from files that `read` refuses, unless the master's port is moved.
    pub fn guess(etc: &Path) -> Option<Self> {
        let (own, sources) = MasterSettings::guess(etc).ok()?;
        let set = sources.get("ret_port");
        let is_moved = set.is_some_and(|set| matches!(is_our_drop_in(&set.file), Ok(Some(true))));
        (!is_moved).then_some(Self { own, moved_to: None, has_own_firewall: false })
    }

    /// The port that the master itself listens on.
    pub fn masters(&self) -> u16 {
        self.moved_to.unwrap_or(self.own.ret_port)
    }

    /// The port that minions must find saltgate on, once the master has left it.
    pub fn public(&self) -> u16 {
        let left = self.moved_to.filter(|moved| *moved != self.own.ret_port);
        left.map_or(USUAL_PORT, |_| self.own.ret_port)
    }

    /// The ports that minions connect to, which are never closed.
    pub(super) fn of_minions(&self) -> BTreeSet<u16> {
        let others = self.own.other_transports.iter().flat_map(|it| [it.ret_port, it.publish_port]);
        let request = if self.moved_to.is_some() { self.public() } else { self.own.ret_port };
        others.chain([request, self.own.publish_port]).collect()
    }

    /// The moved port, if only a firewall can keep other hosts from it.
    pub fn exposed(&self) -> Option<u16> {
        self.moved_to.filter(|_| !is_loopback(&self.own.interface))
    }

    /// The exposed port, unless minions use it too, or closing it is left to the operator.
    pub fn to_close(&self) -> Option<u16> {
        self.exposed().filter(|port| !self.has_own_firewall && !self.of_minions().contains(port))
    }

    /// saltgate's port unless it is told: the one that the master has left, or else a spare one.
    fn saltgates(&self) -> u16 {
        let is_free = |port: &u16| ![self.masters(), self.own.publish_port].contains(port);
        [self.public()].into_iter().chain(SPARE_PORTS).find(is_free).unwrap_or(USUAL_PORT)
    }

    /// Where saltgate listens in front of this master.
    pub fn listen(&self, config: &Config) -> anyhow::Result<Vec<SocketAddr>> {
        match config.listen.is_empty() {
            true => Ok(vec![self.default_listen()?]),
            false => config.listen.iter().map(|text| listen_address(text)).collect(),
        }
    }

    /// Where saltgate listens unless it is told: on the master's interface.
    pub fn default_listen(&self) -> anyhow::Result<SocketAddr> {
        let interface = &self.own.interface;
        let context = || format!("the master's interface {interface:?} is not an address");
        let found = (interface.trim_matches(['[', ']']), self.saltgates()).to_socket_addrs();
        found.with_context(context)?.min_by_key(SocketAddr::is_ipv6).with_context(context)
    }
}

/// Whether a master with this `interface` is out of other hosts' reach.
pub fn is_loopback(interface: &str) -> bool {
    let address = interface.trim_matches(['[', ']']).parse::<IpAddr>();
    address.map_or(interface == "localhost", |address| address.to_canonical().is_loopback())
}

/// The request port of the running master, if its engine answers.
pub fn running_port(master: &MasterSettings) -> Option<u16> {
    let engine = Engine::connect(&master.sock_dir).ok()?;
    engine.hello.settings.get("ret_port")?.as_u64()?.try_into().ok()
}

/// Whether the master's event bus is open, as it is while the master runs.
pub fn has_bus(master: &MasterSettings) -> bool {
    UnixStream::connect(master.sock_dir.join(bus::SOCKET)).is_ok()
}
