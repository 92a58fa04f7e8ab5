//! The files that accept or reject a minion without an operator.

mod foreign;
mod grains_dir;
mod leftovers;
mod record;
mod rule_file;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::RuleFiles;
use saltgate_proto::policy::patterns::Patterns;
use saltgate_proto::wire::value::Map;

use grains_dir::GrainsDir;
use leftovers::is_leftover;
pub use record::RULE_FILES;
use record::Record;
use rule_file::{Effort, RuleFile, Trust};

use crate::state::{AUTOSIGN_STUBS, Disk, Folder, StoreError};
use crate::store::Change;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// A SHA-256 of the rules in a file or a folder.
pub type RulesDigest = [u8; 32];

/// Salt's settings for automatic decisions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AutosignSettings {
    pub auto_accept: bool,
    pub autosign_file: Option<PathBuf>,
    pub autoreject_file: Option<PathBuf>,
    pub grains_dir: Option<PathBuf>,
    /// How long a file in `minions_autosign` is good for.
    pub stub_lifetime: Option<Duration>,
    /// Believe rule files that their group can write.
    pub group_writable: bool,
    /// The files belong to the master behind this node, which can apply rules that saltgate cannot.
    pub are_salts_files: bool,
}

/// The rules, kept in step with their files.
pub struct Autosign {
    auto_accept: bool,
    files: Arc<Files>,
    stub_lifetime: Option<Duration>,
    /// Whether a caller reads a large file that has changed, or leaves that to the watcher.
    effort: Effort,
    /// Dropping it ends the watcher without waiting for it, since a sign-in may be the last holder.
    _watcher: Option<SyncSender<()>>,
}

struct Files {
    accept: Option<RuleFile<Patterns>>,
    reject: Option<RuleFile<Patterns>>,
    grains: Option<GrainsDir>,
    record: Arc<Record>,
}

/// A file in `minions_autosign`, which admits its id once.
pub struct Stub {
    path: String,
    /// Whether it is young enough to count.
    pub valid: bool,
    /// In microseconds since 1970.
    pub made: i64,
}

impl Files {
    /// Reads the files that have changed, and records that there is an autoreject file. It blocks.
    fn catch_up(&self) {
        self.reject.iter().for_each(|file| drop(file.read(Effort::Full)));
        self.record.save();
        self.accept.iter().for_each(|file| drop(file.read(Effort::Full)));
        self.grains.iter().for_each(GrainsDir::catch_up);
    }
}

impl Autosign {
    /// For a command: each call reads the files that it needs, and nothing is written.
    ///
    /// Files of the user `key_owner` are believed, besides root's and ours.
    pub fn new(settings: &AutosignSettings, key_owner: u32, state_dir: &Path) -> Self {
        let strict = Trust { group_writable: settings.group_writable, owner: Some(key_owner) };
        // Salt does not ask who owns a file, and tools such as Foreman write theirs as another user.
        let trust = Trust { owner: strict.owner.filter(|_| !settings.are_salts_files), ..strict };
        let parse =
            if settings.are_salts_files { Patterns::parse_masters } else { Patterns::parse };
        let record = Arc::new(Record::read(state_dir));
        let patterns = |path| RuleFile::new(path, trust, parse);
        let recorded = |path| RuleFile::new(path, strict, parse).recorded_in(Arc::clone(&record));
        let files = Files {
            accept: settings.autosign_file.clone().map(patterns),
            reject: settings.autoreject_file.clone().map(recorded),
            grains: settings.grains_dir.clone().map(|path| GrainsDir::new(path, trust)),
            record,
        };
        Self {
            auto_accept: settings.auto_accept,
            files: files.into(),
            stub_lifetime: settings.stub_lifetime,
            effort: Effort::Full,
            _watcher: None,
        }
    }

    /// For a running node: reads the files now, which blocks, and from then on follows them on a thread.
    pub fn watch(settings: &AutosignSettings, key_owner: u32, state_dir: &Path) -> Self {
        let this = Self::new(settings, key_owner, state_dir);
        let files = Arc::clone(&this.files);
        if files.reject.is_none() {
            files.record.forget();
        }
        if files.accept.is_none() && files.reject.is_none() && files.grains.is_none() {
            return this;
        }
        files.catch_up();
        let (alive, ended) = sync_channel(0);
        // The watcher, so that no sign-in waits for a large file.
        let started = std::thread::Builder::new().name("rule-files".into()).spawn(move || {
            while ended.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                files.catch_up();
            }
        });
        if let Err(error) = started {
            tracing::error!(%error, "no thread follows the rule files; reload after each edit");
        }
        Self { effort: Effort::Slight, _watcher: Some(alive), ..this }
    }

    /// Names the first rule file that cannot be used.
    pub fn check(&self) -> anyhow::Result<()> {
        self.faults().into_iter().next().map_or(Ok(()), |fault| Err(anyhow::Error::msg(fault)))
    }

    /// Why rule files cannot be used now, each with its remedy. Being compiled is no fault.
    pub fn faults(&self) -> Vec<String> {
        let Files { accept, reject, grains, .. } = &*self.files;
        let files = accept.iter().chain(reject).filter_map(|file| file.read(self.effort).fault());
        let of_grains = grains.iter().flat_map(|grains| grains.faults(self.effort));
        files.chain(of_grains).chain(self.unsafe_foreign_lines()).collect()
    }

    /// Each setting that names rules, with their digest unless they cannot be used just now.
    ///
    /// It costs a `stat` for each file. A file that may be missing, and is, counts as empty.
    pub fn digests(&self) -> Vec<(&'static str, Option<RulesDigest>)> {
        let of_file = |file: &RuleFile<Patterns>| file.read(self.effort).digest();
        let all = [
            ("autosign_file", self.files.accept.as_ref().map(of_file)),
            ("autoreject_file", self.files.reject.as_ref().map(of_file)),
            ("autosign_grains_dir", self.files.grains.as_ref().map(|it| it.digest(self.effort))),
        ];
        all.into_iter().filter_map(|(setting, digest)| Some((setting, digest?))).collect()
    }

    pub fn grains_admit(&self, offered: &Map<'_>) -> bool {
        self.files.grains.as_ref().is_some_and(|grains| grains.admits(offered, self.effort))
    }

    pub fn stub(&self, disk: &Disk, id: &MinionId) -> Result<Option<Stub>, StoreError> {
        let path = Stub::path(id);
        Ok(disk.stat_file(&path)?.filter(|_| !is_leftover(id.as_str())).map(|file| {
            let (age, made) = (file.age(), file.modified / 1000);
            Stub { path, made, valid: self.stub_lifetime.is_none_or(|lifetime| age <= lifetime) }
        }))
    }
}

impl RuleFiles for Autosign {
    fn rejects(&self, id: &MinionId) -> Option<bool> {
        let Some(file) = &self.files.reject else { return Some(false) };
        let reading = file.read(self.effort);
        let rules = reading.rules()?;
        rules.matches(id.as_str()).filter(|&matches| matches || rules.foreign_line.is_none())
    }

    fn admits(&self, id: &MinionId) -> bool {
        let reading = self.files.accept.as_ref().map(|file| file.read(self.effort));
        reading.is_some_and(|it| it.rules().is_some_and(|rules| rules.admits(id.as_str())))
    }
}

impl Stub {
    fn path(id: &MinionId) -> String {
        [AUTOSIGN_STUBS, id.as_str()].join("/")
    }

    /// Spends the stub of an id that `change` has accepted. Its sign-in may have timed out by then.
    pub fn spend_after(change: &Change, disk: &Disk) -> Result<(), StoreError> {
        let path = Self::path(&change.id);
        if change.action.target() != Some(Folder::Accepted) || disk.stat_file(&path)?.is_none() {
            return Ok(());
        }
        Self { path, valid: true, made: 0 }.spend(disk)
    }

    /// Removes the file, so that it cannot admit the id again after a later deletion.
    pub fn spend(self, disk: &Disk) -> Result<(), StoreError> {
        disk.remove(&self.path).or_else(|error| error.unless(std::io::ErrorKind::NotFound))
    }
}

#[cfg(test)]
mod tests;
