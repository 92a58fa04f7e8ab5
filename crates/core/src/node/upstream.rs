//! A master in another process that has no keys of its own. It gets them from the control socket.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltgate_proto::wire::framing::Transport;

use crate::relay::{Relay, RelayLimits, Target};
use crate::telemetry::Telemetry;
use crate::telemetry::metrics::RelayMetrics;

/// The window where none is set. This master has no number of workers that could be read.
const DEFAULT_WINDOW: usize = 8;

#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    /// `HOST:PORT`.
    pub address: String,
    pub transport: Transport,
    /// A window of 0 is the default one.
    pub relay: RelayLimits,
}

impl UpstreamSettings {
    /// Looks the address up, and checks that it is none of `listeners`.
    pub fn target(&self, listeners: &[SocketAddr]) -> anyhow::Result<Target> {
        let context = || format!("upstream: cannot find {:?}", self.address);
        let found = self.address.to_socket_addrs().with_context(context)?;
        let address = found.min_by_key(SocketAddr::is_ipv6).with_context(context)?;
        ensure!(
            !address.ip().is_unspecified(),
            "upstream: {address} names no host; for this one, write 127.0.0.1:{}",
            address.port()
        );
        let is_this_host = || UdpSocket::bind((address.ip(), 0)).is_ok();
        ensure!(
            !(Target::loops_back(address, listeners) && is_this_host()),
            "upstream: saltgate itself listens on {address}; give the master another port"
        );
        Ok(Target { address, transport: self.transport, tls: None })
    }

    /// The queue in front of `target`. The master need not be running.
    pub fn relay(&self, target: Target, metrics: RelayMetrics, telemetry: Arc<Telemetry>) -> Relay {
        Relay::new(target, self.relay, DEFAULT_WINDOW, metrics, telemetry)
    }
}
