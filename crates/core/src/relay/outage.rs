//! While the master is away. For the log, it tells an ordinary restart from a fault. It tells the
//! history that a minion's silence means nothing then, or while minions reach the master directly.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use saltgate_proto::outcome::Outcome;
use tokio::time::{Instant, sleep, timeout};

use super::Relay;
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
        } else if telemetry.is_news(what, Outcome::Retry).is_some() {
            tracing::info!(%cause, "{what}; it may be restarting");
        }
    }

    /// Whether the port has failed since the master's last reply.
    pub(super) fn is_on(&self) -> bool {
        self.0.lock().is_some()
    }

    pub(super) fn end(&self) {
        *self.0.lock() = None;
    }

    fn is_long(&self, now: Instant) -> bool {
        now - *self.0.lock().get_or_insert(now) > RESTART_TIME
    }
}

const PAUSE: Duration = Duration::from_secs(1);
/// A master that hangs, or a host that loses power, closes no connection. So it is dialled again.
const RECHECK: Duration = Duration::from_secs(30);

/// How many other hosts are connected to a port of this one, and one of them. It blocks.
pub type Strangers = fn(u16) -> Option<(usize, std::net::IpAddr)>;

impl Relay {
    /// Holds one idle connection to the master, if a history is kept, until this future is dropped.
    /// Minions can bypass saltgate to a master that signs them in itself: `strangers` finds those.
    pub async fn watch_master(self: Arc<Self>, strangers: Option<Strangers>) {
        let Some(sightings) = self.telemetry.sightings.get() else { return };
        loop {
            let target = Arc::clone(&self.target.lock());
            let port = target.address.port();
            let mut connection = async { self.dial(target).await?.if_it_lasts().await }.await;
            sightings.set_blind(connection.is_err() || self.is_bypassed(strangers, port).await);
            let closed = async {
                if let Ok(connection) = &mut connection {
                    let _ = timeout(RECHECK, connection.idle()).await;
                }
            };
            tokio::join!(closed, sleep(PAUSE));
        }
    }

    /// Whether another host is connected to the master's own port.
    async fn is_bypassed(&self, strangers: Option<Strangers>, port: u16) -> bool {
        let Some(strangers) = strangers else { return false };
        let found = tokio::task::spawn_blocking(move || strangers(port)).await;
        let Ok(Some((count, address))) = found else { return false };
        if self.telemetry.is_news("bypassed", Outcome::Passed).is_some() {
            tracing::info!(count, %address, "hosts reach the master directly, so prune does not count this time");
        }
        true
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
