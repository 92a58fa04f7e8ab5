//! The daemon's log, on standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::config::{Log, LogFormat, LogLevel};

/// Changes the level of the running log.
pub(super) struct Logging(reload::Handle<LevelFilter, Registry>);

impl Logging {
    pub(super) fn start(settings: Log) -> anyhow::Result<Self> {
        let (level, handle) = reload::Layer::new(filter(settings.level));
        // Without the last option, a closed standard error would make each line panic.
        let lines =
            fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
        let lines = match settings.format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing::subscriber::set_global_default(Registry::default().with(level).with(lines))?;
        std::panic::set_hook(Box::new(|panic| tracing::error!(panic = panic.to_string(), "a bug")));
        Ok(Self(handle))
    }

    pub(super) fn set_level(&self, level: LogLevel) {
        // This fails only once the log is gone.
        let _ = self.0.reload(filter(level));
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
