//! Carries requests to a master over a few connections, and holds the queue that it would hold
//! badly. A request is sent once at most: the master may have acted on one that got no reply.

mod intake;
mod reply;
mod schedule;
pub mod spool;
pub mod tls;
mod triage;
mod upstream;

use std::hash::RandomState;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use reply::{Reply, ReplyRoom};
use schedule::{Admitted, Schedule, Taken, name_of};
pub use schedule::{Class, Name, Parcel};
pub use triage::{Refusal, Sorted};
pub use upstream::Target;
use upstream::Upstream;

use crate::gate::Journal;
use crate::id::MinionId;
use crate::metrics::RelayMetrics;
use crate::wire::framing::Transport;

const DIAL_DEADLINE: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILED_DIAL: Duration = Duration::from_millis(200);
/// A worker that dies takes its request with it, and the connection never says so. After this
/// long a request that nobody waits for is given up, and after ten times as long any is.
const REPLY_DEADLINE: Duration = Duration::from_secs(60);
const SIGN_IN_REPLY_DEADLINE: Duration = Duration::from_secs(10);

/// How much the relay holds and sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelayLimits {
    /// How many requests of one class may be with the master at once.
    pub window: usize,
    /// The size of all requests that wait.
    pub queued_bytes: usize,
    /// The largest reply.
    pub message_bytes: usize,
}

/// The queue before a master. [`Relay::carry`] empties it.
pub struct Relay {
    schedule: Mutex<Schedule>,
    replies: ReplyRoom,
    work: Notify,
    target: Mutex<Arc<Target>>,
    unreachable: AtomicBool,
    limits: RelayLimits,
    metrics: RelayMetrics,
    journal: Arc<Journal>,
    hasher: RandomState,
}

/// A request in the relay. Dropping this drops the request too, unless it is a return or sent.
pub struct Receipt<'a> {
    relay: &'a Relay,
    name: Name,
    reply: oneshot::Receiver<Reply>,
}

impl Relay {
    /// An empty relay.
    pub fn new(
        target: Target,
        limits: RelayLimits,
        metrics: RelayMetrics,
        journal: Arc<Journal>,
    ) -> Self {
        Self {
            schedule: Mutex::new(Schedule::new(limits.window, limits.queued_bytes)),
            replies: ReplyRoom::new(limits.queued_bytes.max(limits.message_bytes)),
            work: Notify::new(),
            target: Mutex::new(target.into()),
            unreachable: AtomicBool::new(false),
            limits,
            metrics,
            journal,
            hasher: RandomState::new(),
        }
    }

    /// How many times [`Relay::carry`] should run. With two windows, one slow class cannot
    /// hold every connection.
    pub fn carriers(&self) -> usize {
        2 * self.limits.window
    }

    /// Sends further requests to this target.
    pub fn set_target(&self, target: Target) {
        *self.target.lock() = target.into();
    }

    /// Stops using the target's TLS, so that a master which wants it takes nothing.
    pub fn withdraw_tls(&self) {
        let mut target = self.target.lock();
        *target = Target { address: target.address, transport: target.transport, tls: None }.into();
    }

    /// Where requests are sent.
    pub fn address(&self) -> std::net::SocketAddr {
        self.target.lock().address
    }

    /// How many requests wait for the master or are with it.
    pub fn requests(&self) -> i64 {
        self.metrics.waiting.get()
    }

    /// Whether the latest attempt to connect failed.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable.load(Ordering::Relaxed)
    }

    /// Queues a request, unless its class is full.
    pub fn submit(&self, parcel: Parcel) -> Option<Receipt<'_>> {
        let ((waiter, reply), name) = (oneshot::channel(), name_of(&parcel.body));
        match self
            .change(|schedule| schedule.admit(name, parcel, waiter, Instant::now().into_std()))
        {
            Admitted::Queued => {}
            Admitted::Merged => _ = self.metrics.dropped_duplicate.inc(),
            Admitted::Full => {
                self.metrics.dropped_full.inc();
                self.journal.trouble("requests are dropped", &"relay.queued_bytes is reached");
                return None;
            }
        }
        // The carrier that rested last has its buffers in the CPU's cache.
        self.work.notify_last();
        Some(Receipt { relay: self, name, reply })
    }

    /// Runs `action` if the master has no request of this minion's, and holds all back meanwhile.
    pub fn while_idle<T>(&self, minion: &MinionId, action: impl FnOnce() -> T) -> Option<T> {
        let schedule = self.schedule.lock();
        (!schedule.is_upstream(minion)).then(action)
    }

    /// Gives the master `patience` to take the returns, and gives back those that it was not sent.
    pub async fn drain(&self, patience: Duration) -> Vec<Arc<Vec<u8>>> {
        let delivered = || async {
            while self.schedule.lock().holds_returns() && !self.is_unreachable() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = timeout(patience, delivered()).await;
        let mut unsent = self.change(Schedule::take_unsent_returns);
        // What is on its way must at least be written whole.
        let _ = timeout(patience, delivered()).await;
        // Connections that outlasted the drain may have brought more.
        unsent.extend(self.change(Schedule::take_unsent_returns));
        unsent
    }

    /// Keeps one connection, and sends requests on it until this future is dropped.
    pub async fn carry(self: Arc<Self>) {
        let mut connection: Option<Upstream> = None;
        loop {
            self.wait_for_work(&mut connection).await;
            // The connection comes first, so that a request stays queued while the master is away.
            let Some(mut upstream) = self.connect(connection.take()).await else {
                continue;
            };
            let taken = self.change(|schedule| schedule.take(Instant::now().into_std()));
            if self.schedule.lock().has_work() {
                self.work.notify_one();
            }
            let usable = match taken {
                Some(taken) => self.send(&mut upstream, taken).await,
                None => true,
            };
            connection = usable.then_some(upstream);
        }
    }

    /// Listens for work only in here: a busy carrier must not take an idle one's wake-up.
    async fn wait_for_work(&self, connection: &mut Option<Upstream>) {
        loop {
            let mut work = pin!(self.work.notified());
            work.as_mut().enable();
            if self.schedule.lock().has_work() {
                return;
            }
            match connection {
                None => work.await,
                Some(upstream) => tokio::select! {
                    biased;
                    () = upstream.idle() => *connection = None,
                    () = work => {}
                },
            }
        }
    }

    async fn connect(&self, open: Option<Upstream>) -> Option<Upstream> {
        let target = Arc::clone(&self.target.lock());
        if let Some(open) = open.filter(|open| Arc::ptr_eq(&open.target, &target)) {
            return Some(open);
        }
        let address = target.address;
        let dialled =
            timeout(DIAL_DEADLINE, Upstream::dial(target, self.limits.message_bytes)).await;
        let dialled = dialled.unwrap_or_else(|elapsed| Err(elapsed.into()));
        self.unreachable.store(dialled.is_err(), Ordering::Relaxed);
        if let Err(error) = &dialled {
            self.journal.trouble("cannot reach the master", &format_args!("{address}: {error}"));
            sleep(PAUSE_AFTER_FAILED_DIAL).await;
        }
        dialled.ok()
    }

    /// Says whether the connection should be used again.
    async fn send(&self, upstream: &mut Upstream, Taken { name, class, body }: Taken) -> bool {
        // Frees the request's place even if this task panics or is dropped.
        let mut flight = Flight { relay: self, name, reply: None };
        self.metrics.relayed[class as usize].inc();
        let transport = upstream.target.transport;
        let period = if class == Class::SignIn { SIGN_IN_REPLY_DEADLINE } else { REPLY_DEADLINE };
        let mut exchange = pin!(upstream.exchange(&body));
        for _ in 0..10 {
            match timeout(period, &mut exchange).await {
                Ok(Ok(reply)) => flight.reply = Some(reply),
                Ok(Err(error)) => self.journal.trouble("the master gave no reply", &error),
                Err(_) if self.schedule.lock().is_awaited(&name) => continue,
                Err(elapsed) => self.journal.trouble("the master gave no reply", &elapsed),
            }
            break;
        }
        // Except on ZeroMQ a connection stays with one worker, and a new one finds an idle worker.
        flight.reply.is_some() && (transport == Transport::ZeroMq || class != Class::Pillar)
    }

    fn change<T>(&self, action: impl FnOnce(&mut Schedule) -> T) -> T {
        let mut schedule = self.schedule.lock();
        let (result, (requests, bytes)) = (action(&mut schedule), schedule.load());
        self.metrics.waiting.set(requests.try_into().unwrap_or(i64::MAX));
        self.metrics.waiting_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
        result
    }
}

struct Flight<'a> {
    relay: &'a Relay,
    name: Name,
    reply: Option<Vec<u8>>,
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let waiters = self.relay.change(|schedule| schedule.finish(&self.name));
        let Some(reply) = self.reply.take() else {
            self.relay.metrics.dropped_unanswered.inc();
            return;
        };
        let Some(reply) = self.relay.replies.hold(reply) else {
            self.relay.metrics.dropped_full.inc();
            self.relay.journal.trouble("replies are dropped", &"relay.queued_bytes is reached");
            return;
        };
        let copies = std::iter::repeat_n(reply, waiters.len());
        waiters.into_iter().zip(copies).for_each(|(waiter, reply)| drop(waiter.send(reply)));
    }
}

impl Receipt<'_> {
    /// The master's reply. There is none if the request is still queued at `deadline`.
    pub async fn reply(mut self, deadline: Option<Instant>) -> Option<Vec<u8>> {
        if let Some(deadline) = deadline {
            match timeout_at(deadline, &mut self.reply).await {
                Ok(reply) => return reply.ok().map(Reply::into_bytes),
                Err(_) if !self.relay.schedule.lock().is_sent(&self.name) => return None,
                Err(_) => {}
            }
        }
        (&mut self.reply).await.ok().map(Reply::into_bytes)
    }
}

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        self.reply.close();
        if self.relay.change(|schedule| schedule.leave(&self.name)) {
            self.relay.metrics.dropped_abandoned.inc();
        }
    }
}
