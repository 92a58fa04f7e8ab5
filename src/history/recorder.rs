//! The thread that writes the history. Whatever befalls the database, sign-ins go on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use rusqlite::ErrorCode;
use saltgate_core::os::clock::{self, Time};
use saltgate_core::telemetry::Telemetry;
use saltgate_core::telemetry::sightings::{Batch, Sightings};
use saltgate_postgres::InDatabase;
use tokio::sync::watch;

use super::bounds::MOST_ROWS;
use super::database::DATABASE;
use super::writer::Writer;

/// The time between batches, and so the most that a killed daemon forgets.
const INTERVAL: Duration = Duration::from_secs(1);
/// How often an idle daemon writes down that it is still watching. A node does so with every
/// batch, since commands on other hosts wait for that.
const HEARTBEAT: Duration = Duration::from_secs(60);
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
    writer: Option<Writer>,
    shared: Option<super::postgres::Writer>,
    /// Set at the stop.
    deadline: watch::Receiver<Option<Instant>>,
}

impl Recorder {
    /// Starts recording the sign-ins of `journal`, beside its audit log.
    pub fn start(telemetry: Arc<Telemetry>) -> std::io::Result<Self> {
        let queue = Arc::clone(telemetry.sightings.get_or_init(Arc::default));
        let deadline = watch::Sender::new(None);
        let mut scribe = WriterThread {
            writer: None,
            shared: telemetry.audit.database().map(super::postgres::Writer::new),
            deadline: deadline.subscribe(),
            telemetry,
        };
        // The watch begins before the first sign-in. A failure is logged, and tried again.
        let _ = scribe.record(&Batch::default());
        let inbox = Arc::clone(&queue);
        let thread =
            std::thread::Builder::new().name("history".into()).spawn(move || scribe.run(&inbox))?;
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
            if is_idle
                && !batch.has_gap()
                && written_at.elapsed() < HEARTBEAT
                && self.telemetry.audit.database().is_none()
            {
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
        let written = catch_unwind(AssertUnwindSafe(|| self.write(batch, clock::now())));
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

    fn write(&mut self, batch: &Batch, now: Time) -> anyhow::Result<()> {
        if let Some(writer) = &mut self.shared {
            let instant = batch.taken.unwrap_or_else(Instant::now);
            let time = now - clock::micros(instant.elapsed());
            let give_up = async {
                let deadline =
                    self.deadline.wait_for(Option::is_some).await.ok().and_then(|it| *it);
                tokio::time::sleep_until(deadline.unwrap_or(instant).into()).await;
            };
            return Ok(writer.write(batch, super::watch::Moment { time, instant }, give_up)?);
        }
        let written = match self.write_file(batch, now) {
            Err(error) if is_damage(&error) => {
                self.set_aside(&error).and_then(|()| self.write_file(batch, now))
            }
            result => result,
        };
        written.context(DATABASE)
    }

    /// After an error the connection is closed, which rolls back, and ends the watch.
    fn write_file(&mut self, batch: &Batch, now: Time) -> anyhow::Result<()> {
        let state = self.telemetry.audit.disk();
        let mut writer = match self.writer.take().filter(|writer| !writer.is_orphaned(state)) {
            Some(writer) => writer,
            None => Writer::open(state, MOST_ROWS)?,
        };
        writer.write(state, batch, now)?;
        self.writer = Some(writer);
        Ok(())
    }

    fn set_aside(&self, error: &anyhow::Error) -> anyhow::Result<()> {
        let kept_at = format!("{DATABASE}.damaged");
        tracing::error!(%error, kept_at, "the history is damaged, and starts afresh");
        let state = self.telemetry.audit.disk();
        state.rename_over(DATABASE, &kept_at)?;
        for side_file in ["wal", "shm"] {
            // They are usually gone, and SQLite disregards those of another database.
            let _ = state.remove(&format!("{DATABASE}-{side_file}"));
        }
        Ok(())
    }
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}
