//! The request port, owned by the gate.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;

use super::{Error, Gate, Received, Reply, Request};
use crate::gate::{self, Journal, Peer, Service};
use crate::store::KeyCache;
use crate::transport::{self, Port, PortLimits};

/// A gate, and the host's handler for what it opens.
struct Hosted<H> {
    gate: Gate,
    handler: H,
}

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
        let listener = transport::adopt(listener).map_err(unusable)?;
        let (config, tls) = (&self.0.config, RwLock::new(self.0.tls.clone()));
        let limits = PortLimits { silence_is_idle: true, waits_for_room: true, ..config.port() };
        let service = Arc::new(Hosted { gate: self.clone(), handler });
        let port = Port::new(service, limits, tls.into(), &[address]);
        port.set_balancers(&config.proxy_protocol_from);
        {
            let mut ports = self.0.ports.lock();
            ports.retain(|port| port.strong_count() > 0);
            ports.push(Arc::downgrade(&port));
        }
        transport::serve_until_dropped(listener, port).await;
        Ok(())
    }
}

impl<H, R> Service for Hosted<H>
where
    H: Fn(Request) -> R + Send + Sync,
    R: Future<Output = Option<Reply>> + Send + 'static,
{
    fn take(&self, body: Vec<u8>, peer: Peer) -> gate::Received<'_> {
        if let Some(sign_in) = self.gate.core().sign_in(&body, peer, None) {
            return sign_in;
        }
        gate::Received::of(async move {
            match self.gate.open(&body, peer).await {
                Received::Request(request) => {
                    let reply = (self.handler)(request);
                    gate::Received::Relayed(Box::pin(async { reply.await.map(Reply::into_bytes) }))
                }
                Received::Answered(answer) => match answer.into_reply() {
                    Some(reply) => gate::Received::Reply(reply),
                    None => gate::Received::Relayed(Box::pin(async { None })),
                },
            }
        })
    }

    fn journal(&self) -> &Journal {
        self.gate.core().journal()
    }

    fn queue_depth(&self) -> usize {
        self.gate.core().queue_depth()
    }

    fn sign_in_wait(&self) -> Duration {
        self.gate.core().sign_in_wait()
    }

    fn keys(&self) -> Option<Arc<KeyCache>> {
        self.gate.core().keys()
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.gate.core().obstacle()
    }
}
