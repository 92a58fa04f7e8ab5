//! The request port: one listener for every transport, with and without TLS.

mod connection;
mod headway;
mod listener;
pub mod probe;
mod repeat;
mod request_loop;
mod under_way;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use saltgate_proto::subnet::Subnet;

pub use listener::{accept_loop, adopt, bind, serve_until_dropped};

use crate::limits::{ByteBudget, Connections, FixedTable, Rate, ReadRoom};
use crate::node::Node;
use crate::tls::SharedTls;

const JUNK_SLOTS: usize = 4096;

/// What connections may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortLimits {
    pub connections: usize,
    /// The largest request.
    pub message_bytes: usize,
    /// Unfinished messages, on all connections together.
    pub buffered_bytes: usize,
    /// Whether a connection that needs more of those bytes waits, and is not closed. Its message
    /// may be a job return. Replies that are being written then have as many bytes of their own.
    pub waits_for_room: bool,
    /// The time allowed to open a connection, to send one message, or to take one reply.
    pub stall: Duration,
    /// Whether that time runs only from the first byte. A minion on TCP opens its lasting
    /// connection long before it uses it, and may never recover if it finds it closed.
    pub silence_is_idle: bool,
    /// TLS handshakes run on the I/O threads, outside the RSA queue, so they have their own pace.
    pub tls_handshakes_per_second: u32,
}

/// What all connections share.
pub struct Port {
    node: Node,
    limits: PortLimits,
    addresses: Vec<SocketAddr>,
    /// The peers that speak the PROXY protocol.
    balancers: RwLock<Vec<Subnet>>,
    connections: Arc<Connections>,
    budget: ByteBudget,
    read_room: ReadRoom,
    tls: SharedTls,
    tls_handshakes: Rate,
    junk_rates: FixedTable<Arc<Rate>>,
    /// Paces the log lines about connections that were closed.
    complaints: Rate,
}

impl Port {
    pub fn new(
        node: Node,
        limits: PortLimits,
        tls: SharedTls,
        addresses: &[SocketAddr],
    ) -> Arc<Self> {
        let handshakes = limits.tls_handshakes_per_second;
        Arc::new(Self {
            node,
            limits,
            addresses: addresses.into(),
            balancers: RwLock::default(),
            connections: Connections::new(limits.connections),
            budget: ByteBudget::new(limits.buffered_bytes),
            read_room: ReadRoom::new(limits.buffered_bytes),
            tls,
            tls_handshakes: Rate::new(handshakes, handshakes),
            junk_rates: FixedTable::new(JUNK_SLOTS),
            complaints: Rate::new(1, 20),
        })
    }

    /// Says which peers' new connections must start with a PROXY header. No other's may.
    pub fn set_balancers(&self, subnets: &[Subnet]) {
        *self.balancers.write() = subnets.into();
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn connections(&self) -> &Connections {
        &self.connections
    }
}
