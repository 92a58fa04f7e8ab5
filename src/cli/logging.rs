//! The daemon's log, on standard error.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::fs::FileType;
use rustix::io::Errno;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::config::{Log, LogFormat, LogLevel};
use crate::daemon::admin::http::LOG_LINES_DROPPED;

/// Set if the log goes to something that can stall, such as a pipe or a terminal.
static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// Changes the level of the running log.
pub(super) struct Logging(reload::Handle<LevelFilter, Registry>);

impl Logging {
    /// Queued lines wait for [`Logging::start_thread`]: no thread may run while the user changes.
    pub(super) fn start(settings: Log) -> anyhow::Result<Self> {
        let (level, handle) = reload::Layer::new(filter(settings.level));
        let stat = rustix::fs::fstat(std::io::stderr());
        // A file has no reader to wait for, and keeps the last lines of a daemon that is killed.
        let writer = if stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
            BoxMakeWriter::new(std::io::stderr)
        } else {
            let queue = QUEUE.get_or_init(LogQueue::default);
            BoxMakeWriter::new(move || queue)
        };
        // Without the last option, a closed standard error would make each line panic.
        let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
        let lines = match settings.format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing::subscriber::set_global_default(Registry::default().with(level).with(lines))?;
        std::panic::set_hook(Box::new(|panic| tracing::error!(panic = panic.to_string(), "a bug")));
        Ok(Self(handle))
    }

    /// For a command that does not change its user.
    pub(super) fn start_now(format: LogFormat) -> anyhow::Result<Self> {
        let logging = Self::start(Log { format, ..Log::default() })?;
        logging.start_thread()?;
        Ok(logging)
    }

    pub(super) fn start_thread(&self) -> std::io::Result<()> {
        QUEUE.get().map_or(Ok(()), LogQueue::start_writer)
    }

    pub(super) fn set_level(&self, level: LogLevel) {
        // This fails only once the log is gone.
        let _ = self.0.reload(filter(level));
    }
}

impl Drop for Logging {
    /// A panic of the main thread ends the process without a call of [`finish`].
    fn drop(&mut self) {
        if std::thread::panicking() {
            finish(None);
        }
    }
}

/// Ends any command's output on standard error, with the `last` line if there is one.
pub(super) fn finish(last: Option<String>) {
    match QUEUE.get() {
        Some(queue) => queue.finish(last.map(|line| line + "\n")),
        None => last.into_iter().for_each(super::note),
    }
}

fn filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    }
}

/// The most bytes that wait.
const MAX_BYTES: usize = 1 << 20;
/// At exit, a reader that takes no line for this long is given up.
const STALL: Duration = Duration::from_secs(1);
/// So is a slow one, after this long in all.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// How often a full pipe is tried, if it does not block.
const RETRY: Duration = Duration::from_millis(20);

/// With it, a reader that stalls costs lines, and nothing else. Each write to it is one line.
#[derive(Default)]
struct LogQueue {
    waiting: Mutex<Waiting>,
    filled: Condvar,
    written: Condvar,
}

#[derive(Default)]
struct Waiting {
    lines: VecDeque<Vec<u8>>,
    /// With the line that is being written.
    bytes: usize,
    /// Lines that were dropped, which the log has not told of yet.
    dropped: u64,
    has_writer: bool,
}

impl Waiting {
    fn count_dropped(&mut self) {
        self.dropped += 1;
        LOG_LINES_DROPPED.fetch_add(1, Relaxed);
    }
}

impl LogQueue {
    /// Starts the thread, unless it runs. Until then, lines only wait.
    fn start_writer(&'static self) -> io::Result<()> {
        let mut waiting = self.waiting.lock();
        if !waiting.has_writer {
            std::thread::Builder::new().name("log".into()).spawn(|| self.keep_writing())?;
            waiting.has_writer = true;
        }
        Ok(())
    }

    /// Writes what waits and then `last`, for as long as the reader keeps taking lines.
    fn finish(&'static self, last: Option<String>) {
        last.into_iter().for_each(|line| self.push(line.into(), usize::MAX));
        if self.start_writer().is_err() {
            // Nothing is being served any more, so this thread may as well block.
            self.waiting.lock().lines.iter().for_each(|line| _ = write_out(line));
            return;
        }
        let (mut waiting, deadline) = (self.waiting.lock(), Instant::now() + EXIT_PATIENCE);
        while waiting.bytes > 0 {
            let next = deadline.min(Instant::now() + STALL);
            if self.written.wait_until(&mut waiting, next).timed_out() {
                return;
            }
        }
    }

    fn push(&self, line: Vec<u8>, limit: usize) {
        let mut waiting = self.waiting.lock();
        if waiting.bytes + line.len() > limit {
            return waiting.count_dropped();
        }
        waiting.bytes += line.len();
        waiting.lines.push_back(line);
        self.filled.notify_one();
    }

    fn keep_writing(&self) {
        loop {
            let line = self.next();
            let is_written = write_out(&line).is_ok();
            // Only once there is room, or the notice might be dropped too.
            let dropped = match &mut *self.waiting.lock() {
                waiting if !is_written => {
                    waiting.count_dropped();
                    0
                }
                waiting if waiting.lines.is_empty() || waiting.bytes < MAX_BYTES / 2 => {
                    std::mem::take(&mut waiting.dropped)
                }
                _ => 0,
            };
            if dropped > 0 {
                tracing::error!(count = dropped, "log lines were dropped, since nothing read them");
            }
            self.waiting.lock().bytes -= line.len();
            self.written.notify_all();
        }
    }

    fn next(&self) -> Vec<u8> {
        let mut waiting = self.waiting.lock();
        self.filled.wait_while(&mut waiting, |waiting| waiting.lines.is_empty());
        waiting.lines.pop_front().unwrap_or_default()
    }
}

impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into(), MAX_BYTES);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Takes no lock on standard error, which would stay held while the reader stalls.
fn write_out(mut line: &[u8]) -> rustix::io::Result<()> {
    while !line.is_empty() {
        match rustix::io::write(io::stderr(), line) {
            Ok(0) => return Err(Errno::IO),
            Ok(count) => line = &line[count..],
            Err(Errno::AGAIN | Errno::INTR) => std::thread::sleep(RETRY),
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
