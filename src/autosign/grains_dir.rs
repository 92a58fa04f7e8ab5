//! `autosign_grains_dir`: one file of admitted values for each grain.

use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::rule_file::{RuleFile, Trust, is_passing};
use crate::files::{self, Identity};
use crate::policy::grains::GrainValues;
use crate::wire::value::Map;

/// The most files in the folder.
const MAX_GRAIN_FILES: usize = 256;

type GrainFiles = Vec<(String, RuleFile<GrainValues>)>;

/// File names come from the folder and never from a minion, so no grain name can be a path.
pub(super) struct GrainsDir {
    path: PathBuf,
    trust: Trust,
    listed: Mutex<(Option<Identity>, GrainFiles)>,
}

impl GrainsDir {
    pub(super) fn new(path: PathBuf, trust: Trust) -> Self {
        Self { path, trust, listed: Mutex::default() }
    }

    /// Whether any one of the offered grains has a listed value.
    pub(super) fn admits(&self, grains: &Map<'_>) -> bool {
        let version = rustix::fs::stat(&self.path).ok().map(|stat| Identity::from(&stat));
        let mut listed = self.listed.lock();
        if listed.0 != version {
            *listed = self.list().map(|files| (version, files)).unwrap_or_else(|error| {
                tracing::error!(folder = %self.path.display(), %error, "no grain can be checked");
                (version.filter(|_| !is_passing(&error)), Vec::new())
            });
        }
        listed.1.iter().any(|(grain, file)| {
            grains
                .get(grain)
                .is_some_and(|value| file.rules().is_some_and(|rules| rules.admits(value)))
        })
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        let files =
            self.list().map_err(|error| anyhow::anyhow!("{}: {error}", self.path.display()))?;
        files.iter().try_for_each(|(_, file)| file.check())
    }

    fn list(&self) -> io::Result<GrainFiles> {
        let mut files = Vec::new();
        for entry in files::optional(self.path.read_dir())?.into_iter().flatten() {
            let entry = entry?;
            if let (Ok(grain), false) = (entry.file_name().into_string(), entry.path().is_dir()) {
                files.push((grain, RuleFile::new(entry.path(), self.trust, GrainValues::parse)));
            }
            if files.len() > MAX_GRAIN_FILES {
                return Err(io::Error::other("the folder holds more than 256 files"));
            }
        }
        Ok(files)
    }
}
