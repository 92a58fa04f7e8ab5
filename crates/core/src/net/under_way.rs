//! The requests of one connection that wait for their replies.

use std::future::poll_fn;
use std::task::Poll;

use saltgate_proto::wire::framing::Transport;

use crate::answering::Answering;

/// The most requests that one TCP connection has under way. Past that, the oldest is dropped.
const MAX_REQUESTS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    SignIn,
    Relayed,
    /// Relayed, with so many bytes that count against the connection.
    Overflow {
        bytes: usize,
        outlives_minion: bool,
    },
}

pub(super) struct Finished {
    pub reply: Option<Vec<u8>>,
    pub route: Vec<u8>,
    pub kind: Kind,
}

pub(super) struct UnderWay<'a> {
    requests: Vec<(Answering<'a>, Vec<u8>, Kind)>,
    /// Only on TCP does a reply say which request it is for.
    tagged: bool,
}

impl<'a> UnderWay<'a> {
    pub(super) fn new(transport: Transport) -> Self {
        Self { requests: Vec::new(), tagged: transport == Transport::Tcp }
    }

    /// A sign-in replaces the one before. Where replies carry no tag, any request replaces all,
    /// or it could be given another's reply.
    pub(super) fn add(&mut self, answering: Answering<'a>, route: Vec<u8>, kind: Kind) {
        let tagged = self.tagged;
        self.requests.retain(|(.., older)| tagged && [*older, kind] != [Kind::SignIn; 2]);
        if self.requests.len() == MAX_REQUESTS {
            drop(self.requests.remove(0));
        }
        self.requests.reserve_exact(1);
        self.requests.push((answering, route, kind));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The size of the request that the relay had no room for, if there is one.
    pub(super) fn overflow(&self) -> Option<usize> {
        match self.requests.last() {
            Some(&(.., Kind::Overflow { bytes, .. })) => Some(bytes),
            _ => None,
        }
    }

    /// Cancels every request, and waits for one that counts against the connection even so.
    pub(super) async fn end(&mut self) {
        self.requests
            .retain(|(.., kind)| matches!(kind, Kind::Overflow { outlives_minion: true, .. }));
        if !self.is_empty() {
            self.next().await;
        }
    }

    /// The next request to finish. With none under way, it waits for ever.
    pub(super) async fn next(&mut self) -> Finished {
        poll_fn(|context| {
            for place in 0..self.requests.len() {
                if let Poll::Ready(reply) = self.requests[place].0.as_mut().poll(context) {
                    let (_, route, kind) = self.requests.remove(place);
                    return Poll::Ready(Finished { reply, route, kind });
                }
            }
            Poll::Pending
        })
        .await
    }
}
