//! Finds damage in a state folder and its database and, when asked, sets it aside. A daemon may be
//! running.

mod database;
mod keys;
mod master;
mod quarantine;

use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use saltgate_core::audit::{Actor, AuditEvent};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{self, MASTER, MasterKeySettings};
use saltgate_core::secrets::saved::SavedPair;
use saltgate_core::state::{
    AUDIT, Disk, FORMAT_FILE, Folder, KEYS, Placeholder, REVOKED, STAGING, TOKENS,
    UNFINISHED_IMPORT,
};
use saltgate_core::store::{KeyCount, Store};
use saltgate_core::tokens::ListedToken;
use saltgate_postgres::InDatabase;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::{Escaped, shell_path};

pub use master::add_stock_master;
use quarantine::Quarantine;

use super::state_files::is_saltgates;
use crate::history::HISTORY;

/// Something worth telling about one path.
#[derive(Debug)]
pub struct Finding {
    /// Within the state folder, or a table of the database and a row in it.
    pub path: PathBuf,
    pub what: String,
    pub verdict: Verdict,
}

/// What comes of a finding.
#[derive(Debug)]
pub enum Verdict {
    /// It is no damage.
    Harmless,
    /// Damage that a repair would set aside.
    Repairable,
    /// Damage that only the operator can fix, in this way.
    Manual(String),
    /// Damage that is now at this path.
    SetAside(PathBuf),
}

impl Verdict {
    /// What the operator has to do, if the damage is still there.
    pub fn remedy(&self) -> Option<&str> {
        match self {
            Self::Repairable => Some("`saltgate fsck --repair` sets it aside"),
            Self::Manual(remedy) => Some(remedy),
            Self::Harmless | Self::SetAside(_) => None,
        }
    }

    /// `outcome` is there if a repair was tried.
    fn of_repair(outcome: Option<anyhow::Result<PathBuf>>) -> Self {
        match outcome {
            None => Self::Repairable,
            Some(Ok(kept_at)) => Self::SetAside(kept_at),
            Some(Err(error)) => Self::Manual(format!("the repair failed ({error:#}); fix that")),
        }
    }
}

/// What a key's file or row holds.
enum Content {
    Key,
    Placeholder,
    Unusable(String),
}

impl Content {
    fn of(text: &[u8]) -> Self {
        match PublicKey::from_pem(text) {
            Ok(_) => Self::Key,
            Err(_) if Placeholder::of(text).is_some() => Self::Placeholder,
            Err(error) => Self::Unusable(error.to_string()),
        }
    }
}

#[derive(Debug, Default)]
pub struct Report {
    /// In the order of the walk.
    pub findings: Vec<Finding>,
    /// How many files are sound keys.
    pub keys: usize,
    /// The ids that a placeholder holds.
    pub reserved: Vec<MinionId>,
}

/// Walks the whole state folder, and any database. The master's files are only ever read.
pub fn check(store: &Store, settings: &MasterKeySettings, repair: bool) -> Report {
    let quarantine = repair.then(|| Quarantine::new(store.disk()));
    let user = Actor::this_user("saltgate fsck");
    let mut check = Check { store, user, quarantine, report: Report::default() };
    let disk = store.disk();
    let master = if store.is_shared() && matches!(disk.stat(FORMAT_FILE), Ok(None)) {
        check.add(disk.path(), "no node has served this folder; left alone", Verdict::Harmless);
        SavedPair::in_folder(MASTER, disk.path(), settings).ok().flatten()
    } else {
        check.each_in(Path::new(""), Check::top_level_entry);
        check.master_files(settings)
    };
    if let Some(database) = store.database() {
        check.database(database, master.as_ref().map(|pair| &pair.key));
    }
    check.report
}

fn repair_event(path: &Path, problem: &str, kept_at: &Path) -> AuditEvent {
    let [path, kept_at] = [path, kept_at].map(|path| Escaped::path(path).to_string());
    AuditEvent::Repair { path, problem: problem.into(), kept_at }
}

struct Check<'a> {
    store: &'a Store,
    user: Actor,
    /// `None` unless this is a repair.
    quarantine: Option<Quarantine<'a>>,
    report: Report,
}

impl Check<'_> {
    fn top_level_entry(&mut self, path: &Path, entry: &Metadata) -> anyhow::Result<()> {
        match path.to_str().unwrap_or_default() {
            KEYS if self.store.is_shared() => return self.hidden_keys(path),
            KEYS => self.folder(path, entry, Self::shard),
            name @ (AUDIT | HISTORY | REVOKED | TOKENS) => {
                self.folder(path, entry, |check, path, entry| {
                    check.owner(path, entry);
                    Ok(())
                });
                if name == TOKENS && !self.store.is_shared() {
                    return self.tokens(path);
                }
            }
            STAGING => self.folder(path, entry, Self::staged_file),
            UNFINISHED_IMPORT => self.manual(
                path,
                "an import was cut short, and the daemon will not start",
                "run `saltgate import` again",
            ),
            name if is_saltgates(name) => self.owner(path, entry),
            name if master_files::FILES.contains(&name) || entry.file_type().is_socket() => {}
            // It may be a certificate or a rule file that the daemon needs.
            _ => self.add(path, "not one of saltgate's files; left alone", Verdict::Harmless),
        }
        Ok(())
    }

    /// With a database, no lookup reads key files.
    fn hidden_keys(&mut self, path: &Path) -> anyhow::Result<()> {
        let files = Store::in_files(self.store.shared_disk());
        let count = |folder| KeyCount::new(folder).count(&files);
        let states = [Folder::Accepted, Folder::Pending, Folder::Rejected];
        if let hidden @ 1.. = states.into_iter().map(count).sum::<Result<usize, _>>()? {
            self.manual(
                path,
                format!("key files that the database hides, so this node will not start: {hidden}"),
                "run `saltgate store move-in`, or move the folder away if the database has them",
            );
        }
        Ok(())
    }

    fn tokens(&mut self, path: &Path) -> anyhow::Result<()> {
        let tokens = self.store.tokens().context("it is a master's")?;
        for ListedToken { name, facts } in tokens.list()? {
            if let Err(error) = facts {
                let remedy = format!("`saltgate token revoke {name}`");
                self.manual(&path.join(name.to_string()), error.to_string(), remedy);
            }
        }
        Ok(())
    }

    fn staged_file(&mut self, path: &Path, _: &Metadata) -> anyhow::Result<()> {
        match path.to_str().filter(|path| Disk::is_staging_name(path)) {
            None => self.set_aside(path, "not a name that saltgate gives"),
            Some(name) if self.store.disk().is_stale(name)? => {
                self.set_aside(path, "left behind by a process that was killed");
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Walks what must be a folder. A file in its place hides keys, so it is never moved.
    fn folder(
        &mut self,
        path: &Path,
        entry: &Metadata,
        visit: impl FnMut(&mut Self, &Path, &Metadata) -> anyhow::Result<()>,
    ) {
        if entry.is_dir() {
            self.owner(path, entry);
            self.each_in(path, visit);
        } else {
            let remedy = "restore the folder from a backup; removing this frees any ids it held";
            self.manual(path, "not a folder", remedy);
        }
    }

    /// Visits a folder's entries in order. What cannot be read is a finding, and stops nothing.
    fn each_in(
        &mut self,
        folder: &Path,
        mut visit: impl FnMut(&mut Self, &Path, &Metadata) -> anyhow::Result<()>,
    ) {
        let names = self.names(folder).unwrap_or_else(|error| {
            self.unreadable(folder, &error);
            Vec::new()
        });
        // Tools such as Git keep dot files among the keys.
        let is_foreign = |name: &OsString| folder.starts_with(KEYS) && name.as_bytes()[0] == b'.';
        for path in names.into_iter().filter(|it| !is_foreign(it)).map(|name| folder.join(name)) {
            let visited =
                match files::optional(self.store.disk().path().join(&path).symlink_metadata()) {
                    Ok(entry) => entry.map_or(Ok(()), |entry| visit(self, &path, &entry)),
                    Err(error) => Err(error.into()),
                };
            visited.unwrap_or_else(|error| self.unreadable(&path, &error));
        }
    }

    fn names(&self, folder: &Path) -> anyhow::Result<Vec<OsString>> {
        let folder = Path::new(".").join(folder);
        let mut names = Vec::new();
        let visit = |name: &[u8]| names.push(OsStr::from_bytes(name).to_owned());
        self.store.disk().list(folder.to_str().context("its name is not UTF-8")?, visit)?;
        names.sort();
        Ok(names)
    }

    fn owner(&mut self, path: &Path, entry: &Metadata) {
        let disk = self.store.disk();
        if entry.uid() != disk.owner() {
            let what = format!("belongs to user {}, not to the state folder's owner", entry.uid());
            let word = shell_path(&disk.path().join(path));
            self.manual(path, what, format!("chown -h {} {word}", disk.owner()));
        }
    }

    fn set_aside(&mut self, path: &Path, what: impl Into<String>) {
        let moved = self.quarantine.as_ref().map(|quarantine| quarantine.take(path));
        self.add_repair(path, &what.into(), moved);
    }

    /// `moved` is there if a repair was tried.
    fn add_repair(&mut self, path: &Path, what: &str, moved: Option<anyhow::Result<PathBuf>>) {
        let outcome = moved.map(|kept_at| self.record(path, what, kept_at?));
        self.add(path, what, Verdict::of_repair(outcome));
    }

    fn record(&self, path: &Path, problem: &str, kept_at: PathBuf) -> anyhow::Result<PathBuf> {
        let shown = Escaped::path(&kept_at);
        let moved = format!("it is now at {shown}, but the audit log does not say so");
        let event = repair_event(path, problem, &kept_at);
        let recorded = self.store.audit().map(|audit| audit.record(&self.user, event));
        recorded.transpose().context(moved).map(|_| kept_at)
    }

    fn unreadable(&mut self, path: &Path, error: &anyhow::Error) {
        let remedy = "check its owner, its mode and the disk, and run fsck again";
        self.manual(path, format!("cannot be checked: {error:#}"), remedy);
    }

    fn manual(&mut self, path: &Path, what: impl Into<String>, remedy: impl Into<String>) {
        self.add(path, what, Verdict::Manual(remedy.into()));
    }

    fn add(&mut self, path: &Path, what: impl Into<String>, verdict: Verdict) {
        self.report.findings.push(Finding { path: path.into(), what: what.into(), verdict });
    }
}
