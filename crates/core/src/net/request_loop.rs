//! The loop that all transports share. A hang-up cancels whatever a connection has under way.
//! A sender for whose requests there is no room is slowed down: its socket is not read.

use std::future::pending;
use std::sync::Arc;

use saltgate_proto::wire::framing::{Framing, Message, Step, Transport};
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::{Peer, TOO_LARGE};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::Port;
use super::connection::{End, READ_BYTES, Served, read_more};
use super::headway::{LOOK, SendingSpeed};
use super::repeat::Repeat;
use super::under_way::{Finished, Kind, UnderWay};
use crate::answering::Received;
use crate::limits::{Charge, Claim, ConnectionSlot, FREE_BYTES, Rate, source};
use crate::tls::ClientChain;

/// Requests a second that one source may have refused out of hand, and its burst. Past that,
/// only the connections that sent them wait.
const JUNK_RATE: u32 = 2000;

/// So much of a long message, in or out, earns it the allowed time anew.
const PROGRESS_BYTES: usize = 64 * 1024;

/// A connection waits for room for so many times the allowed time. It is not read meanwhile, so
/// nothing else would end it after a hang-up.
const STALLS_FOR_ROOM: u32 = 12;

pub(super) struct RequestLoop<'a, S> {
    stream: S,
    framing: Box<dyn Framing>,
    input: Vec<u8>,
    output: Vec<u8>,
    under_way: UnderWay<'a>,
    /// A request that came while the one before it is an overflow.
    parked: Option<Box<Message>>,
    repeat: Option<Box<Repeat>>,
    peer: Peer,
    chain: Option<ClientChain>,
    /// The terms of TLS that the peer met.
    terms: Option<u64>,
    slot: &'a ConnectionSlot,
    charge: Charge<'a>,
    claim: Claim<'a>,
    port: &'a Port,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin> RequestLoop<'a, S> {
    pub(super) fn new(
        stream: S,
        input: Vec<u8>,
        (peer, chain): (Peer, Option<ClientChain>),
        terms: Option<u64>,
        slot: &'a ConnectionSlot,
        port: &'a Port,
    ) -> Self {
        Self {
            stream,
            framing: peer.transport.framing(port.limits.message_bytes),
            input,
            output: Vec::new(),
            under_way: UnderWay::new(peer.transport),
            parked: None,
            repeat: None,
            peer,
            chain,
            terms,
            slot,
            charge: port.budget.charge(),
            claim: port.read_room.claim(),
            port,
        }
    }

    pub(super) async fn run(&mut self, opening_deadline: Instant) -> Served {
        let served = self.serve(opening_deadline).await;
        self.under_way.end().await;
        served
    }

    async fn serve(&mut self, opening_deadline: Instant) -> Served {
        let (mut deadline, mut progress) = (Some(opening_deadline), 0);
        let (mut headway, mut room_deadline) = (SendingSpeed::new(), None);
        loop {
            let completed = self.digest().await;
            self.flush().await?;
            let completed = completed?;
            self.slot.set_idle(self.under_way.is_empty());
            // A message's time runs from its first byte, and trickling does not restart it.
            let unfinished = self.unfinished();
            self.slot.note_read(completed, unfinished > 0);
            // The peer's time does not run while it is kept waiting, by saltgate or the master.
            let is_in_the_way =
                deadline.is_some() && self.claim.is_large() && self.port.read_room.is_wanted();
            if completed {
                headway = SendingSpeed::new();
            } else if headway.lag(unfinished, is_in_the_way) > self.port.limits.stall {
                return Err(End::InTheWay);
            }
            let progressed =
                std::mem::replace(&mut progress, unfinished / PROGRESS_BYTES) < progress;
            deadline = match deadline.filter(|_| !completed && !progressed) {
                _ if self.framing.is_open() && unfinished == 0 => None,
                None => Some(Instant::now() + self.port.limits.stall),
                running => running,
            };
            let overflow = self.under_way.overflow();
            let most = match overflow {
                // Only enough to notice a hang-up.
                Some(_) => FREE_BYTES.saturating_sub(unfinished),
                None if !self.port.limits.waits_for_room => READ_BYTES,
                None if unfinished < FREE_BYTES => FREE_BYTES - unfinished,
                None => READ_BYTES,
            };
            let held = unfinished + overflow.unwrap_or(most);
            self.claim.shrink_to(held);
            if self.port.limits.waits_for_room
                && overflow.is_none()
                && !self.claim.try_grow_to(held)
            {
                deadline = None;
                let longest = self.port.limits.stall * STALLS_FOR_ROOM;
                room_deadline.get_or_insert_with(|| Instant::now() + longest);
                tokio::select! {
                    biased;
                    // Boxed, so that other connections do not pay for its size.
                    () = Box::pin(self.claim.grow_to(held)) => {}
                    finished = self.under_way.next() => self.finish(finished).await?,
                    () = expired(room_deadline) => return Err(End::OverBudget),
                }
                continue;
            }
            room_deadline = None;
            deadline = deadline.filter(|_| overflow.is_none());
            let look = deadline.filter(|_| self.claim.is_large()).map(|_| Instant::now() + LOOK);
            let repeat = self.repeat.as_ref().and_then(|it| it.due()).filter(|_| unfinished == 0);
            let wake = [deadline, look, repeat].into_iter().flatten().min();
            tokio::select! {
                // Reading comes first, so that no work starts for a minion that has left.
                biased;
                read = read_more(&mut self.stream, &mut self.input, most), if most > 0 => read?,
                finished = self.under_way.next() => self.finish(finished).await?,
                () = expired(wake) => if wake == deadline { return Err(End::Slow) },
            }
        }
    }

    /// The bytes that were read and not yet handed over.
    fn unfinished(&self) -> usize {
        let parked = self.parked.as_ref().map_or(0, |message| message.body.len().max(1));
        self.input.len() + self.framing.held() + parked
    }

    /// Takes every whole frame from the input, and says whether one completed a request.
    async fn digest(&mut self) -> Result<bool, End> {
        let (mut used, mut completed) = (0, false);
        self.account()?;
        if let Some(message) = self.parked.take_if(|_| self.under_way.overflow().is_none()) {
            completed = true;
            self.dispatch(*message, Instant::now()).await?;
        }
        let is_quiet = self.unfinished() == 0 && self.under_way.overflow().is_none();
        let is_due = |repeat: &mut Box<Repeat>| repeat.due().is_some_and(|at| at <= Instant::now());
        if let Some(repeat) = self.repeat.take_if(is_due).filter(|_| is_quiet) {
            let (message, first_arrived) = repeat.into_message();
            self.dispatch(message, first_arrived).await?;
        }
        while used < self.input.len() && self.parked.is_none() {
            let step = match self.framing.step(&self.input[used..], &mut self.output) {
                Err(fault) if fault.0 == TOO_LARGE.0 && self.framing.is_open() => {
                    return Err(End::TooLarge(self.port.limits.message_bytes));
                }
                step => step?,
            };
            match step {
                Step::Incomplete => break,
                Step::Closed => return Err(End::Left),
                Step::Used(size) => used += size,
                Step::Message(size, message) => {
                    (used, completed) = (used + size, true);
                    if self.under_way.overflow().is_some() {
                        self.parked = Some(message.into());
                    } else if self.dispatch(message, Instant::now()).await? {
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

    /// Hands a request over, and says whether it was refused out of hand.
    async fn dispatch(&mut self, message: Message, first_arrived: Instant) -> Result<bool, End> {
        let terms = self.port.tls.read().as_ref().and_then(|tls| tls.terms);
        if terms.is_some() && terms != self.terms {
            return Err(End::Tls(std::io::Error::other("its settings have changed")));
        }
        // Only on TCP can a reply to a sign-in follow a later request.
        let earlier = self.repeat.take().filter(|_| self.peer.transport == Transport::Tcp);
        let repeat = Repeat::of(&message, first_arrived);
        let Message { route, body } = message;
        let bytes = body.len();
        let mut received = self.port.node.take_over_tls(body, self.peer, self.chain.as_ref());
        // Here, so that its bytes stay charged, and its sender is paced if it turns out to be junk.
        if let Received::Undecided(_) = received {
            let idle_since = self.slot.replace_idle(None);
            received = received.decided().await;
            // Junk must not keep a connection from being dismissed.
            if let Received::Reply(_) = received {
                self.slot.replace_idle(idle_since);
            }
        }
        self.repeat = if matches!(received, Received::SignIn(_)) { repeat } else { earlier };
        match received {
            Received::SignIn(answering) => self.under_way.add(answering, route, Kind::SignIn),
            Received::Relayed(answering) => self.under_way.add(answering, route, Kind::Relayed),
            Received::Overflow { answering, outlives_minion } => {
                self.under_way.add(answering, route, Kind::Overflow { bytes, outlives_minion });
                self.slot.set_idle(false);
            }
            Received::Other | Received::Undecided(_) => {}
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

    async fn finish(&mut self, Finished { reply, route, kind }: Finished) -> Result<(), End> {
        // The peer has begun its next request, and would take this reply for that one's.
        let is_untagged = self.peer.transport != Transport::Tcp;
        if matches!(kind, Kind::Overflow { .. }) && is_untagged && self.unfinished() > 0 {
            return Ok(());
        }
        if kind == Kind::SignIn {
            let is_silent = reply.is_none() && self.peer.transport != Transport::WebSocket;
            let repeat = self.repeat.take().filter(|_| is_silent);
            self.repeat = repeat.and_then(|it| it.unanswered(self.port.node.holder.sign_in_wait()));
        }
        // A piece of a file is sent from where it lies.
        let mut long_body = Vec::new();
        // Silence keeps a running minion's attempt alive, but on WebSocket it would wait for ever.
        match (reply, self.peer.transport, kind) {
            (Some(body), ..) if body.len() > PROGRESS_BYTES => {
                self.framing.preface(&route, body.len(), &mut self.output);
                long_body = body;
            }
            (Some(body), ..) => self.framing.reply(&route, &body, &mut self.output),
            (None, Transport::WebSocket, Kind::SignIn) => {
                self.framing.reply(&route, BAD_LOAD, &mut self.output)
            }
            // Here `bad load` would cost a sign-in as well. A close makes the minion resend.
            (None, Transport::WebSocket, _) => return Err(End::Left),
            (None, ..) => {}
        }
        if kind != Kind::SignIn {
            self.account_with(long_body.len())?;
        }
        // A peer that is slow to take a sign-in's reply can be dismissed like an idle one.
        self.slot.set_idle(kind == Kind::SignIn && self.under_way.is_empty());
        self.flush().await?;
        self.send(&long_body).await?;
        let last = self.under_way.is_empty();
        if last && self.slot.is_draining() { Err(End::Dismissed) } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<(), End> {
        let output = std::mem::take(&mut self.output);
        self.send(&output).await
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<(), End> {
        let (stream, stall) = (&mut self.stream, self.port.limits.stall);
        for chunk in bytes.chunks(PROGRESS_BYTES) {
            let send = async {
                stream.write_all(chunk).await?;
                stream.flush().await
            };
            timeout(stall, send).await??;
        }
        Ok(())
    }

    fn account(&mut self) -> Result<(), End> {
        self.account_with(0)
    }

    fn account_with(&mut self, extra: usize) -> Result<(), End> {
        let unclaimed = if self.port.limits.waits_for_room { 0 } else { self.unfinished() };
        let repeat = self.repeat.as_ref().map_or(0, |repeat| repeat.size());
        let held = unclaimed + repeat + self.output.len() + extra;
        self.charge.hold(held).then_some(()).ok_or(End::OverBudget)
    }
}

async fn expired(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
