//! Keeps the returns that wait on disk. The disk is never met on an I/O thread, or under the
//! schedule's lock.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::schedule::name_of;
use super::spool::{Seal, Spool};
use super::{Class, Classified, QueuedRequest, Relay};
use crate::state::Disk;

/// A return that is answered within this time never meets the disk. Its minion is still waiting
/// then, and sends it again if saltgate dies.
const STRAIGHT_THROUGH: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(10);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);
/// A write that takes longer than this is a fault, and holds up no stop.
const WRITE_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct SpoolState {
    spool: Mutex<Option<Spool>>,
    fault: Mutex<Option<String>>,
    /// The backlog may have something for the spool.
    pub news: Notify,
}

/// What becomes of a return that an earlier run kept.
pub enum Resumed {
    /// This envelope is queued. Sorted, it merges with its minion's resend.
    Queued(Option<Classified>, Vec<u8>),
    /// It stays on disk for the next start.
    Left,
    Dropped,
}

impl Relay {
    /// Opens the spool `name`, and queues what it holds. That stays on disk until it is answered.
    pub fn open_spool(
        &self,
        state: &Disk,
        name: &'static str,
        seal: Seal,
        mut resume: impl FnMut(&[u8]) -> Resumed,
    ) -> anyhow::Result<()> {
        let spool = Spool::open(state, name, seal)?;
        for (&serial, kept) in spool.returns() {
            let resumed = resume(&kept.body);
            self.change(|schedule| {
                schedule.backlog.reserve(serial);
                match resumed {
                    Resumed::Queued(classified, body) => {
                        let (name, request) =
                            (name_of(&body), self.request_of_return(classified, body));
                        schedule.restore(name, request, serial, kept.tries, Instant::now());
                    }
                    Resumed::Left => {}
                    Resumed::Dropped => schedule.backlog.remove(serial),
                }
            });
        }
        self.set_spool_fault(spool.unreadable.as_ref().map(ToString::to_string));
        *self.keeping.spool.lock() = Some(spool);
        Ok(())
    }

    /// The cause, while returns that wait cannot be put on disk. They are relayed all the same.
    pub fn spool_fault(&self) -> Option<String> {
        self.keeping.fault.lock().clone()
    }

    /// Keeps the spool up to date until this future is dropped.
    pub async fn keep_returns(self: Arc<Self>) {
        loop {
            let is_faulty = self.keeping.fault.lock().is_some();
            if !is_faulty && self.schedule.lock().backlog.is_empty() {
                self.keeping.news.notified().await;
            }
            let now = Instant::now();
            let waited = now.checked_sub(STRAIGHT_THROUGH).filter(|_| !self.is_unreachable());
            let arrived_by = waited.unwrap_or(now);
            if is_faulty || self.schedule.lock().backlog.is_due(arrived_by) {
                let mut saving = pin!(self.save_aside(arrived_by));
                if timeout(WRITE_DEADLINE, &mut saving).await.is_err() {
                    self.set_spool_fault(Some(unfinished_write()));
                    saving.await;
                }
            }
            sleep(if is_faulty { PAUSE_AFTER_FAULT } else { PAUSE }).await;
        }
    }

    /// Gives the master `patience` to take the returns, and leaves the rest on disk.
    pub async fn drain(self: &Arc<Self>, patience: Duration) {
        let delivered = || async {
            while self.schedule.lock().delivers_returns() && !self.is_unreachable() {
                sleep(PAUSE).await;
            }
        };
        let _ = timeout(patience, delivered()).await;
        // A return that is with the master at the stop would reach it twice.
        self.schedule.lock().returns_are_held = true;
        let _ = timeout(patience, delivered()).await;
        let saved = timeout(WRITE_DEADLINE, self.save_aside(Instant::now())).await;
        let fault = saved.map_or_else(|_| Some(unfinished_write()), |()| self.spool_fault());
        match (self.schedule.lock().returns(), fault) {
            (0, _) => {}
            (count, None) => tracing::info!(count, "job returns are kept for the next start"),
            (count, Some(error)) => tracing::error!(count, error, "job returns may be lost"),
        }
    }

    async fn save_aside(self: &Arc<Self>, arrived_by: Instant) {
        let relay = Arc::clone(self);
        if let Err(error) = tokio::task::spawn_blocking(move || relay.save(arrived_by)).await {
            self.set_spool_fault(Some(error.to_string()));
        }
    }

    fn save(&self, arrived_by: Instant) {
        // Taken first, so that changes reach the file in their order.
        let mut spool = self.keeping.spool.lock();
        let changes = self.schedule.lock().backlog.take(arrived_by);
        let Some(spool) = spool.as_mut() else { return };
        if spool.apply(changes) > 0 {
            let cause = "the keys that encrypted them are gone";
            self.telemetry.trouble("some job returns are not kept on disk", &cause);
        }
        let flushed = spool.flush(self.spool_fault().is_some());
        self.set_spool_fault(flushed.err().map(|error| error.to_string()));
    }

    fn set_spool_fault(&self, fault: Option<String>) {
        let before = std::mem::replace(&mut *self.keeping.fault.lock(), fault.clone());
        match (fault, before) {
            (Some(cause), _) => self
                .telemetry
                .trouble("cannot keep job returns on disk; they are still relayed", &cause),
            (None, Some(_)) => tracing::info!("job returns can be kept on disk again"),
            (None, None) => {}
        }
    }

    fn request_of_return(&self, classified: Option<Classified>, body: Vec<u8>) -> QueuedRequest {
        let classified = classified.filter(|classified| classified.class == Class::Return);
        let (minion, content) = classified.map(|it| (it.minion, it.content)).unwrap_or_default();
        QueuedRequest { class: Class::Return, sender: self.sender(&minion), minion, content, body }
    }
}

fn unfinished_write() -> String {
    format!("a write to the state folder has not finished in {WRITE_DEADLINE:?}")
}
