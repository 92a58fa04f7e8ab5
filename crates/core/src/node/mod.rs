//! A node: who holds the keys and secrets, and where requests other than sign-ins go.
//!
//! The daemon in each of its modes and the library are shells on this one type.

mod kept_returns;
mod own_keys;
mod timekeeper;
mod upstream;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use saltgate_proto::fault::Fault;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::request::{Request, SignIn};

pub use timekeeper::Timekeeper;
pub use upstream::UpstreamSettings;

use crate::answering::{Answering, Received};
use crate::limits::Connections;
use crate::relay::{Classified, Relay};
use crate::requests::{Keyring, Opened, Opener};
use crate::sign_in::Forecast;
use crate::state::{Disk, StoreError};
use crate::store::{KeyCount, NodeStore};
use crate::telemetry::{SignInRecord, Telemetry};
use crate::tls::ClientChain;

/// A store and its source of secrets: saltgate's own, or those of a master that it follows.
pub trait KeyHolder: Send + Sync {
    fn telemetry(&self) -> &Arc<Telemetry>;

    /// Takes the sign-in that `body` holds. Its `entry` must end with one outcome.
    fn sign_in<'a>(
        &'a self,
        request: &SignIn<'_>,
        body: &[u8],
        entry: SignInRecord<'a>,
    ) -> Received<'a>;

    /// The keys that other requests are checked with, as they are now.
    fn keyring(self: Arc<Self>) -> Arc<dyn Keyring>;

    /// What to relay in place of a refused request, if a tool on the master's own host sent it.
    fn local_command(&self, _body: &[u8], _peer: Peer) -> Option<Vec<u8>> {
        None
    }

    /// Opens the spool in `state`, and queues the returns that an earlier run took in.
    fn resume_returns(self: Arc<Self>, relay: &Relay, state: &Disk) -> anyhow::Result<()>;

    /// The minion keys, if they can be read.
    fn keys(&self) -> Option<Arc<dyn NodeStore>>;

    /// How many sign-ins wait for an RSA thread.
    fn queue_depth(&self) -> usize;

    fn sign_in_wait(&self) -> Duration;

    /// Why no minion can be served, if that is so.
    fn obstacle(&self) -> Option<&'static str>;

    /// What keeps minions from signing in or enrolling, apart from the relay. It blocks.
    fn faults(&self) -> Vec<Fault>;

    /// What would become of a minion with no token and no grains. It blocks.
    fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError>;

    /// Whether the master would accept keys that this node stops, if minions reached it.
    fn lapse_closes_port(&self) -> bool {
        false
    }

    /// Does what falls due between requests. It blocks. A [`Timekeeper`] calls it.
    fn tick(&self);

    /// Does what the next run would not know to do. It blocks.
    fn stop(&self) {}
}

pub type Handler = Arc<dyn Fn(Box<Opened>, Peer) -> Answering<'static> + Send + Sync>;

#[derive(Clone)]
pub enum Destination {
    /// Nowhere: they get no reply.
    None,
    /// To the program that embeds the node.
    Handler(Arc<Opener>, Handler),
    /// To a master in another process.
    Relay(Arc<Relay>),
}

/// What stands behind a request port. A clone is a handle on the same one.
#[derive(Clone)]
pub struct Node {
    pub holder: Arc<dyn KeyHolder>,
    pub destination: Destination,
}

impl Node {
    pub fn alone(holder: Arc<dyn KeyHolder>) -> Self {
        Self { holder, destination: Destination::None }
    }

    /// Takes one envelope. Each sign-in gets exactly one outcome, even if it is dropped unpolled.
    pub fn take(&self, body: Vec<u8>, peer: Peer) -> Received<'_> {
        self.take_over_tls(body, peer, None)
    }

    /// The same, with any certificates that the minion has shown.
    pub fn take_over_tls(
        &self,
        body: Vec<u8>,
        peer: Peer,
        chain: Option<&ClientChain>,
    ) -> Received<'_> {
        let prepare = |entry: &mut SignInRecord<'_>| entry.client_chain = chain.cloned();
        if let Some(sign_in) = self.sign_in(&body, peer, prepare) {
            return sign_in;
        }
        match &self.destination {
            Destination::None => {
                self.telemetry().other_request(peer);
                Received::Other
            }
            Destination::Handler(opener, handler) => Received::Undecided(Box::pin(async move {
                let opened = Arc::clone(opener).open_offloaded(body, peer).await;
                match opened.map_err(|unopened| unopened.reply()) {
                    Ok(opened) => Received::Relayed(handler(opened, peer)),
                    Err(Some(reply)) => Received::Reply(reply),
                    Err(None) => Received::silence(),
                }
            })),
            Destination::Relay(relay) => Received::Undecided(Box::pin(async move {
                let (classified, body) =
                    relay.checks.run(classify(Arc::clone(&self.holder), body, peer)).await;
                relay.forward(classified, body, peer)
            })),
        }
    }

    /// The same, but a request that is no sign-in gives `None` and leaves no trace.
    pub fn sign_in(
        &self,
        body: &[u8],
        peer: Peer,
        prepare: impl FnOnce(&mut SignInRecord<'_>),
    ) -> Option<Received<'_>> {
        let request = match Request::parse(body) {
            Ok(Request::SignIn(request)) => Ok(request),
            Ok(Request::Other) => return None,
            Err(fault) => Err(fault),
        };
        let mut entry = SignInRecord::open(self.telemetry(), peer);
        prepare(&mut entry);
        Some(match request {
            Ok(request) => self.holder.sign_in(&request, body, entry),
            Err(fault) => {
                entry.close(Outcome::Malformed, Some(&fault));
                Received::Reply(BAD_LOAD.into())
            }
        })
    }

    pub fn telemetry(&self) -> &Arc<Telemetry> {
        self.holder.telemetry()
    }

    pub fn relay(&self) -> Option<&Arc<Relay>> {
        if let Destination::Relay(relay) = &self.destination { Some(relay) } else { None }
    }

    /// Whether at least so many sign-ins wait for an RSA thread, and no request for a master.
    pub fn is_only_waiting_for_rsa(&self, sign_ins: usize) -> bool {
        self.relay().is_none_or(|relay| relay.requests() == 0)
            && self.holder.queue_depth() >= sign_ins
    }

    /// Sets the gauges that nothing keeps up between scrapes. `key_counts` follow `Folder::ALL`.
    pub fn set_gauges<'a>(
        &self,
        ports: impl Iterator<Item = &'a Connections> + Clone,
        key_counts: &mut [KeyCount; 4],
    ) {
        let (metrics, keys) = (&self.telemetry().metrics, self.holder.keys());
        let number = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        metrics.queue_depth.set(number(self.holder.queue_depth()));
        metrics.connections.set(number(ports.clone().map(Connections::open).sum()));
        metrics.max_connections.set(number(ports.map(Connections::capacity).sum()));
        for (key_count, gauge) in key_counts.iter_mut().zip(&metrics.keys) {
            // After an error the last count stands, and sign-ins report the fault.
            let count = keys.as_ref().and_then(|keys| keys.count(key_count));
            count.map(|count| gauge.set(number(count)));
        }
    }
}

/// What is known of a request for the relay, and what to relay. Its polls block.
async fn classify(
    holder: Arc<dyn KeyHolder>,
    body: Vec<u8>,
    peer: Peer,
) -> (Result<Classified, Refusal>, Vec<u8>) {
    let classified = Classified::of(&*Arc::clone(&holder).keyring(), &body).await;
    match classified.is_err().then(|| holder.local_command(&body, peer)).flatten() {
        Some(command) => (Ok(Classified::unproven(None)), command),
        None => (classified, body),
    }
}
