//! The daemon's log, on standard error.

use std::sync::OnceLock;

use rustix::fs::FileType;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use super::log_queue::LogQueue;
use crate::config::{Log, LogFormat, LogLevel};

/// Set if the log goes to something that can stall, such as a pipe or a terminal.
static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// Changes the level of the running log.
pub(super) struct Logging(reload::Handle<LevelFilter, Registry>);

impl Logging {
    /// Queued lines wait for [`Logging::start_thread`], since no thread may run while the user
    /// changes.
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
