//! What earlier runs made, so that it can be taken back without reading the master's settings.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_stock_master::settings::paths::RECORD_FILE;
use serde::{Deserialize, Serialize};

pub(super) const RECORD_VERSION: u32 = 2;

/// On disk, paths within the settings folder are relative, so a copy never undoes its original.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u32,
    pub drop_in: PathBuf,
    /// Parents come before their children.
    pub folders: Vec<PathBuf>,
    /// The moved port, if the operator's own firewall closes it. Version 1 lacks this.
    #[serde(default)]
    pub firewalled_port: Option<u16>,
}

impl Record {
    pub(super) fn read(etc: &Path) -> anyhow::Result<Option<Self>> {
        let path = etc.join(RECORD_FILE);
        let read = || -> anyhow::Result<_> {
            let Some(file) = files::optional(files::read(&path, 1 << 20))? else { return Ok(None) };
            let stored: Self = serde_json::from_slice(&file.bytes)?;
            ensure!((1..=RECORD_VERSION).contains(&stored.version), "it is from a newer saltgate");
            Ok(Some(stored.map(|path| etc.join(path))))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn text(&self, etc: &Path) -> anyhow::Result<String> {
        let stored = self.map(|path| path.strip_prefix(etc).unwrap_or(path).into());
        Ok(serde_json::to_string_pretty(&stored)? + "\n")
    }

    fn map(&self, convert: impl Fn(&Path) -> PathBuf) -> Self {
        let folders = self.folders.iter().map(|folder| convert(folder)).collect();
        Self { drop_in: convert(&self.drop_in), folders, ..*self }
    }
}
