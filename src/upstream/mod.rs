//! A gate with keys of its own, before a master in another process: it answers sign-ins, and
//! relays the rest. That master gets its keys from the control socket.

mod kept;
mod triage;

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::gate::{Gate, Journal, Peer, Received, Service};
use crate::metrics::RelayMetrics;
use crate::refusal::Refusal;
use crate::relay::{Relay, RelayLimits, Target};
use crate::store::KeyCache;
use crate::wire::framing::Transport;
use crate::wire::request::Request;

/// The window where none is set. This master has no number of workers that could be read.
const DEFAULT_WINDOW: usize = 8;

/// Where requests go, and how many.
#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    /// `HOST:PORT`.
    pub address: String,
    /// What the master speaks there.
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
}

/// The service with an upstream.
pub struct Forwarder {
    gate: Arc<Gate>,
    relay: Arc<Relay>,
}

impl Forwarder {
    /// Relays to `target` what `gate` does not answer. The master need not be running.
    pub fn new(
        gate: Arc<Gate>,
        target: Target,
        limits: RelayLimits,
        metrics: RelayMetrics,
    ) -> Self {
        let relay =
            Relay::new(target, limits, DEFAULT_WINDOW, metrics, gate.shared_journal()).into();
        Self { gate, relay }
    }

    /// The queue before the master.
    pub fn relay(&self) -> &Arc<Relay> {
        &self.relay
    }
}

impl Service for Forwarder {
    fn take(&self, body: Vec<u8>, peer: Peer) -> Received<'_> {
        if !matches!(Request::parse(&body), Ok(Request::Other)) {
            return self.gate.receive(&body, peer);
        }
        Received::of(async move {
            match triage::triage(&self.gate, &body).await {
                // The master counts on these checks, and `bad load` would cost the minion a sign-in.
                Err(Refusal::Unavailable) => {
                    self.journal().metrics.other_requests.inc();
                    Received::Relayed(Box::pin(async { None }))
                }
                sorted => self.relay.forward(sorted.map_err(Refusal::name), body, peer),
            }
        })
    }

    fn journal(&self) -> &Journal {
        self.gate.journal()
    }

    fn queue_depth(&self) -> usize {
        self.gate.queue_depth()
    }

    fn sign_in_wait(&self) -> Duration {
        self.gate.sign_in_wait()
    }

    fn keys(&self) -> Option<Arc<KeyCache>> {
        self.gate.keys()
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.gate.obstacle()
    }
}
