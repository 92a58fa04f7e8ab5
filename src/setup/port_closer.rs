//! Closing the master's moved port to other hosts, and keeping it closed.

use std::collections::BTreeSet;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use saltgate_stock_master::settings::paths::{self, is_set_up};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::record::Record;
use super::{BootUnit, Ports, drop_in, is_loopback};
use crate::host::firewall::{self, Changes, Rules, Table};
use crate::host::runtime::block_on;
use crate::host::socket_name::SocketName;
use crate::host::sockets::PortUse;

/// How often the master's files are read again, if the firewall does not change.
const ROUND: Duration = Duration::from_secs(5);
/// The least time between two rounds, however often the firewall changes.
const PAUSE: Duration = Duration::from_millis(250);

/// Closes one master's moved port, with a firewall table of its own.
pub struct PortCloser {
    pub(super) etc: PathBuf,
    /// Makes the names of this master's table and unit unique. `/etc/salt` has none.
    pub tag: Option<String>,
    pub table: Table,
}

impl PortCloser {
    pub fn of(etc: &Path) -> anyhow::Result<Self> {
        let etc = paths::absolute(etc)?;
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let tag = (real(&etc) != real("/etc/salt".as_ref()))
            .then(|| hex::encode(&Sha256::digest(real(&etc).as_os_str().as_bytes())[..4]));
        let suffix = tag.as_ref().map(|tag| format!("_{tag}")).unwrap_or_default();
        Ok(Self { etc, tag, table: Table(format!("saltgate_closed{suffix}")) })
    }

    /// Makes the table agree with the master's files, and gives the ports that it then closes.
    pub async fn close(&self) -> anyhow::Result<BTreeSet<u16>> {
        Ok(self.bring_up_to_date().await?.0)
    }

    /// The same, and whether that took a change.
    async fn bring_up_to_date(&self) -> anyhow::Result<(BTreeSet<u16>, bool)> {
        let rules = self.table.rules().await?;
        let closed = rules.as_ref().map(Rules::ports).unwrap_or_default();
        let wanted = self.wanted(&closed)?;
        let is_right = rules.map_or(wanted.is_empty(), |rules| {
            closed == wanted && wanted.iter().all(|port| rules.closes(*port, true))
        });
        if !is_right {
            self.table.close(&wanted).await?;
        }
        Ok((wanted, !is_right))
    }

    fn wanted(&self, closed: &BTreeSet<u16>) -> anyhow::Result<BTreeSet<u16>> {
        let ports = match Ports::read(&self.etc) {
            Ok(ports) => ports,
            // Salt starts on some files that saltgate refuses, and then obeys the drop-in.
            Err(error) => {
                let Some(record) = Record::read(&self.etc)? else { return Ok(BTreeSet::new()) };
                let moved = drop_in::moved_port(&record.drop_in).ok_or(error)?;
                let is_ours = record.firewalled_port != Some(moved);
                return Ok(closed.iter().copied().chain([moved]).filter(|_| is_ours).collect());
            }
        };
        let of_minions = ports.of_minions();
        let mut wanted = BTreeSet::from_iter(ports.to_close());
        // A master keeps its port until it is restarted, whatever its files say by now.
        if is_set_up(&self.etc) && !ports.has_own_firewall {
            for port in closed.difference(&of_minions) {
                if PortUse::of(*port)?.listeners.iter().any(|address| !address.is_loopback()) {
                    wanted.insert(*port);
                }
            }
        }
        Ok(wanted)
    }

    /// Closes the port again whenever it has been opened, as by `nft flush ruleset`.
    pub async fn keep_closed(&self) -> ! {
        let changes = Changes::subscribe().inspect_err(|error| {
            tracing::warn!(%error, "cannot follow the firewall, so it is checked each {ROUND:?}");
        });
        let (mut signs, mut reported) = (Vec::new(), None);
        loop {
            let closed = match self.bring_up_to_date().await {
                Ok((ports, changed)) => {
                    if changed {
                        let done = "set the ports that are closed to other hosts again";
                        tracing::info!(?ports, "{done}");
                    }
                    reported = None;
                    ports
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if reported.as_ref() != Some(&error) {
                        tracing::error!(error, "cannot keep the master's port closed");
                    }
                    reported = Some(error);
                    BTreeSet::new()
                }
            };
            show_signs(&mut signs, &closed);
            sleep(PAUSE).await;
            match &changes {
                Ok(changes) => _ = tokio::time::timeout(ROUND, changes.next()).await,
                Err(_) => sleep(ROUND).await,
            }
        }
    }

    /// What closes `port`, or `None` if no rule is sure to. It fails if the rules cannot be read.
    pub async fn closed_by(&self, port: u16, ipv6_too: bool) -> anyhow::Result<Option<String>> {
        match self.table.rules().await {
            Ok(Some(rules)) if rules.closes(port, ipv6_too) => Ok(Some(self.table.to_string())),
            Ok(_) => {
                let is_closed = firewall::all_rules().await?.closes(port, ipv6_too);
                Ok(is_closed.then(|| "a rule of your own".into()))
            }
            Err(_) if has_sign(port) => Ok(Some("`saltgate close-port --keep`".into())),
            Err(error) => Err(error),
        }
    }
}

/// Only root can read the rules, so this socket tells other users that `port` is kept closed.
fn sign(port: u16) -> SocketName {
    SocketName::new("closed", port)
}

/// Serves a sign for each `closed` port. A name that another process has is tried in each round.
fn show_signs(signs: &mut Vec<(u16, tokio::task::JoinHandle<()>)>, closed: &BTreeSet<u16>) {
    signs.extract_if(.., |(port, _)| !closed.contains(port)).for_each(|(_, task)| task.abort());
    signs.extend(closed.iter().filter_map(|&port| Some((port, sign(port).serve(Vec::new).ok()?))));
}

/// Anyone can take the name, so only root's sign counts.
fn has_sign(port: u16) -> bool {
    sign(port).connect().is_ok_and(|(_, owner)| owner.is_root())
}

/// The last step of a plan: closing the moved port, or opening it again.
pub(super) struct FirewallStep {
    closer: PortCloser,
    pub unit: Option<BootUnit>,
    /// Without one, the table and the unit are removed.
    port: Option<u16>,
}

impl FirewallStep {
    /// The step that leads to the ports as they are `after` the plan, or `None` if there is
    /// nothing to do. Call it while the files are unchanged.
    pub(super) fn plan(etc: &Path, after: Option<&Ports>) -> anyhow::Result<Option<Self>> {
        let (closer, port) = (PortCloser::of(etc)?, after.and_then(Ports::to_close));
        let unit = BootUnit::of(&closer);
        let rules = || block_on(closer.table.rules());
        let is_needed = if let Some(port) = port {
            !rules().is_ok_and(|rules| rules.is_some_and(|rules| rules.closes(port, true)))
                || unit.as_ref().is_some_and(|unit| !unit.is_up_to_date())
        } else if after.is_some_and(|it| it.moved_to.is_some() && !it.has_own_firewall) {
            // The master is on loopback, but perhaps only from its next start.
            false
        } else {
            let before = Ports::read(etc);
            let was_closed = before.as_ref().is_ok_and(|it| it.to_close().is_some());
            let is_local = before.is_ok_and(|it| is_loopback(&it.own.interface));
            unit.as_ref().is_some_and(|unit| unit.path().exists())
                || !is_local && rules().map_or(was_closed, |rules| rules.is_some())
        };
        Ok(is_needed.then_some(Self { closer, unit, port }))
    }

    pub(super) fn apply(&self) -> anyhow::Result<()> {
        let table = &self.closer.table;
        let Some(port) = self.port else {
            let removed = self.unit.iter().try_for_each(BootUnit::remove);
            return removed.and_then(|()| block_on(table.close(&BTreeSet::new()))).with_context(
                || format!("the moved port may still be closed; as root, run `nft delete {table}`"),
            );
        };
        block_on(self.closer.close()).with_context(|| {
            format!(
                "port {port} is NOT closed to other hosts, so they can bypass saltgate, and \
                 `saltgate doctor` fails until it is. If a firewall of yours closes it, say so \
                 with `--firewall own`. The cause"
            )
        })?;
        let installed = self.unit.iter().try_for_each(BootUnit::install);
        installed
            .with_context(|| format!("after a reboot, port {port} is open until saltgate starts"))
    }
}

impl fmt::Display for FirewallStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (table, unit) = (&self.closer.table, self.unit.as_ref().map(BootUnit::path));
        match self.port {
            Some(port) => {
                writeln!(f, "  close  port {port} to other hosts, with the nftables {table}")?;
                let what = "and enable it, to keep that port closed";
                unit.iter().try_for_each(|unit| writeln!(f, "  write  {} {what}", unit.display()))
            }
            None => {
                let mut unit = unit.iter().filter(|unit| unit.exists());
                unit.try_for_each(|unit| writeln!(f, "  remove {}", unit.display()))?;
                writeln!(f, "  remove the nftables {table}, which closes the moved port")
            }
        }
    }
}
