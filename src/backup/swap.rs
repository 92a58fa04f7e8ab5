//! Puts new files in place of a folder's own, and keeps the old ones.
//!
//! The folder may be a mount point, so all happens inside it. The new files wait in
//! `staging/<name>/new`. One rename makes that folder `unfinished-restore`, which keeps saltgate
//! from using the state; from then on the swap can be finished, whatever cut it short.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::members::{Part, RECORDS, is_key_folder};
use crate::audit::AUDIT;
use crate::enrolment::TOKENS;
use crate::files;
use crate::fsck::QUARANTINE;
use crate::history::HISTORY;
use crate::secrets::master_files;
use crate::store::{
    AUTOSIGN_STUBS, Disk, FORMAT_FILE, Folder, JOINED, KEYS, MASTER_RECORD, REPLACED, ROTATE,
    SPOOL, STAGING, UNFINISHED_IMPORT, UNFINISHED_RESTORE, UPSTREAM_SPOOL,
};

/// What a restore does with an entry at the top of a folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Treatment {
    /// It is state, and is set aside.
    Replaced,
    /// It is saltgate's, and no part of a backup.
    Kept,
    /// It is someone else's, and stays.
    Foreign,
}

pub(super) fn treatment(part: Part, disk: &Disk, name: &[u8]) -> Treatment {
    let Ok(name) = str::from_utf8(name) else { return Treatment::Foreign };
    match (part, name) {
        (Part::Pki, _) if name.starts_with(".saltgate-") => Treatment::Kept,
        (Part::Pki, _) if is_key_folder(name) => Treatment::Replaced,
        (Part::Pki, _) if part.limit(name).is_none() || disk.short_path(name).is_dir() => {
            Treatment::Foreign
        }
        (Part::Pki, _) => Treatment::Replaced,
        (_, KEYS | TOKENS | AUDIT | HISTORY | AUTOSIGN_STUBS | FORMAT_FILE | ROTATE)
        | (_, SPOOL | UPSTREAM_SPOOL | UNFINISHED_IMPORT) => Treatment::Replaced,
        _ if RECORDS.contains(&name) || master_files::FILES.contains(&name) => Treatment::Replaced,
        (
            _,
            STAGING
            | JOINED
            | MASTER_RECORD
            | crate::autosign::RULE_FILES
            | QUARANTINE
            | REPLACED
            | UNFINISHED_RESTORE
            | crate::admin::control::SOCKET,
        ) => Treatment::Kept,
        _ => Treatment::Foreign,
    }
}

/// A swap in one folder. Dropped before it is committed, it leaves no trace.
pub(super) struct Swap {
    part: Part,
    /// The folder as it is.
    pub current: Disk,
    staged: String,
    /// Folders that were made for this, the outermost first.
    made: Vec<PathBuf>,
}

impl Swap {
    /// Opens the folder. A missing one is made, for `owner` if there is one.
    pub(super) fn open(part: Part, path: &Path, owner: Option<(u32, u32)>) -> anyhow::Result<Self> {
        let mut made = Vec::new();
        let mut make = || {
            use std::os::unix::fs::DirBuilderExt;
            if !path.try_exists()? {
                fs::create_dir_all(files::parent(path))?;
                fs::DirBuilder::new().mode(0o700).create(path)?;
                made.push(path.to_owned());
                let (user, group) = owner.unzip();
                std::os::unix::fs::chown(path, user, group)?;
            }
            io::Result::Ok(())
        };
        make().with_context(|| format!("cannot make {}", path.display()))?;
        let current = Disk::open_as_it_is(path, part.layout())?;
        ensure!(
            part == Part::Pki || current.stat(Folder::Accepted.salt_name())?.is_none(),
            "{} is a Salt master's key folder, not a state folder",
            path.display()
        );
        Ok(Self { part, staged: current.staging_name(), current, made })
    }

    /// Gives the empty folder that the new files go in.
    pub(super) fn stage(&mut self) -> anyhow::Result<Disk> {
        let (disk, staging) = (&self.current, files::parent(Path::new(&self.staged)));
        if !disk.path().join(staging).exists() {
            self.made.push(disk.path().join(staging));
        }
        disk.sweep_staging()?;
        for folder in ["", "/new", "/old"] {
            disk.make_folder(&format!("{}{folder}", self.staged))?;
        }
        self.new_files()
    }

    /// The folder's owner may have put a link in its place, which root must not write through.
    pub(super) fn new_files(&self) -> anyhow::Result<Disk> {
        let path = self.current.path().join(&self.staged).join("new");
        let new = Disk::open_as_it_is(&path, self.part.layout())?;
        ensure!(new.owner() == self.current.owner(), "{} has another owner", path.display());
        Ok(new)
    }

    /// The entries that a swap sets aside.
    pub(super) fn doomed(&self) -> anyhow::Result<Vec<String>> {
        let mut names = Vec::new();
        self.current.list(".", |name| {
            let is_doomed = treatment(self.part, &self.current, name) == Treatment::Replaced;
            names.extend(is_doomed.then(|| String::from_utf8_lossy(name).into()));
        })?;
        Ok(names)
    }

    /// After this there is no way but forward.
    pub(super) fn commit(&self) -> anyhow::Result<()> {
        self.current.sync_all()?;
        self.current.rename_over(&self.staged, &self.name(UNFINISHED_RESTORE))?;
        Ok(self.current.sync(".")?)
    }

    /// Finishes a committed swap, if there is one. Says where the old files went, if any did.
    pub(super) fn finish(&self) -> anyhow::Result<Option<PathBuf>> {
        let (disk, marker) = (&self.current, self.name(UNFINISHED_RESTORE));
        if disk.stat(&marker)?.is_none() {
            return Ok(None);
        }
        let (old, new) = (format!("{marker}/old"), format!("{marker}/new"));
        // While `old` is there, nothing new has been moved in.
        let kept_at = disk.stat(&old)?.map(|_| self.set_aside(&old)).transpose()?.flatten();
        for name in self.names(&new)? {
            disk.rename_over(&format!("{new}/{name}"), &name)?;
        }
        disk.sync_all()?;
        disk.remove_tree(&marker)?;
        disk.sync(".")?;
        Ok(kept_at)
    }

    fn set_aside(&self, old: &str) -> anyhow::Result<Option<PathBuf>> {
        let disk = &self.current;
        for name in self.doomed()? {
            disk.rename_over(&name, &format!("{old}/{name}"))?;
        }
        disk.sync_all()?;
        let kept_at = format!("{}/{}", self.name(REPLACED), Disk::name_for_now());
        let is_empty = self.names(old)?.is_empty();
        if is_empty {
            disk.remove_tree(old)?;
        } else {
            disk.make_folder(&self.name(REPLACED))?;
            disk.rename_over(old, &kept_at)?;
        }
        disk.sync_all()?;
        Ok((!is_empty).then(|| disk.path().join(kept_at)))
    }

    fn names(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let mut names = Vec::new();
        self.current.list(folder, |name| names.push(String::from_utf8_lossy(name).into()))?;
        Ok(names)
    }

    /// In a master's folder, what is saltgate's is marked as such.
    fn name(&self, name: &str) -> String {
        if self.part == Part::Pki { format!(".saltgate-{name}") } else { name.into() }
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        // It is gone after a commit, and only an empty folder can be removed.
        let _ = self.current.remove_tree(&self.staged);
        self.made.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}
