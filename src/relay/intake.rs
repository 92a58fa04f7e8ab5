//! From a sorted request to its place in the queue, or to its refusal.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use tokio::time::Instant;

use super::{Class, Parcel, Refusal, Relay, Sorted};
use crate::admission::source;
use crate::gate::{Peer, Received};
use crate::outcome::Outcome;
use crate::wire::framing::Transport;
use crate::wire::reply::BAD_LOAD;

/// How long a minion waits for a reply. On TCP it then resends with no sign that it gave up.
const MINION_PATIENCE: Duration = Duration::from_secs(60);

impl Relay {
    /// Takes a minion's request that is not a sign-in.
    pub fn forward(
        &self,
        sorted: Result<Sorted, Refusal>,
        body: Vec<u8>,
        peer: Peer,
    ) -> Received<'_> {
        self.journal.metrics.other_requests.inc();
        let Sorted { class, minion, content } = match sorted {
            Ok(sorted) => sorted,
            Err(reason) => {
                self.metrics.refused.inc();
                let news = self.journal.is_news((reason, peer.address), Outcome::Refused);
                if let Some(repeats) = news {
                    tracing::info!(address = %peer.address, reason, repeats, "a request is not relayed");
                }
                return Received::Reply(BAD_LOAD.into());
            }
        };
        // Anyone can claim an id, so only a proven one has turns of its own.
        let proven = minion.as_ref().filter(|_| class != Class::Unproven);
        proven.inspect(|id| self.journal.relayed(id, peer));
        let sender = self.sender(proven.ok_or(source(peer.address)));
        let receipt = self.submit(Parcel { class, sender, minion, content, body });
        let deadline = (peer.transport == Transport::Tcp).then(|| Instant::now() + MINION_PATIENCE);
        Received::Relayed(Box::pin(async move { receipt?.reply(deadline).await }))
    }

    /// The name under which a sender takes its turns.
    pub fn sender(&self, sender: impl Hash) -> u64 {
        self.hasher.hash_one(sender)
    }
}
