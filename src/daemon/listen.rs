//! Where minions are served: the `listen` setting, inherited sockets, and the master's interface.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::Path;

use anyhow::ensure;

use crate::config::{Config, listen_address};
use crate::redirect::Lease;
use crate::setup::{Ports, USUAL_PORT, is_loopback};

/// The redirect, if other hosts find the master in `etc` on its own port. It blocks.
pub(super) fn lease(etc: &Path) -> Option<Lease> {
    let ports = Ports::read(etc).ok()?;
    (ports.moved_to.is_none() && !is_loopback(&ports.own.interface))
        .then(|| Lease::of(ports.masters()))
}

pub(super) struct Listen {
    /// The addresses to bind, or those of the inherited sockets. None means every address.
    pub addresses: Vec<SocketAddr>,
    /// In front of a master, all that an inherited socket on every address may serve.
    allowed: Option<Vec<IpAddr>>,
}

impl Listen {
    pub(super) fn new(config: &Config, inherited: &[TcpListener]) -> anyhow::Result<Self> {
        let ports = config.salt_config.as_deref().map(Ports::read).transpose()?;
        let named = || -> anyhow::Result<Vec<_>> {
            match &ports {
                Some(ports) => ports.listen(config),
                None => config.listen.iter().map(|text| listen_address(text)).collect(),
            }
        };
        let this = if inherited.is_empty() {
            Self { addresses: named()?, allowed: None }
        } else {
            tracing::info!(count = inherited.len(), "using inherited sockets");
            let allowed = ports.is_some().then(named).transpose()?;
            Self {
                addresses: inherited
                    .iter()
                    .map(TcpListener::local_addr)
                    .collect::<Result<_, _>>()?,
                allowed: allowed.map(|all| all.iter().map(|it| it.ip().to_canonical()).collect()),
            }
        };
        if let Some(closed) = ports.as_ref().and_then(Ports::to_close) {
            ensure!(
                this.addresses.iter().all(|address| address.port() != closed),
                "saltgate cannot listen on port {closed}, which is the master's and is closed to \
                 other hosts; minions use port {}",
                ports.as_ref().map_or(USUAL_PORT, Ports::public)
            );
        }
        Ok(this)
    }

    /// The only addresses that the socket at `bound` serves, if it is wider than it should be.
    pub(super) fn limit(&self, bound: SocketAddr) -> Option<Vec<IpAddr>> {
        let allowed = self.allowed.as_ref().filter(|_| bound.ip().is_unspecified())?;
        if allowed.contains(&bound.ip()) || allowed.contains(&Ipv6Addr::UNSPECIFIED.into()) {
            return None;
        }
        tracing::info!(
            socket = %bound,
            served = ?allowed,
            "the inherited socket is wider than the master's interface or the setting `listen`, so \
             connections to other addresses are closed"
        );
        Some(allowed.clone())
    }
}
