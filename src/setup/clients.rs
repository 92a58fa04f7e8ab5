//! Salt's services that read the master's port once, when they start.

use std::fmt;
use std::path::Path;

use anyhow::Context;

use super::boot_unit::systemctl;
use super::{BootUnit, PortCloser};

const UNITS: [&str; 2] = ["salt-api.service", "salt-syndic.service"];

/// Those that are running, and so must be restarted when the port changes.
#[derive(Default)]
pub struct Clients(Vec<&'static str>);

impl Clients {
    /// Salt's units are for the master in `/etc/salt`, so any other has none.
    pub fn running(etc: &Path) -> anyhow::Result<Self> {
        let closer = PortCloser::of(etc)?;
        let has_units = closer.tag.is_none() && BootUnit::of(&closer).is_some();
        let is_running = |unit: &&str| has_units && systemctl(&["is-active", unit]).is_ok();
        Ok(Self(UNITS.into_iter().filter(is_running).collect()))
    }

    pub fn restart(&self) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|unit| {
            systemctl(&["try-restart", unit]).with_context(|| format!("restart {unit} yourself"))
        })
    }
}

impl fmt::Display for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|unit| writeln!(f, "  restart {unit}, which has the old port"))
    }
}
