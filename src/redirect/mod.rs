//! Sends minions' connections to saltgate instead of the master, on a lease.
//!
//! The kernel ends the lease, so minions fall back to the master whichever process dies. Where the
//! master would then accept keys that saltgate stops, the port is held closed instead.

mod connections;
mod lease;
mod plan;
mod renewer;
mod settings;

use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use saltgate_proto::subnet::Subnet;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use lease::{Lease, LeaseState, is_left_closed, is_running};
pub use plan::RedirectPlan;
use renewer::Renewer;
pub use settings::{Addresses, SettingsFiles};

use crate::host::firewall::{Changes, nft};
use crate::host::runtime::block_on;

const RENEWAL: Duration = Duration::from_secs(1);
/// The least time between two rounds, however often the firewall changes.
const PAUSE: Duration = Duration::from_millis(250);
/// The wait for the kernel's notices of a round's own changes, which are then ignored.
const ECHO: Duration = Duration::from_millis(10);

/// What the settings files say should become of the redirect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// Without a lease, minions go to the master.
    FallBack,
    /// Without a lease, the port is closed.
    Close,
    /// The master has left the port, or saltgate's set-up was taken back.
    Over,
}

/// Installs the table and renews its leases until `stop`. `ready` is called once it is installed.
///
/// A daemon that answers says whether the port is closed without a lease. The settings `files`
/// decide that at the start, and when they change while no daemon answers. They may also change the
/// plan.
pub async fn hold(
    plan: RedirectPlan,
    mut files: Option<watch::Receiver<(Terms, RedirectPlan)>>,
    ready: impl FnOnce(),
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let _claim = lease::claim(plan.port)?;
    let mut known = files.as_ref().map(|files| files.borrow().0);
    let closes = match known {
        Some(terms) => terms == Terms::Close,
        None => lease::rules(plan.port).await?.rejects(),
    };
    let mut planned = plan.clone();
    let mut renewer = Renewer::install(plan, closes).await?;
    let shown = lease::show(renewer.lease());
    ready();
    let (mut stop, changes) = (pin!(stop), Changes::subscribe().ok());
    loop {
        if let Some(files) = &mut files {
            // The table stays, so a closed port stays closed until the next start.
            files.has_changed().context("cannot follow the settings; start the redirect again")?;
            let (terms, plan) = files.borrow_and_update().clone();
            if terms == Terms::Over {
                tracing::info!("the master has left the port, or salt-setup was undone");
                return renewer.remove().await;
            }
            if known.replace(terms) != Some(terms) {
                renewer.news = Some(terms == Terms::Close);
            }
            if plan != planned {
                planned = plan.clone();
                renewer.change_to(plan).await?;
            }
        }
        renewer.round().await;
        shown.send_replace(renewer.lease());
        // Only between rounds, so that no script is still running when the table is removed.
        tokio::select! {
            biased;
            () = &mut stop => return renewer.finish().await,
            () = rest(changes.as_ref().filter(|_| renewer.closes)) => {}
        }
    }
}

/// Waits for the next round. A change to the firewall ends the wait early, because a reload may
/// have opened a closed port.
async fn rest(changes: Option<&Changes>) {
    let Some(changes) = changes else { return sleep(RENEWAL).await };
    _ = timeout(ECHO, changes.next()).await;
    tokio::join!(sleep(PAUSE), async { _ = timeout(RENEWAL, changes.next()).await });
}

/// Closes `port` to `subnets` for good, for when no redirect can be planned. It blocks.
fn close(port: u16, subnets: &[Subnet]) -> anyhow::Result<()> {
    let _claim = lease::claim(port)?;
    let script = RedirectPlan::closing(port, subnets)?.install(true);
    block_on(async { nft::run(&script).await.context("cannot close the port") })
}

/// Opens `port` if a stopped redirect holds it closed, for when it needs none any more. It blocks.
pub fn release(port: u16) -> anyhow::Result<()> {
    if !is_running(port) && is_left_closed(port) { block_on(remove(port)) } else { Ok(()) }
}

/// Removes the table that a stopped redirect of `port` has left, and so opens the port.
pub async fn remove(port: u16) -> anyhow::Result<()> {
    let _claim = lease::claim(port)?;
    nft::run(&plan::table(port).removal()).await.context("cannot remove the redirect's table")
}
