//! Repeats a sign-in that got no reply, for a minion that is still waiting.
//!
//! A minion with Salt's default `auth_timeout` resends after 5 s. One with 60 s would lose that
//! whole time to a full queue or a rate limit, so its connection resends for it.

use std::time::Duration;

use saltgate_proto::wire::framing::Message;
use tokio::time::Instant;

use crate::limits::FREE_BYTES;

/// A minion with the default timeout has sent its own by then.
const PAUSE: Duration = Duration::from_millis(5500);

/// A connection's latest sign-in.
pub(super) struct Repeat {
    route: Vec<u8>,
    body: Vec<u8>,
    first_arrived: Instant,
    next: Instant,
    is_unanswered: bool,
}

impl Repeat {
    /// `None` for a request that is far larger than a minion's sign-in.
    pub(super) fn of(message: &Message, first_arrived: Instant) -> Option<Box<Self>> {
        (message.route.len() + message.body.len() <= FREE_BYTES).then(|| {
            let (route, body) = (message.route.clone(), message.body.clone());
            let next = Instant::now() + PAUSE;
            Box::new(Self { route, body, first_arrived, next, is_unanswered: false })
        })
    }

    /// Notes that it got no reply. `None` if it would then have waited longer than `limit`.
    pub(super) fn unanswered(mut self: Box<Self>, limit: Duration) -> Option<Box<Self>> {
        self.is_unanswered = true;
        (self.next.max(Instant::now()) < self.first_arrived + limit).then_some(self)
    }

    pub(super) fn size(&self) -> usize {
        self.route.len() + self.body.len()
    }

    /// When to hand it over again.
    pub(super) fn due(&self) -> Option<Instant> {
        self.is_unanswered.then_some(self.next)
    }

    /// The sign-in, and when it first arrived.
    pub(super) fn into_message(self) -> (Message, Instant) {
        (Message { route: self.route, body: self.body }, self.first_arrived)
    }
}
