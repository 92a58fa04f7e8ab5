//! The request port, owned by the gate.

use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::RwLock;
use saltgate_core::net::{self, Port, PortLimits};
use saltgate_core::node::{Destination, Handler, Node};

use super::{Error, Gate, Reply, Request};

impl Gate {
    /// Serves minions on `listener` as the daemon does, with its transports and limits, and gives
    /// `handler` each request that is believed. If that gives `None`, the minion gets no reply.
    ///
    /// It returns only if the listener cannot be used. Dropping the future closes the listener and
    /// every connection.
    ///
    /// The handler's future is dropped if the minion hangs up, so spawn what must be finished. A
    /// panic in it costs that one connection. WebSocket needs the feature `websocket`.
    pub async fn serve<H, R>(&self, listener: TcpListener, handler: H) -> Result<(), Error>
    where
        H: Fn(Request) -> R + Send + Sync + 'static,
        R: Future<Output = Option<Reply>> + Send + 'static,
    {
        let unusable = |error| Error::invalid(format!("cannot use the listener: {error}"));
        let address = listener.local_addr().map_err(unusable)?;
        let listener = net::adopt(listener).map_err(unusable)?;
        let (config, tls) = (&self.0.config, RwLock::new(self.0.tls.clone()));
        let limits = PortLimits { silence_is_idle: true, waits_for_room: true, ..config.port() };
        let gate = self.clone();
        let handler: Handler = Arc::new(move |opened, peer| {
            let reply = handler(Request::new(gate.clone(), opened, peer.address));
            Box::pin(async { reply.await.map(Reply::into_bytes) })
        });
        let destination = Destination::Handler(Arc::clone(&self.0.opener), handler);
        let port =
            Port::new(Node { destination, ..self.0.node.clone() }, limits, tls.into(), &[address]);
        port.set_balancers(&config.proxy_protocol_from);
        {
            let mut ports = self.0.ports.lock();
            ports.retain(|port| port.strong_count() > 0);
            ports.push(Arc::downgrade(&port));
        }
        net::serve_until_dropped(listener, port).await;
        Ok(())
    }
}
