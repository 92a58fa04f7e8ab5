//! Where minions are served: the `listen` setting, inherited sockets, and the master's interface.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::{Context, ensure};
use listenfd::ListenFd;
use rustix::net::sockopt;

use crate::config::{Config, listen_address};
use crate::setup::{Ports, USUAL_PORT};

pub(super) struct Listen {
    /// The addresses to bind, or those of the inherited sockets. None means every address.
    pub addresses: Vec<SocketAddr>,
    /// In front of a master, all that an inherited socket on every address may serve.
    allowed: Option<Vec<IpAddr>>,
}

impl Listen {
    pub(super) fn new(config: &Config, inherited: &[TcpListener]) -> anyhow::Result<Self> {
        let ports = config.salt_config.as_deref().map(Ports::read).transpose()?;
        let named = || match &ports {
            Some(ports) => ports.listen(config),
            None => config.listen.iter().map(|text| listen_address(text)).collect(),
        };
        let this = if inherited.is_empty() {
            Self { addresses: named()?, allowed: None }
        } else {
            tracing::info!(count = inherited.len(), "using inherited sockets");
            let allowed = ports.is_some().then(named).transpose()?;
            let addresses = inherited.iter().map(TcpListener::local_addr);
            Self {
                addresses: addresses.collect::<Result<_, _>>()?,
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

const MAX_LISTENERS: i64 = 64;

/// The listeners that systemd holds open from one run to the next, and has passed to this one.
///
/// Call it first of all: it changes the environment, and takes descriptors by their numbers.
pub fn inherited_listeners() -> anyhow::Result<Vec<TcpListener>> {
    const REMEDY: &str = "the socket unit must have only ListenStream ports, and Accept=no";
    // The crate makes a list of whatever length the variable names.
    let count = std::env::var("LISTEN_FDS").ok().and_then(|count| count.parse().ok());
    ensure!(count.unwrap_or(0) <= MAX_LISTENERS, "LISTEN_FDS is over {MAX_LISTENERS}");
    let mut passed = ListenFd::from_env();
    let indices = 0..passed.len();
    let take = |index| {
        let listener = passed.take_tcp_listener(index).ok().flatten();
        listener
            .filter(|listener| sockopt::socket_acceptconn(listener) == Ok(true))
            .with_context(|| format!("inherited socket {} is no TCP listener; {REMEDY}", index + 1))
    };
    indices.map(take).collect()
}
