//! The loop that all transports share. A connection has one sign-in under way at most: a resend
//! replaces it, and a hang-up cancels it.

use std::future::pending;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::Port;
use super::connection::{End, Served, read_more};
use crate::admission::{Charge, Rate, Seat, source};
use crate::gate::{Answering, Peer, Received};
use crate::wire::framing::{Framing, Message, Step, Transport};
use crate::wire::reply::BAD_LOAD;

/// Requests a second that one source may have refused out of hand, and its burst. Past that,
/// only the connections that sent them wait.
const JUNK_RATE: u32 = 2000;

pub(super) struct RequestLoop<'a, S> {
    stream: S,
    framing: Box<dyn Framing>,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The sign-in under way, and the route for its reply.
    current: Option<(Answering<'a>, Vec<u8>)>,
    peer: Peer,
    seat: &'a Seat,
    charge: Charge<'a>,
    port: &'a Port,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin> RequestLoop<'a, S> {
    pub(super) fn new(
        stream: S,
        input: Vec<u8>,
        peer: Peer,
        seat: &'a Seat,
        port: &'a Port,
    ) -> Self {
        Self {
            stream,
            framing: peer.transport.framing(port.limits.message_bytes),
            input,
            output: Vec::new(),
            current: None,
            peer,
            seat,
            charge: port.budget.charge(),
            port,
        }
    }

    pub(super) async fn run(&mut self, opening_deadline: Instant) -> Served {
        let mut deadline = Some(opening_deadline);
        loop {
            let completed = self.digest().await;
            self.flush().await?;
            let completed = completed?;
            self.seat.set_idle(self.current.is_none());
            // A message's time runs from its first byte, and trickling does not restart it.
            let unfinished = !self.input.is_empty() || self.framing.held() > 0;
            deadline = match deadline.filter(|_| !completed) {
                _ if self.framing.is_open() && !unfinished => None,
                None => Some(Instant::now() + self.port.limits.stall),
                running => running,
            };
            tokio::select! {
                // Reading comes first, so that no work starts for a minion that has left.
                biased;
                read = read_more(&mut self.stream, &mut self.input) => read?,
                reply = answered(&mut self.current) => self.finish(reply).await?,
                () = expired(deadline) => return Err(End::Slow),
            }
        }
    }

    /// Takes every whole frame from the input, and says whether one completed a request.
    async fn digest(&mut self) -> Result<bool, End> {
        let (mut used, mut completed) = (0, false);
        self.account()?;
        while used < self.input.len() {
            match self.framing.step(&self.input[used..], &mut self.output)? {
                Step::Incomplete => break,
                Step::Closed => return Err(End::Left),
                Step::Used(size) => used += size,
                Step::Message(size, message) => {
                    (used, completed) = (used + size, true);
                    if self.dispatch(message)? {
                        self.pace_junk().await?;
                    }
                }
            }
            // A read can hold thousands of tiny frames, and other connections are waiting.
            tokio::task::coop::consume_budget().await;
        }
        if used > 0 {
            self.input = self.input.split_off(used);
        }
        self.account().map(|()| completed)
    }

    /// Hands a request to the gate, and says whether it was refused out of hand.
    fn dispatch(&mut self, Message { route, body }: Message) -> Result<bool, End> {
        match self.port.gate.receive(&body, self.peer) {
            Received::SignIn(answering) => self.current = Some((answering, route)),
            Received::Other => {}
            Received::Reply(reply) => {
                self.framing.reply(&route, &reply, &mut self.output);
                return self.account().map(|()| true);
            }
        }
        Ok(false)
    }

    async fn pace_junk(&mut self) -> Result<(), End> {
        let rate = self.port.junk_rates.with(source(self.peer.address), |rate| {
            Arc::clone(rate.get_or_insert_with(|| Arc::new(Rate::new(JUNK_RATE, JUNK_RATE))))
        });
        let has_turn = rate.turn_before(Instant::now() + self.port.limits.stall).await;
        has_turn.then_some(()).ok_or(End::Slow)
    }

    async fn finish(&mut self, reply: Option<Vec<u8>>) -> Result<(), End> {
        let route = self.current.take().map(|(_, route)| route).unwrap_or_default();
        // Silence keeps a running minion's attempt alive, but on WebSocket it would wait for ever.
        let instead = (self.peer.transport == Transport::WebSocket).then_some(BAD_LOAD);
        if let Some(body) = reply.as_deref().or(instead) {
            self.framing.reply(&route, body, &mut self.output);
        }
        self.seat.set_idle(true);
        self.flush().await?;
        if self.seat.is_draining() { Err(End::Dismissed) } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<(), End> {
        if self.output.is_empty() {
            return Ok(());
        }
        let (stream, output) = (&mut self.stream, std::mem::take(&mut self.output));
        let send = async move {
            stream.write_all(&output).await?;
            stream.flush().await
        };
        Ok(timeout(self.port.limits.stall, send).await??)
    }

    fn account(&mut self) -> Result<(), End> {
        let held = self.input.len() + self.framing.held() + self.output.len();
        self.charge.hold(held).then_some(()).ok_or(End::OverBudget)
    }
}

async fn answered(current: &mut Option<(Answering<'_>, Vec<u8>)>) -> Option<Vec<u8>> {
    match current {
        Some((answering, _)) => answering.await,
        None => pending().await,
    }
}

async fn expired(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
