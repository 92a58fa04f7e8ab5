//! Bytes in; a reply and an outcome, or a proven request, out.

use std::fmt;
use std::net::IpAddr;

use saltgate_core::requests::Unopened;
use saltgate_core::telemetry::OutcomeSlot;
use saltgate_proto::outcome;
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::{self, framing};

use super::{Gate, MinionId, Request};
use crate::Refusal;

/// One of Salt's transports. They differ in how a reply carries binary data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// `transport: zeromq`, the default. A request is the last frame of a message.
    ZeroMq,
    /// `transport: tcp`. A request is the `body` of a frame, and so is its reply.
    Tcp,
    /// `transport: ws`. A request is one binary message.
    WebSocket,
}

/// Where a request came from.
#[derive(Clone, Copy, Debug)]
pub struct Peer(wire::Peer);

/// What the gate made of a request. There will never be a third case, so a host need not guess
/// what to send for one.
#[derive(Debug)]
pub enum Received {
    /// The gate has dealt with it.
    Answered(Answer),
    /// An accepted minion asks something of the master.
    Request(Request),
}

/// What the gate did with a request that the host has no part in.
pub struct Answer {
    outcome: Outcome,
    id: Option<MinionId>,
    reply: Option<Vec<u8>>,
}

/// What became of a sign-in, or of another request that the gate answered itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The publish key and a session key were sent, encrypted to the id's accepted key.
    Accepted,
    /// The key is accepted, but the minion knows another master key and will not go on.
    BadToken,
    /// The key waits to be accepted.
    Pending,
    /// The id's key is rejected.
    Rejected,
    /// The id belongs to another key.
    Denied,
    /// `max_accepted_keys` is reached.
    Full,
    /// The id or the key cannot be used.
    Refused,
    /// The sign-in's protocol version is below `minimum_auth_version`.
    TooOld,
    /// It is no well-formed envelope, or no well-formed sign-in.
    Malformed,
    /// The store could not give or take the key, and the minion was told to try again.
    Retry,
    /// The sign-in was dropped, for lack of room or time, or because the minion left.
    Shed,
    /// The reply could not be built.
    Failed,
    /// It was a clear-text `ping`, which anyone may send.
    Ping,
    /// It is no sign-in, and was not believed.
    Unopened(Refusal),
}

impl Gate {
    /// Takes one request, for a host that has sockets of its own. The host limits its size.
    ///
    /// Drop the future when the peer hangs up or sends again, so that no work is done for nobody.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let gate = saltgate::Gate::builder(folder.path()).build().await?;
    /// use saltgate::{Outcome, Peer, Received, Transport};
    ///
    /// let peer = Peer::new([192, 0, 2, 7].into(), Transport::ZeroMq);
    /// let reply = match gate.receive(b"junk", peer).await {
    ///     Received::Answered(answer) => {
    ///         assert_eq!(answer.outcome(), Outcome::Malformed);
    ///         answer.into_reply()
    ///     }
    ///     Received::Request(request) => Some(request.reply(b"\x80").await?.into_bytes()),
    /// };
    /// assert_eq!(reply.unwrap(), b"\xa8bad load");
    /// # Ok(()) }
    /// ```
    pub async fn receive(&self, request: &[u8], peer: Peer) -> Received {
        let outcome_slot = OutcomeSlot::default();
        let Some(received) = self
            .0
            .node
            .sign_in(request, peer.0, |entry| entry.outcome_slot = Some(outcome_slot.clone()))
        else {
            return self.open(request, peer.0).await;
        };
        let reply = received.reply().await;
        let (outcome, id) = outcome_slot.get().cloned().unwrap_or((outcome::Outcome::Failed, None));
        // Silence keeps a minion's attempt alive, but on WebSocket it would wait for ever.
        let waits = peer.0.transport == framing::Transport::WebSocket;
        let reply = reply.or_else(|| waits.then(|| BAD_LOAD.into()));
        Received::Answered(Answer { outcome: Outcome::of(outcome), id: id.map(MinionId), reply })
    }

    /// Takes a request that is no sign-in.
    async fn open(&self, request: &[u8], peer: wire::Peer) -> Received {
        let unopened = match self.0.opener.open(request, peer).await {
            Ok(opened) => {
                return Received::Request(Request::new(self.clone(), opened, peer.address));
            }
            Err(unopened) => unopened,
        };
        let outcome = match unopened {
            Unopened::Ping => Outcome::Ping,
            Unopened::Refused(refusal) => Outcome::Unopened(refusal),
        };
        Received::Answered(Answer { outcome, id: None, reply: unopened.reply() })
    }
}

impl Peer {
    /// A peer at `address`, which is what turns and rate limits go by.
    pub fn new(address: IpAddr, transport: Transport) -> Self {
        let transport = match transport {
            Transport::ZeroMq => framing::Transport::ZeroMq,
            Transport::Tcp => framing::Transport::Tcp,
            Transport::WebSocket => framing::Transport::WebSocket,
        };
        Self(wire::Peer { address: address.to_canonical(), transport })
    }
}

impl Answer {
    /// What became of the request.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The id that a sign-in claimed, if it is a valid one. Anyone can claim any id.
    pub fn id(&self) -> Option<&MinionId> {
        self.id.as_ref()
    }

    /// What to send. If there is nothing, stay silent, or on WebSocket close the connection: any
    /// other reply could make the minion exit or hang.
    pub fn into_reply(self) -> Option<Vec<u8>> {
        self.reply
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Answer");
        shown.field("outcome", &self.outcome).field("id", &self.id).finish_non_exhaustive()
    }
}

impl Outcome {
    pub(super) fn of(outcome: outcome::Outcome) -> Self {
        use outcome::Outcome::*;
        match outcome {
            Accepted => Self::Accepted,
            BadToken => Self::BadToken,
            Pending => Self::Pending,
            Rejected => Self::Rejected,
            Denied => Self::Denied,
            Full => Self::Full,
            Refused => Self::Refused,
            TooOld => Self::TooOld,
            Malformed => Self::Malformed,
            Retry => Self::Retry,
            Shed(_) => Self::Shed,
            // Only a front passes sign-ins on.
            Failed | Passed => Self::Failed,
        }
    }
}
