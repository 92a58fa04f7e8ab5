//! What the sockets ask of whatever stands behind them.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{Gate, Journal};
use crate::admission::Connections;
use crate::store::{Census, KeyCache};
use crate::wire::framing::Transport;

/// Where a request came from.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The sender's address.
    pub address: IpAddr,
    /// The transport that it used.
    pub transport: Transport,
}

/// A request under way. It gives the reply, or `None` if it was shed. Dropping it cancels it.
pub type Answering<'a> = Pin<Box<dyn Future<Output = Option<Vec<u8>>> + Send + 'a>>;

/// What was made of a request.
pub enum Received<'a> {
    /// The reply needed no work.
    Reply(Vec<u8>),
    /// It is a sign-in, whose reply takes time.
    SignIn(Answering<'a>),
    /// It is on its way to a master.
    Relayed(Answering<'a>),
    /// It is on its way to a master, but the queue has no room for it. So it counts against its
    /// connection, which takes no other request until this one has ended.
    Overflow {
        /// Gives the reply.
        answering: Answering<'a>,
        /// Whether it stays in the queue when its minion hangs up, as a job return does.
        outlives_minion: bool,
    },
    /// What it is, only the database can tell. The connection takes nothing else meanwhile.
    Undecided(Pin<Box<dyn Future<Output = Received<'a>> + Send + 'a>>),
    /// It is not a sign-in, and gets no reply.
    Other,
}

impl<'a> Received<'a> {
    /// What `taking` makes of a request: at once, unless it has to wait for the database.
    pub fn of(taking: impl Future<Output = Self> + Send + 'a) -> Self {
        let mut taking = Box::pin(taking);
        match taking.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(taken) => taken,
            Poll::Pending => Self::Undecided(taking),
        }
    }
}

/// A gate alone, or one before a master.
pub trait Service: Send + Sync {
    /// Takes one envelope.
    fn take(&self, body: Vec<u8>, peer: Peer) -> Received<'_>;
    /// Where its metrics and events are.
    fn journal(&self) -> &Journal;
    /// How many sign-ins wait for an RSA thread.
    fn queue_depth(&self) -> usize;
    /// How long a sign-in may wait for its reply.
    fn sign_in_wait(&self) -> Duration;
    /// The minion keys, if they can be read.
    fn keys(&self) -> Option<Arc<KeyCache>>;
    /// Why no minion can be served, if that is so.
    fn obstacle(&self) -> Option<&'static str>;
    /// Whether the master behind it would accept keys that this stops, if minions reached it.
    fn lapse_closes_port(&self) -> bool {
        false
    }
}

impl dyn Service + '_ {
    /// Sets the gauges that nothing keeps up between scrapes. `censuses` follow `Folder::ALL`.
    pub fn set_gauges<'a>(
        &self,
        ports: impl Iterator<Item = &'a Connections> + Clone,
        censuses: &mut [Census; 4],
    ) {
        let (metrics, keys) = (&self.journal().metrics, self.keys());
        let number = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        metrics.queue_depth.set(number(self.queue_depth()));
        metrics.connections.set(number(ports.clone().map(Connections::open).sum()));
        metrics.max_connections.set(number(ports.map(Connections::capacity).sum()));
        for (census, gauge) in censuses.iter_mut().zip(&metrics.keys) {
            // After an error the last count stands, and sign-ins report the fault.
            let count = keys.as_ref().and_then(|keys| keys.count(census));
            count.map(|count| gauge.set(number(count)));
        }
    }
}

impl Service for Gate {
    fn take(&self, body: Vec<u8>, peer: Peer) -> Received<'_> {
        self.receive(&body, peer)
    }

    fn journal(&self) -> &Journal {
        &self.journal
    }

    fn queue_depth(&self) -> usize {
        self.queue_depth()
    }

    fn sign_in_wait(&self) -> Duration {
        self.policy().rules.sign_in_wait
    }

    fn keys(&self) -> Option<Arc<KeyCache>> {
        Some(Arc::clone(&self.replier.keys))
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.replier.keys.obstacle()
    }
}
