//! From a minion's request to its class and its place in the queue, or to its refusal.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::value::{Map, Value};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{Class, Name, QueuedRequest, Relay};
use crate::answering::Received;
use crate::limits::source;
use crate::requests::{Checked, Demands, Keyring, Proven, authenticate};

/// The fields that a minion makes anew each time that it encrypts a request.
const VOLATILE: [&[u8]; 4] = [b"nonce", b"ts", b"tok", b"sig"];

/// What is known of a request that may pass.
pub struct Classified {
    pub(super) class: Class,
    pub(super) minion: Option<MinionId>,
    pub(super) content: Option<Name>,
    /// There if the master is not to be asked.
    reply: Option<Vec<u8>>,
}

impl Classified {
    /// Checks a request that is not a sign-in, and finds its class.
    pub async fn of(keys: &dyn Keyring, envelope: &[u8]) -> Result<Self, Refusal> {
        let read = |proven: Proven<'_>| Self {
            reply: keys.intercept(&proven, envelope),
            ..Self::proven(proven)
        };
        Ok(match authenticate(keys, envelope, Demands::default(), read).await? {
            Checked::Ping => Self::unproven(None),
            Checked::Proven(classified) => classified,
            Checked::Unproven(minion) => Self::unproven(minion),
        })
    }

    /// A request whose sender cannot be told, though it may claim an id.
    pub fn unproven(minion: Option<MinionId>) -> Self {
        Self { class: Class::Unproven, minion, content: None, reply: None }
    }

    fn proven(Proven { id: minion, load, .. }: Proven<'_>) -> Self {
        let class = match load.bytes("cmd").filter(|_| minion.is_some()) {
            Some(b"_return" | b"_syndic_return") => Class::Return,
            Some(b"_pillar") => Class::Pillar,
            _ => Class::Ordinary,
        };
        // Scheduled jobs all return as `req`, and two of those can be alike without being one.
        let is_one_job =
            class == Class::Return && load.bytes("jid").is_some_and(|jid| jid != b"req");
        Self { class, minion, content: is_one_job.then(|| lasting_content(&load)), reply: None }
    }
}

fn lasting_content(load: &Map<'_>) -> Name {
    let lasting = load.entries().filter(|(name, _)| !VOLATILE.contains(name));
    let add = |hash: Sha256, (name, value): (&[u8], Value<'_>)| {
        hash.chain_update(name.len().to_be_bytes()).chain_update(name).chain_update(value.raw())
    };
    lasting.fold(Sha256::new(), add).finalize().into()
}

/// How long a minion waits for a reply. On TCP it then resends with no sign that it gave up.
const MINION_PATIENCE: Duration = Duration::from_secs(60);

impl Relay {
    /// Takes a minion's request that is not a sign-in.
    pub fn forward(
        &self,
        classified: Result<Classified, Refusal>,
        body: Vec<u8>,
        peer: Peer,
    ) -> Received<'_> {
        self.telemetry.metrics.other_requests.inc();
        let Classified { class, minion, content, reply } = match classified {
            Ok(classified) => classified,
            // The master counts on these checks, and `bad load` would cost the minion a sign-in.
            Err(Refusal::Unavailable) => return Received::silence(),
            Err(reason) => {
                self.metrics.refused.inc();
                let news = self.telemetry.is_news((reason, peer.address), Outcome::Refused);
                if let Some(repeats) = news {
                    tracing::info!(address = %peer.address, reason = reason.to_string(), repeats, "a request is not relayed");
                }
                return Received::Reply(BAD_LOAD.into());
            }
        };
        // Anyone can claim an id, so only a proven one has turns of its own.
        let proven = minion.as_ref().filter(|_| class != Class::Unproven);
        proven.inspect(|id| self.telemetry.relayed(id, peer));
        if let Some(reply) = reply {
            return Received::Reply(reply);
        }
        let sender = self.sender(proven.ok_or(source(peer.address)));
        let receipt = self.submit(QueuedRequest { class, sender, minion, content, body });
        let is_overflow = receipt.as_ref().is_some_and(|receipt| receipt.is_overflow);
        let outlives_minion = class == Class::Return;
        // The connection answers for such a return's bytes until the master has it.
        let gives_up = peer.transport == Transport::Tcp && !(is_overflow && outlives_minion);
        let deadline = gives_up.then(|| Instant::now() + MINION_PATIENCE);
        let answering = Box::pin(async move { receipt?.reply(deadline).await });
        if !is_overflow {
            return Received::Relayed(answering);
        }
        self.telemetry.trouble("minions are slowed down", &"relay.queued_bytes is reached");
        Received::Overflow { answering, outlives_minion }
    }

    /// The name under which a sender takes its turns.
    pub fn sender(&self, sender: impl Hash) -> u64 {
        self.hasher.hash_one(sender)
    }
}
