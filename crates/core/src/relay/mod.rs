//! Carries requests to a master over a few connections, and holds the queue that it would hold
//! badly. Only a job return is sent again unasked: the master may have acted on what got no reply.

mod backlog;
mod intake;
mod keeping;
mod outage;
mod reply;
mod schedule;
mod spool;
mod upstream;
mod window;

use std::hash::RandomState;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::framing::Transport;
use saltgate_proto::wire::reply::BAD_LOAD;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use intake::Classified;
pub use keeping::Resumed;
use keeping::SpoolState;
pub use outage::RESTART_TIME;
use reply::{Reply, ReplyRoom};
use schedule::{Admitted, Schedule, Taken, Trip, TripEnd, name_of};
pub use schedule::{Class, Name, QueuedRequest};
pub use upstream::Target;
use upstream::Upstream;
use window::Size;

use crate::limits::{FixedTable, Offload};
use crate::telemetry::Telemetry;
use crate::telemetry::metrics::RelayMetrics;

const DIAL_DEADLINE: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILED_DIAL: Duration = Duration::from_millis(200);
/// A worker that dies takes its request with it, and the connection never says so. After this
/// long a request that nobody waits for is given up, and after ten times as long any is.
const REPLY_DEADLINE: Duration = Duration::from_secs(60);
const SIGN_IN_REPLY_DEADLINE: Duration = Duration::from_secs(10);
/// How often a request that has no reply yet is checked for being stuck.
const REVIEW_PAUSE: Duration = Duration::from_millis(50);
/// How many minions' requests can be held back at once.
const HOLD_SLOTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelayLimits {
    /// How many requests of one class may be with the master at once. 0 follows its workers.
    pub window: usize,
    /// The size of all requests that wait.
    pub queued_bytes: usize,
    /// The largest reply.
    pub message_bytes: usize,
}

/// The queue in front of a master. [`Relay::carry`] empties it.
pub struct Relay {
    schedule: Mutex<Schedule>,
    replies: ReplyRoom,
    work: Notify,
    target: Mutex<Arc<Target>>,
    unreachable: AtomicBool,
    outage: outage::Outage,
    /// A return got no reply, and no request has had one since.
    in_doubt: AtomicBool,
    answers: AtomicU64,
    keeping: SpoolState,
    limits: RelayLimits,
    window: Size,
    metrics: RelayMetrics,
    telemetry: Arc<Telemetry>,
    hasher: RandomState,
    /// Checks requests on their way in.
    pub(crate) checks: Offload,
    /// A minion's slot is locked while its requests are held back.
    holding: FixedTable<()>,
}

/// A request in the relay. Dropping this drops the request too, unless it is a return or sent.
pub struct Receipt<'a> {
    relay: &'a Relay,
    name: Name,
    reply: oneshot::Receiver<Reply>,
    /// Its class had no room for it.
    is_overflow: bool,
}

impl Relay {
    /// An empty relay, for a master with so many `workers`.
    pub fn new(
        target: Target,
        limits: RelayLimits,
        workers: usize,
        metrics: RelayMetrics,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        let window = match limits.window {
            0 => Size::Workers(workers.max(1)),
            places => Size::Fixed(places),
        };
        Self {
            schedule: Mutex::new(Schedule::new(window, limits.queued_bytes)),
            replies: ReplyRoom::new(limits.queued_bytes.max(limits.message_bytes)),
            work: Notify::new(),
            target: Mutex::new(target.into()),
            unreachable: AtomicBool::new(false),
            outage: Default::default(),
            in_doubt: AtomicBool::new(false),
            answers: AtomicU64::new(0),
            keeping: SpoolState::default(),
            limits,
            window,
            metrics,
            telemetry,
            hasher: RandomState::new(),
            checks: Offload::default(),
            holding: FixedTable::new(HOLD_SLOTS),
        }
    }

    /// How many times [`Relay::carry`] should run. With two windows, one slow class cannot
    /// hold every connection.
    pub fn carriers(&self) -> usize {
        2 * self.window.places()
    }

    pub fn set_target(&self, target: Target) {
        *self.target.lock() = target.into();
    }

    /// Stops using the target's TLS, so that a master which wants it takes nothing.
    pub fn withdraw_tls(&self) {
        let mut target = self.target.lock();
        *target = Target { address: target.address, transport: target.transport, tls: None }.into();
    }

    pub fn address(&self) -> std::net::SocketAddr {
        self.target.lock().address
    }

    /// How many requests wait for the master or are with it.
    pub fn requests(&self) -> i64 {
        self.metrics.waiting.get()
    }

    pub fn answers(&self) -> u64 {
        self.answers.load(Ordering::Relaxed)
    }

    /// Whether the latest attempt to connect failed.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable.load(Ordering::Relaxed)
    }

    /// Queues a request, unless it is a large sign-in and its class is full.
    pub fn submit(&self, request: QueuedRequest) -> Option<Receipt<'_>> {
        let ((waiter, reply), name) = (oneshot::channel(), name_of(&request.body));
        let class = request.class;
        let (admitted, is_overflow) = self.change(|schedule| {
            let admitted = schedule.admit(name, request, waiter, Instant::now().into_std());
            (admitted, schedule.is_overflow(&name))
        });
        match admitted {
            Admitted::Queued => {}
            Admitted::Merged => _ = self.metrics.dropped_duplicate.inc(),
            Admitted::Full => {
                self.metrics.dropped_full.inc();
                self.telemetry
                    .trouble("large sign-ins are dropped", &"relay.queued_bytes is reached");
                return None;
            }
        }
        // The carrier that rested last has its buffers in the CPU's cache.
        self.work.notify_last();
        self.tell_spool(class);
        Some(Receipt { relay: self, name, reply, is_overflow })
    }

    /// Runs `action` if the master has no request of this minion's, and sends it none meanwhile.
    /// The requests of other minions go on. It blocks.
    pub fn while_idle<T>(&self, minion: &MinionId, action: impl FnOnce() -> T) -> Option<T> {
        self.holding.with(minion, |_| {
            let _hold = self.schedule.lock().hold(minion)?;
            Some(action())
        })
    }

    /// Keeps one connection, and sends requests on it until this future is dropped.
    pub async fn carry(self: Arc<Self>) {
        let mut connection: Option<Upstream> = None;
        // Each keeps the connection that it was sent on.
        let mut stuck = JoinSet::new();
        loop {
            self.wait_for_work(&mut connection).await;
            while stuck.try_join_next().is_some() {}
            // The connection comes first, so that a request stays queued while the master is away.
            let Some(upstream) = self.connect(connection.take()).await else {
                continue;
            };
            let taken = self.change(|schedule| schedule.take(Instant::now().into_std()));
            if self.schedule.lock().has_work() {
                self.work.notify_one();
            }
            let Some(Taken { trip, mut set_aside, body, tries }) = taken else {
                connection = Some(upstream);
                continue;
            };
            let mut sending = Box::pin(Arc::clone(&self).send(upstream, trip, body, tries));
            connection = loop {
                tokio::select! {
                    biased;
                    usable = &mut sending => break usable,
                    _ = &mut set_aside => {
                        stuck.spawn(async move { drop(sending.await) });
                        break None;
                    }
                    () = sleep(REVIEW_PAUSE) => {
                        self.schedule.lock().window.review(Instant::now().into_std());
                    }
                }
            };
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
        let (address, open) = (target.address, open.filter(|it| Arc::ptr_eq(&it.target, &target)));
        if open.is_some() && !self.in_doubt.load(Ordering::Relaxed) {
            return open;
        }
        let dialled = match open {
            Some(open) => Ok(open),
            None => self.dial(target).await,
        };
        let dialled = match dialled {
            Ok(upstream) if self.in_doubt.load(Ordering::Relaxed) => upstream.if_it_lasts().await,
            dialled => dialled,
        };
        self.unreachable.store(dialled.is_err(), Ordering::Relaxed);
        if let Err(error) = &dialled {
            let cause = format!("{address}: {error}");
            self.outage.note(&self.telemetry, "cannot reach the master", &cause);
            sleep(PAUSE_AFTER_FAILED_DIAL).await;
        }
        dialled.ok()
    }

    async fn dial(&self, target: Arc<Target>) -> std::io::Result<Upstream> {
        timeout(DIAL_DEADLINE, Upstream::dial(target, self.limits.message_bytes)).await?
    }

    /// Gives the connection back if it should be used again.
    async fn send(
        self: Arc<Self>,
        mut upstream: Upstream,
        trip: Trip,
        body: Arc<Vec<u8>>,
        tries: u8,
    ) -> Option<Upstream> {
        let (class, transport) = (trip.class, upstream.target.transport);
        // Frees the request's place even if this task panics or is dropped.
        let mut flight = Flight { relay: &self, trip, reply: None };
        if let Some(hold) = &mut flight.trip.hold {
            let _ = hold.changed().await;
        }
        self.metrics.relayed[class as usize].inc();
        flight.reply = self.reply_to(&flight.trip, tries, upstream.exchange(body)).await;
        // Except on ZeroMQ a connection stays with one worker, and a new one finds an idle worker.
        let is_usable = transport == Transport::ZeroMq || class != Class::Pillar;
        (flight.reply.is_some() && is_usable).then_some(upstream)
    }

    async fn reply_to(
        &self,
        &Trip { name, class, .. }: &Trip,
        tries: u8,
        exchange: impl Future<Output = std::io::Result<Vec<u8>>>,
    ) -> Option<Vec<u8>> {
        let period = if class == Class::SignIn { SIGN_IN_REPLY_DEADLINE } else { REPLY_DEADLINE };
        let mut exchange = pin!(exchange);
        // A master that answers nobody is stalled, and that must not soon use up a return's tries.
        let answers = self.answers.load(Ordering::Relaxed);
        let is_stalled = || self.answers.load(Ordering::Relaxed) == answers;
        for periods in 1..=10 {
            match timeout(period, &mut exchange).await {
                Ok(Ok(reply)) => return Some(reply),
                Ok(Err(error)) => {
                    self.outage.note(&self.telemetry, "the master gave no reply", &error)
                }
                Err(_) if self.schedule.lock().is_awaited(&name) => continue,
                Err(_) if periods < 2_u32.saturating_pow(tries.into()) && is_stalled() => continue,
                // A master that is starting opens its port long before its workers answer.
                Err(elapsed) if self.outage.is_on() => {
                    self.outage.note(&self.telemetry, "the master gave no reply", &elapsed)
                }
                Err(elapsed) => self.telemetry.trouble("the master gave no reply", &elapsed),
            }
            break;
        }
        None
    }

    fn tell_spool(&self, class: Class) {
        if class == Class::Return {
            self.keeping.news.notify_one();
        }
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
    trip: Trip,
    reply: Option<Vec<u8>>,
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let (relay, is_return) = (self.relay, self.trip.class == Class::Return);
        let (is_answered, now) = (self.reply.is_some(), Instant::now().into_std());
        let landed = relay.change(|schedule| {
            let landed = schedule.land(&self.trip, is_answered, now);
            // Under the lock, so that no carrier takes the return again without knowing it.
            if is_return && !is_answered && !matches!(landed, TripEnd::Superseded) {
                relay.in_doubt.store(true, Ordering::Relaxed);
            }
            landed
        });
        relay.tell_spool(self.trip.class);
        let waiters = match landed {
            TripEnd::Ended(waiters) => waiters,
            TripEnd::Retried => return relay.work.notify_one(),
            TripEnd::Superseded => return,
        };
        let Some(reply) = self.reply.take() else {
            if is_return {
                let cause = "saltgate sent it to the master five times, and got no reply";
                relay.telemetry.trouble("a job return is given up", &cause);
            }
            relay.metrics.dropped_unanswered.inc();
            return;
        };
        relay.outage.end();
        relay.answers.fetch_add(1, Ordering::Relaxed);
        relay.in_doubt.store(false, Ordering::Relaxed);
        if is_return && waiters.is_empty() && reply == BAD_LOAD {
            let cause = "its session key has changed, or its minion's key is gone";
            relay.telemetry.trouble("the master refused a job return that had waited", &cause);
        }
        let Some(reply) = self.relay.replies.hold(reply) else {
            self.relay.metrics.dropped_full.inc();
            self.relay.telemetry.trouble("replies are dropped", &"relay.queued_bytes is reached");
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
