//! A minion's line to the server: when it connects, resends and hangs up.

use saltgate_proto::wire::framing::Transport;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::pass::Pass;
use crate::backoff::{Errand, Retry};
use crate::client::{Connection, Dial};
use crate::failure::{Failure, Kind};

pub struct Line<'a, D> {
    pass: &'a Pass<D>,
    // Declared ahead of the slot, so that the socket closes before another minion may open one.
    connection: Option<Connection>,
    slot: Option<OwnedSemaphorePermit>,
    /// For each errand.
    has_sent: [bool; 2],
}

impl<'a, D: Dial> Line<'a, D> {
    pub fn new(pass: &'a Pass<D>, slot: OwnedSemaphorePermit) -> Self {
        Self { pass, connection: None, slot: Some(slot), has_sent: [false; 2] }
    }

    /// Makes one attempt's sends, and records each that fails. With no reply, it hangs up.
    pub async fn ask(&mut self, errand: Errand, envelope: Vec<u8>) -> Option<Vec<u8>> {
        let (retry, transport) = (self.pass.plan.retry, self.pass.plan.transport);
        if self.slot.is_none() {
            self.slot = self.pass.slots.clone().acquire_owned().await.ok();
        }
        let tally = match errand {
            Errand::SignIn => &self.pass.tally,
            Errand::Pillar => &self.pass.pillars,
        };
        for _ in 0..retry.sends_per_attempt(errand) {
            tally.lock().sent(std::mem::replace(&mut self.has_sent[errand as usize], true));
            let sent = Instant::now();
            let result = match retry.reply_timeout(errand, transport) {
                Some(limit) => timeout_at(sent + limit, self.send(errand, &envelope)).await.ok(),
                None => Some(self.send(errand, &envelope).await),
            };
            let failure = match result {
                Some(Ok(reply)) => return Some(reply),
                Some(Err(failure)) => failure,
                None => Kind::Timeout.into(),
            };
            let kind = failure.kind;
            tally.lock().failed(failure);
            if (transport, kind) != (Transport::Tcp, Kind::Timeout) {
                self.connection = None;
            }
            // Only on TCP and WebSocket does Salt see a hang-up. All else looks like silence.
            let noticed = kind == Kind::Closed && transport != Transport::ZeroMq;
            if retry == Retry::Salt && !noticed {
                sleep_until(sent + errand.patience()).await;
            }
        }
        self.hang_up();
        None
    }

    /// Keeps the connection through a pause, as a pending minion does. WebSocket minions open
    /// one for each request, and where slots are short, others need the turn.
    pub fn hold(&mut self) {
        let plan = &self.pass.plan;
        if plan.transport == Transport::WebSocket || plan.in_flight < plan.minions as usize {
            self.hang_up();
        }
    }

    pub fn hang_up(&mut self) {
        self.connection = None;
        self.slot = None;
    }

    async fn send(&mut self, errand: Errand, envelope: &[u8]) -> Result<Vec<u8>, Failure> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => {
                let (socket, pass) = (self.pass.stage.dialer.dial().await?, self.pass);
                // A minion hangs up between errands, so one limit suits the whole connection.
                let limit = errand.max_reply_bytes();
                none.insert(Connection::new(socket, pass.plan.transport, &pass.stage.target, limit))
            }
        };
        connection.exchange(envelope).await
    }
}
