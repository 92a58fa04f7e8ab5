//! Sends some subnets' connections to saltgate instead of the master, on a lease.
//!
//! The kernel ends the lease, so minions fall back to the master whichever process dies.

mod plan;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::{MissedTickBehavior, interval, timeout};

pub use plan::Plan;
use plan::{LEASE_SECONDS, Route};

use crate::firewall::{Table, nft};
use crate::transport::probe::{self, Reach};

const RENEWAL: Duration = Duration::from_secs(1);
/// Short enough that one family's silence cannot cost the other its lease.
const PROBE_DEADLINE: Duration = Duration::from_secs(2);

/// Installs the table, renews its leases until `stop`, and removes it.
pub async fn hold(plan: &Plan, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let _claim = claim(plan.port)?;
    nft::run(&plan.install()).await?;
    tracing::info!(table = plan.table(), lease_seconds = LEASE_SECONDS, "installed");
    let (mut stop, mut ticks) = (pin!(stop), interval(RENEWAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut reported = vec![None; plan.routes.len()];
    loop {
        // Only between rounds, so that no script is still running when the table is removed.
        tokio::select! {
            biased;
            () = &mut stop => break,
            _ = ticks.tick() => {}
        }
        for (route, reported) in plan.routes.iter().zip(&mut reported) {
            let state = renew(plan, route).await.map_err(|error| format!("{error:#}"));
            match &state {
                _ if reported.as_ref() == Some(&state) => {}
                Ok(()) => tracing::info!(port = plan.port, to = %route.to, "redirecting"),
                Err(reason) => {
                    tracing::warn!(to = %route.to, reason, "no lease; minions go to the master");
                }
            }
            *reported = Some(state);
        }
    }
    nft::run(&plan.remove()).await.context("cannot remove the table; its lease will run out")?;
    tracing::info!(table = plan.table(), "removed");
    Ok(())
}

async fn renew(plan: &Plan, route: &Route) -> anyhow::Result<()> {
    let answer = timeout(PROBE_DEADLINE, probe::ask(route.to)).await;
    let reach = answer.context("saltgate does not answer")?.context("cannot probe saltgate")?;
    ensure!(
        reach == Reach::Everywhere || !route.to.ip().is_loopback(),
        "saltgate listens on loopback, where no minion can be sent"
    );
    if nft::run(&plan.renew(route)).await.is_ok() {
        return Ok(());
    }
    // Reloading a firewall often flushes every table.
    nft::run(&(plan.install() + &plan.renew(route))).await?;
    tracing::info!(table = plan.table(), "installed again");
    Ok(())
}

/// Whether `saltgate redirect` is running for `port`.
pub fn is_running(port: u16) -> bool {
    claim_name(port).and_then(|name| UnixDatagram::unbound()?.connect_addr(&name)).is_ok()
}

/// Whether the kernel redirects `port` now. Only root can tell.
pub async fn has_lease(port: u16) -> anyhow::Result<bool> {
    let rules = Table::named(plan::table_name(port)).rules().await?;
    Ok(rules.is_some_and(|rules| rules.has_elements()))
}

fn claim_name(port: u16) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("saltgate-redirect-{port}"))
}

/// Keeps two commands from sharing a table. Like the table, the name belongs to the network
/// namespace, and unlike a file it goes when the process does.
fn claim(port: u16) -> anyhow::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&claim_name(port)?)
        .with_context(|| format!("cannot claim port {port}; stop the other `saltgate redirect`"))
}
