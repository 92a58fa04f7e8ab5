//! Tells an ordinary restart of the master from a fault, for the log.

use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::telemetry::Telemetry;

/// A master that is away for longer than this is not just restarting.
pub const RESTART_TIME: Duration = Duration::from_secs(60);

/// When the master's port first failed, if the master has given no reply since.
#[derive(Default)]
pub(super) struct Outage(Mutex<Option<Instant>>);

impl Outage {
    /// Logs a failure of the port. It is an error only once a restart would be over.
    pub(super) fn note(&self, telemetry: &Telemetry, what: &'static str, cause: &dyn Display) {
        if self.is_long(Instant::now()) {
            telemetry.trouble(what, cause);
        } else if telemetry.is_news(what, saltgate_proto::outcome::Outcome::Retry).is_some() {
            tracing::info!(%cause, "{what}; it may be restarting");
        }
    }

    /// Whether the port has failed since the master's last reply.
    pub(super) fn is_on(&self) -> bool {
        self.0.lock().is_some()
    }

    /// The master has replied.
    pub(super) fn end(&self) {
        *self.0.lock() = None;
    }

    fn is_long(&self, now: Instant) -> bool {
        now - *self.0.lock().get_or_insert(now) > RESTART_TIME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_outage_is_a_fault_only_after_the_time_for_a_restart() {
        let (outage, start) = (Outage::default(), Instant::now());
        let is_long = |seconds| outage.is_long(start + Duration::from_secs(seconds));
        assert_eq!([0, 60, 61].map(is_long), [false, false, true]);
        outage.end();
        assert_eq!([100, 161].map(is_long), [false, true]);
    }
}
