//! The settings of saltgate as a library, inside a host program.

use anyhow::bail;

use super::{Config, Limits, parse};

/// Settings for work that a host program does itself.
const DAEMONS_OWN: [&str; 12] = [
    "state_dir",
    "listen",
    "metrics_listen",
    "io_threads",
    "log",
    "history",
    "hook",
    "salt_config",
    "mode",
    "relay",
    "upstream",
    "upstream_transport",
];

impl Config {
    /// Reads the text of a settings file, with the defaults that suit a master.
    pub fn for_host(text: &str) -> anyhow::Result<Self> {
        let mut config = parse::parse(text)?;
        if let Some(setting) = DAEMONS_OWN.into_iter().find(|name| parse::names(text, name)) {
            bail!("{setting}: only the daemon has this setting; remove it");
        }
        // The host needs a descriptor for each minion too, on its publish port.
        let unlimited = Limits { connections: usize::MAX, ..Limits::default() };
        let descriptors = Self { limits: unlimited, ..Self::default() }.port().connections;
        let limits = &mut config.limits;
        limits.connections = limits.connections.min(descriptors.div_ceil(2));
        // Requests and replies carry files, pillar and job returns.
        let buffered = *limits.buffered_bytes.get_or_insert(1 << 30);
        limits.message_bytes.get_or_insert(buffered.min(512 << 20));
        Ok(config)
    }
}
