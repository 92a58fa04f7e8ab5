//! Limits on open connections, and on the bytes that they hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::FREE_BYTES;

/// A connection is left alone this long, or newcomers would close each other before any spoke.
const GRACE: Duration = Duration::from_millis(250);
/// How often to look again while no connection can be closed.
const RETRY: Duration = Duration::from_millis(10);
/// How long a stopping server waits for a request that is on its way. New connections wait
/// meanwhile, and a minion gives a sign-in five seconds.
const LAST_CALL: Duration = Duration::from_secs(2);
const ROOM: usize = 32;

/// When a connection fell idle, and its serial number.
type IdleKey = (Instant, u64);

/// What a connection shares with whoever may dismiss it.
#[derive(Default)]
struct Occupant {
    dismissal: Notify,
    has_asked: AtomicBool,
    is_sending: AtomicBool,
}

/// The open connections. When all slots are taken, the longest idle gives way.
pub struct Connections {
    capacity: usize,
    slots: Arc<Semaphore>,
    idle: Mutex<BTreeMap<IdleKey, Arc<Occupant>>>,
    serial: AtomicU64,
    draining: AtomicBool,
}

/// One connection's right to be open.
pub struct ConnectionSlot {
    connections: Arc<Connections>,
    occupant: Arc<Occupant>,
    serial: u64,
    idle_since: Mutex<Option<Instant>>,
    _permit: OwnedSemaphorePermit,
}

impl Connections {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            slots: Arc::new(Semaphore::new(capacity)),
            idle: Mutex::default(),
            serial: AtomicU64::new(0),
            draining: AtomicBool::new(false),
        })
    }

    pub fn open(&self) -> usize {
        self.capacity - self.slots.available_permits()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Waits for a slot, and makes room if there is none.
    pub async fn slot(self: &Arc<Self>) -> ConnectionSlot {
        loop {
            if let Some(slot) = self.free_slot() {
                return slot;
            }
            self.dismiss_longest_idle();
            if let Ok(Ok(permit)) = timeout(RETRY, Arc::clone(&self.slots).acquire_owned()).await {
                return self.occupy(permit);
            }
        }
    }

    /// A slot, if one is free now.
    pub fn free_slot(self: &Arc<Self>) -> Option<ConnectionSlot> {
        Arc::clone(&self.slots).try_acquire_owned().ok().map(|permit| self.occupy(permit))
    }

    /// A new connection counts as idle.
    fn occupy(self: &Arc<Self>, permit: OwnedSemaphorePermit) -> ConnectionSlot {
        let slot = ConnectionSlot {
            connections: Arc::clone(self),
            occupant: Arc::default(),
            serial: self.serial.fetch_add(1, Ordering::Relaxed),
            idle_since: Mutex::new(None),
            _permit: permit,
        };
        slot.set_idle(true);
        slot
    }

    /// Frees descriptors when they run out although slots are left. It frees several, because
    /// a sign-in needs one for the key file too.
    pub fn make_room(&self) {
        let _ = (0..ROOM).all(|_| self.dismiss_longest_idle());
    }

    /// Tells the longest idle connection to close, and says whether there was one.
    fn dismiss_longest_idle(&self) -> bool {
        let mut idle = self.idle.lock();
        let longest = idle.first_entry().filter(|entry| entry.key().0.elapsed() >= GRACE);
        longest.map(|entry| entry.remove().dismissal.notify_one()).is_some()
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    /// Closes each connection as it falls idle, and returns when none is left. One that is new,
    /// or is in the middle of a message, first has time to finish its request.
    pub async fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
        let began = Instant::now();
        while self.open() > 0 {
            let now = Instant::now();
            self.idle.lock().retain(|&(since, _), occupant| {
                let until = if occupant.is_sending.load(Ordering::Relaxed) {
                    since.max(began) + LAST_CALL
                } else if occupant.has_asked.load(Ordering::Relaxed) {
                    since + GRACE
                } else {
                    since + LAST_CALL
                };
                if now >= until {
                    occupant.dismissal.notify_one();
                }
                now < until
            });
            tokio::time::sleep(RETRY).await;
        }
    }
}

impl ConnectionSlot {
    /// A connection is idle while it has no sign-in under way. Only then can it be dismissed.
    pub fn set_idle(&self, idle: bool) {
        if self.idle_since.lock().is_some() != idle {
            self.replace_idle(idle.then(Instant::now));
        }
    }

    /// Sets since when it has been idle, if it is, and gives what that was.
    pub fn replace_idle(&self, since: Option<Instant>) -> Option<Instant> {
        let before = std::mem::replace(&mut *self.idle_since.lock(), since);
        let mut all = self.connections.idle.lock();
        before.map(|before| all.remove(&(before, self.serial)));
        all.extend(since.map(|since| ((since, self.serial), Arc::clone(&self.occupant))));
        before
    }

    /// Says whether a read completed a request, and whether it left part of a message.
    pub fn note_read(&self, completed: bool, unfinished: bool) {
        self.occupant.has_asked.fetch_or(completed, Ordering::Relaxed);
        self.occupant.is_sending.store(unfinished, Ordering::Relaxed);
    }

    /// Resolves when the connection must close to make room.
    pub async fn dismissed(&self) {
        self.occupant.dismissal.notified().await;
    }

    /// Whether the server is stopping, so that no further sign-in should be begun.
    pub fn is_draining(&self) -> bool {
        self.connections.is_draining()
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.set_idle(false);
    }
}

/// The bytes that all connections together may hold for unfinished messages.
pub struct ByteBudget(AtomicUsize);

/// One connection's share of a [`ByteBudget`].
pub struct Charge<'a> {
    budget: &'a ByteBudget,
    bytes: usize,
}

impl ByteBudget {
    pub fn new(bytes: usize) -> Self {
        Self(AtomicUsize::new(bytes))
    }

    pub fn charge(&self) -> Charge<'_> {
        Charge { budget: self, bytes: 0 }
    }
}

impl Charge<'_> {
    /// Says that the connection now holds `held` bytes, and learns whether it may.
    pub fn hold(&mut self, held: usize) -> bool {
        let (old, new) = (self.bytes, held.saturating_sub(FREE_BYTES));
        let update = |left: usize| (left + old).checked_sub(new);
        let granted = old == new
            || self.budget.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, update).is_ok();
        if granted {
            self.bytes = new;
        }
        granted
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.hold(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_longest_idle_gives_way_and_a_busy_one_never_does() {
        let connections = Connections::new(3);
        let start = Instant::now();
        let (busy, older, newer) =
            (connections.slot().await, connections.slot().await, connections.slot().await);
        busy.set_idle(false);
        let leave = async {
            older.dismissed().await;
            drop(older);
        };
        let (_newcomer, ()) = tokio::join!(connections.slot(), leave);
        assert!(start.elapsed() >= GRACE);
        assert_eq!(connections.open(), 3);
        for slot in [busy, newer] {
            assert!(timeout(GRACE, slot.dismissed()).await.is_err());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_drain_waits_a_while_for_requests_that_are_on_their_way() {
        let connections = Connections::new(4);
        let (silent, sending) = (connections.slot().await, connections.slot().await);
        tokio::time::sleep(LAST_CALL).await;
        let (new, answered) = (connections.slot().await, connections.slot().await);
        sending.note_read(true, true);
        answered.note_read(true, false);
        let began = Instant::now();
        let stay = async |slot: ConnectionSlot| {
            slot.dismissed().await;
            began.elapsed()
        };
        let (silent, sending, new, answered, ()) = tokio::join!(
            stay(silent),
            stay(sending),
            stay(new),
            stay(answered),
            connections.drain()
        );
        assert!(silent < GRACE && (GRACE..LAST_CALL).contains(&answered));
        assert!(sending >= LAST_CALL && new >= LAST_CALL);
    }

    #[test]
    fn a_spent_budget_still_has_room_for_a_sign_in() {
        let budget = ByteBudget::new(1000);
        let (mut large, mut other) = (budget.charge(), budget.charge());
        assert!(large.hold(FREE_BYTES + 1000));
        assert!(other.hold(FREE_BYTES));
        assert!(!other.hold(FREE_BYTES + 1));
        drop(large);
        assert!(other.hold(FREE_BYTES + 1000));
    }
}
