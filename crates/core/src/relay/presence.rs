//! Tells the history when a minion's silence means nothing: while the master is away, and while
//! minions reach it directly.

use std::sync::Arc;
use std::time::Duration;

use saltgate_proto::outcome::Outcome;
use tokio::time::{sleep, timeout};

use super::Relay;

const PAUSE: Duration = Duration::from_secs(1);
/// A master that hangs, or a host that loses power, closes no connection. So it is dialled again.
const RECHECK: Duration = Duration::from_secs(30);

/// How many other hosts are connected to a port of this one, and one of them. It blocks.
pub type Strangers = fn(u16) -> Option<(usize, std::net::IpAddr)>;

impl Relay {
    /// Holds one idle connection to the master, if a history is kept, until this future is dropped.
    /// Minions can go round saltgate to a master that signs them in itself: `strangers` finds those.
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
