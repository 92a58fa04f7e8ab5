//! The last step of a plan: closing the moved port, or opening it again.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use anyhow::Context;

use super::{BootUnit, PortCloser, Ports, is_loopback};
use crate::host::runtime::block_on;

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
                "port {port} is NOT closed to other hosts, so they can go round saltgate, and \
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
