//! The files that accept or reject a minion without an operator.

mod grains_dir;
mod rule_file;

use std::path::PathBuf;
use std::time::Duration;

use grains_dir::GrainsDir;
use rule_file::{RuleFile, Trust};

use crate::id::MinionId;
use crate::policy::Rule;
use crate::policy::patterns::Patterns;
use crate::store::{AUTOSIGN_STUBS, Change, Disk, Folder, StoreError};
use crate::wire::value::Map;

/// Salt's settings for automatic decisions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AutosignSettings {
    /// Accept every new key.
    pub auto_accept: bool,
    /// Patterns of ids to accept.
    pub autosign_file: Option<PathBuf>,
    /// Patterns of ids to reject.
    pub autoreject_file: Option<PathBuf>,
    /// Grain values to accept.
    pub grains_dir: Option<PathBuf>,
    /// How long a file in `minions_autosign` is good for.
    pub stub_lifetime: Option<Duration>,
    /// Believe rule files that their group can write.
    pub group_writable: bool,
}

/// The rules, kept in step with their files.
pub struct Autosign {
    auto_accept: bool,
    accept: Option<RuleFile<Patterns>>,
    reject: Option<RuleFile<Patterns>>,
    grains: Option<GrainsDir>,
    stub_lifetime: Option<Duration>,
}

/// A file in `minions_autosign`, which admits its id once.
pub struct Stub {
    path: String,
    /// Whether it is young enough to count.
    pub valid: bool,
}

impl Autosign {
    /// Reads nothing yet. Files of the user `state_owner` are believed, besides root's and ours.
    pub fn new(settings: &AutosignSettings, state_owner: u32) -> Self {
        let trust = Trust { group_writable: settings.group_writable, state_owner };
        let patterns = |path| RuleFile::new(path, trust, Patterns::parse);
        Self {
            auto_accept: settings.auto_accept,
            accept: settings.autosign_file.clone().map(patterns),
            reject: settings.autoreject_file.clone().map(patterns),
            grains: settings.grains_dir.clone().map(|path| GrainsDir::new(path, trust)),
            stub_lifetime: settings.stub_lifetime,
        }
    }

    /// Names the first rule file that is there and cannot be used.
    pub fn check(&self) -> anyhow::Result<()> {
        self.accept.iter().chain(&self.reject).try_for_each(RuleFile::check)?;
        self.grains.iter().try_for_each(GrainsDir::check)
    }

    /// Whether the autoreject file gives a sure answer for `id`.
    pub fn can_screen(&self, id: &MinionId) -> bool {
        self.reject
            .as_ref()
            .is_none_or(|file| file.rules().and_then(|rules| rules.matches(id.as_str())).is_some())
    }

    /// Whether one of the offered grains admits the minion.
    pub fn grains_admit(&self, offered: &Map<'_>) -> bool {
        self.grains.as_ref().is_some_and(|grains| grains.admits(offered))
    }

    /// The id's stub, if it has one.
    pub fn stub(&self, disk: &Disk, id: &MinionId) -> Result<Option<Stub>, StoreError> {
        let path = Stub::path(id);
        Ok(disk.stat_file(&path)?.map(|file| {
            let age = file.age();
            Stub { path, valid: self.stub_lifetime.is_none_or(|lifetime| age <= lifetime) }
        }))
    }

    /// What the rules say of `id`. It is `vouched` for if a stub or a grain admits it.
    pub fn rule(&self, id: &MinionId, vouched: bool) -> Rule {
        let matches = |file: &Option<RuleFile<Patterns>>| match file {
            Some(file) => file.rules()?.matches(id.as_str()),
            None => Some(false),
        };
        match matches(&self.reject) {
            Some(true) => Rule::Reject,
            // Without a sure answer on whom to keep out, nobody is let in.
            None => Rule::Hold,
            _ if self.auto_accept || vouched || matches(&self.accept) == Some(true) => Rule::Accept,
            _ => Rule::Hold,
        }
    }
}

impl Stub {
    fn path(id: &MinionId) -> String {
        [AUTOSIGN_STUBS, id.as_str()].join("/")
    }

    /// Spends the stub of an id that `change` has accepted. Its sign-in may not live to do that.
    pub fn spend_after(change: &Change, disk: &Disk) -> Result<(), StoreError> {
        let path = Self::path(&change.id);
        if change.action.target() != Some(Folder::Accepted) || disk.stat_file(&path)?.is_none() {
            return Ok(());
        }
        Self { path, valid: true }.spend(disk)
    }

    /// Removes the file, so that it cannot admit the id again after a later deletion.
    pub fn spend(self, disk: &Disk) -> Result<(), StoreError> {
        match disk.remove(&self.path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
