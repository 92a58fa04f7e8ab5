//! The thread that writes the history. Sign-ins go on even if it cannot.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use saltgate_core::history::HistoryWriter;
use saltgate_core::telemetry::Telemetry;
use saltgate_core::telemetry::sightings::{Batch, Sightings};
use tokio::sync::watch;

use super::HistoryLocation;

/// The time between batches, and so the most that a killed daemon forgets.
const INTERVAL: Duration = Duration::from_secs(1);
/// How long a node that is stopping waits for the database.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// A handle on the thread. Dropping it writes what is left and stops the thread.
pub struct Recorder {
    queue: Arc<Sightings>,
    thread: Option<JoinHandle<()>>,
    deadline: watch::Sender<Option<Instant>>,
}

struct WriterThread {
    telemetry: Arc<Telemetry>,
    writer: Box<dyn HistoryWriter>,
}

impl Recorder {
    /// Starts recording the sign-ins that `telemetry` hears of.
    pub fn start(telemetry: Arc<Telemetry>, location: &HistoryLocation) -> std::io::Result<Self> {
        let queue = Arc::clone(telemetry.sightings.get_or_init(Arc::default));
        let deadline = watch::Sender::new(None);
        let mut work = WriterThread { telemetry, writer: location.writer(deadline.subscribe()) };
        // The watch begins before the first sign-in. A failure is logged, and tried again.
        let _ = work.record(&Batch::default());
        let inbox = Arc::clone(&queue);
        let thread =
            std::thread::Builder::new().name("history".into()).spawn(move || work.run(&inbox))?;
        Ok(Self { queue, thread: Some(thread), deadline })
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.deadline.send_replace(Some(Instant::now() + LAST_CHANCE));
        self.queue.close();
        self.thread.take().map(JoinHandle::join);
    }
}

impl WriterThread {
    fn run(mut self, queue: &Sightings) {
        let mut written_at = Instant::now();
        loop {
            let batch = queue.next(INTERVAL);
            let is_idle = batch.sightings.is_empty() && batch.barriers.is_empty() && !batch.is_last;
            if is_idle && !batch.has_gap() && written_at.elapsed() < self.writer.heartbeat() {
                continue;
            }
            let result = self.record(&batch);
            written_at = Instant::now();
            batch.barriers.into_iter().for_each(|barrier| drop(barrier.send(result.clone())));
            if batch.is_last {
                return;
            }
        }
    }

    fn record(&mut self, batch: &Batch) -> Result<(), String> {
        let written = catch_unwind(AssertUnwindSafe(|| self.writer.write(batch)));
        let written = written.unwrap_or_else(|_| Err(anyhow::anyhow!("the writer panicked")));
        let lost = &self.telemetry.metrics.history_dropped;
        lost.inc_by(batch.dropped);
        written.map_err(|error| {
            lost.inc_by(batch.sightings.values().map(|tally| u64::from(tally.count)).sum());
            let error = format!("{error:#}");
            self.telemetry.trouble("cannot write the history; sign-ins go on", &error);
            error
        })
    }
}
