//! The thread that writes the history. Sign-ins go on even if it cannot.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use saltgate_core::history::HistoryWriter;
use saltgate_core::os::thread::OwnedThread;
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
    _thread: OwnedThread,
}

impl Recorder {
    /// Starts recording the sign-ins that `telemetry` hears of.
    pub fn start(telemetry: Arc<Telemetry>, location: &HistoryLocation) -> std::io::Result<Self> {
        let queue = Arc::clone(telemetry.sightings.get_or_init(Arc::default));
        let deadline = watch::Sender::new(None);
        let mut writer = location.writer(deadline.subscribe());
        // The watch begins before the first sign-in. A failure is logged, and tried again.
        let _ = record(&mut *writer, &Batch::default(), &telemetry);
        let inbox = Arc::clone(&queue);
        let stop = move || {
            deadline.send_replace(Some(Instant::now() + LAST_CHANCE));
            queue.close();
        };
        let work = move || run(&mut *writer, &inbox, &telemetry);
        Ok(Self { _thread: OwnedThread::start("history", stop, work)? })
    }
}

fn run(writer: &mut dyn HistoryWriter, queue: &Sightings, telemetry: &Telemetry) {
    let mut written_at = Instant::now();
    loop {
        let batch = queue.next(INTERVAL);
        let is_idle = batch.sightings.is_empty() && batch.barriers.is_empty() && !batch.is_last;
        if is_idle && !batch.has_gap() && written_at.elapsed() < writer.heartbeat() {
            continue;
        }
        let result = record(writer, &batch, telemetry);
        written_at = Instant::now();
        batch.barriers.into_iter().for_each(|barrier| drop(barrier.send(result.clone())));
        if batch.is_last {
            return;
        }
    }
}

fn record(
    writer: &mut dyn HistoryWriter,
    batch: &Batch,
    telemetry: &Telemetry,
) -> Result<(), String> {
    let written = catch_unwind(AssertUnwindSafe(|| writer.write(batch)));
    let written = written.unwrap_or_else(|_| Err(anyhow::anyhow!("the writer panicked")));
    let lost = &telemetry.metrics.history_dropped;
    lost.inc_by(batch.dropped);
    written.map_err(|error| {
        lost.inc_by(batch.sightings.values().map(|tally| u64::from(tally.count)).sum());
        let error = format!("{error:#}");
        telemetry.trouble("cannot write the history; sign-ins go on", &error);
        error
    })
}
