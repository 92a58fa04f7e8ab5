//! Tells the history when a minion's silence means nothing: while the master is away, and while
//! minions reach it directly.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Relay;
use crate::outcome::Outcome;
use crate::sockets::PortUse;

const PAUSE: Duration = Duration::from_secs(1);
/// A master that hangs, or a host that loses power, closes no connection. So it is dialled again.
const RECHECK: Duration = Duration::from_secs(30);

impl Relay {
    /// Holds one idle connection to the master, if a history is kept, until this future is dropped.
    /// A master that `signs_in` minions by itself is on this host, and they can go round saltgate.
    pub async fn watch_master(self: Arc<Self>, signs_in: bool) {
        let Some(sightings) = self.journal.sightings.get() else { return };
        loop {
            let target = Arc::clone(&self.target.lock());
            let port = target.address.port();
            let mut connection = async { self.dial(target).await?.if_it_lasts().await }.await;
            sightings.set_blind(connection.is_err() || (signs_in && self.is_bypassed(port).await));
            let closed = async {
                if let Ok(connection) = &mut connection {
                    let _ = timeout(RECHECK, connection.idle()).await;
                }
            };
            tokio::join!(closed, sleep(PAUSE));
        }
    }

    /// Whether another host is connected to the master's own port.
    async fn is_bypassed(&self, port: u16) -> bool {
        let usage = tokio::task::spawn_blocking(move || PortUse::of(port)).await;
        // A second listener is saltgate, at another address. Its minions would be counted too.
        let usage = usage.ok().and_then(Result::ok).filter(|usage| usage.listeners.len() == 1);
        let Some((count, address)) = usage.and_then(|usage| usage.strangers) else { return false };
        if self.journal.is_news("bypassed", Outcome::Passed).is_some() {
            tracing::info!(count, %address, "hosts reach the master directly, so prune does not count this time");
        }
        true
    }
}
