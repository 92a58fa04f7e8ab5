//! Puts some files in place of a folder's own, and keeps the old ones. The rest is not touched.
//!
//! The folder may be a mount point, so all happens inside it, in `staging/<name>`. The backup is
//! unpacked to `backup` there, and what is to be used moves to `new`. One rename makes the whole
//! `unfinished-restore`, which keeps saltgate from using the state. From then on the swap can be
//! finished, whatever cut it short.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_core::state::{Disk, FORMAT_FILE, Folder, REPLACED, UNFINISHED_RESTORE};

use super::members::Part;

const FORMAT: &[u8] = b"saltgate restore 2\n";
const UNPACKED: &str = "backup";
const NEW: &str = "new";
/// The paths to set aside before anything moves in, each ended by a NUL.
const LEAVING: &str = "leaving";
const MAX_LEAVING_BYTES: usize = 1 << 30;
/// What has been set aside so far.
const ASIDE: &str = "aside";
/// What a swap of format 1 set aside. It set all state aside before it moved any in.
const OLD: &str = "old";

/// One thing that a swap does. Whatever is in the way is set aside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    SetAside(String),
    /// A file or a folder of the backup goes to the same path.
    Bring(String),
    /// A file of the backup goes to another path.
    BringAs(String, String),
    Write(String, Vec<u8>),
    /// An empty file that has this time, unless the one that is there has a later time.
    Stamp(String, SystemTime),
    /// A folder that is there stays as it is.
    MakeFolder(String),
}

/// A swap in one folder. Dropped before it is committed, it leaves no trace.
pub(super) struct Swap {
    part: Part,
    /// The folder as it is.
    pub current: Arc<Disk>,
    staged: String,
    /// Tells a sweep of the staging folder that this process is still running.
    lock: Option<File>,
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
        Ok(Self { part, staged: current.staging_name(), current: current.into(), lock: None, made })
    }

    /// Gives the empty folder that the backup is unpacked to.
    pub(super) fn stage(&mut self) -> anyhow::Result<Arc<Disk>> {
        let (disk, staging) = (&self.current, files::parent(Path::new(&self.staged)));
        if !disk.path().join(staging).exists() {
            self.made.push(disk.path().join(staging));
        }
        disk.sweep_staging()?;
        disk.make_folder(&self.staged)?;
        self.lock =
            Some(disk.lock(disk.open_folder(&self.staged)?, &self.staged, File::try_lock)?);
        for folder in [UNPACKED, NEW, ASIDE] {
            disk.make_folder(&format!("{}/{folder}", self.staged))?;
        }
        self.open_staged(UNPACKED)
    }

    /// Lays out `steps`, and gives the files that will move in. Nothing is replaced yet.
    pub(super) fn prepare(&self, steps: &[Step]) -> anyhow::Result<Arc<Disk>> {
        let (disk, staged, new) = (&self.current, &self.staged, self.open_staged(NEW)?);
        let bring = |from: &str, to: &str| {
            make_parents(&new, to)?;
            let (from, to) =
                (format!("{staged}/{UNPACKED}/{from}"), format!("{staged}/{NEW}/{to}"));
            anyhow::Ok(disk.rename_over(&from, &to)?)
        };
        let mut leaving = String::new();
        for step in steps {
            match step {
                Step::SetAside(path) => leaving.extend([path, "\0"]),
                Step::Bring(path) => bring(path, path)?,
                Step::BringAs(from, to) => bring(from, to)?,
                Step::Write(path, bytes) => {
                    make_parents(&new, path)?;
                    new.create(path, bytes)?;
                }
                Step::Stamp(path, time) => {
                    let is_due = |disk: &Disk| {
                        let file = disk.short_path(path).symlink_metadata();
                        !file.and_then(|file| file.modified()).is_ok_and(|own| own >= *time)
                    };
                    if is_due(disk) && is_due(&new) {
                        make_parents(&new, path)?;
                        new.open_marker(path)?.set_modified(*time)?;
                    }
                }
                Step::MakeFolder(path) => make_parents(&new, &format!("{path}/"))?,
            }
        }
        ensure!(leaving.len() <= MAX_LEAVING_BYTES, "there are too many files to set aside");
        disk.create(&format!("{staged}/{LEAVING}"), leaving.as_bytes())?;
        disk.create(&format!("{staged}/{FORMAT_FILE}"), FORMAT)?;
        Ok(new)
    }

    /// The folder's owner may have put a link in its place, which root must not write through.
    fn open_staged(&self, name: &str) -> anyhow::Result<Arc<Disk>> {
        let path = self.current.path().join(&self.staged).join(name);
        let staged = Disk::open_as_it_is(&path, self.part.layout())?;
        ensure!(staged.owner() == self.current.owner(), "{} has another owner", path.display());
        Ok(staged.into())
    }

    /// After this the swap cannot be undone, only finished. What was prepared must be synced by
    /// now.
    pub(super) fn commit(&self) -> anyhow::Result<()> {
        self.current.rename_over(&self.staged, &self.name(UNFINISHED_RESTORE))?;
        Ok(self.current.sync(".")?)
    }

    pub(super) fn is_unfinished(&self) -> anyhow::Result<bool> {
        Ok(self.current.stat(&self.name(UNFINISHED_RESTORE))?.is_some())
    }

    /// Finishes a committed swap, if there is one. Says where the old files went, if any did.
    pub(super) fn finish(&self) -> anyhow::Result<Option<PathBuf>> {
        if !self.is_unfinished()? {
            return Ok(None);
        }
        let disk = &self.current;
        let format = disk.read(&self.marked(FORMAT_FILE), 1024)?;
        let is_known = format.is_none_or(|it| it.bytes == FORMAT);
        ensure!(is_known, "a newer saltgate began it; use that one");
        if disk.stat(&self.marked(OLD))?.is_some() {
            // Nothing has moved in, so the later decisions can still be kept.
            self.remove(&self.marked(NEW))?;
            self.move_in(OLD, "")?;
        }
        if let Some(list) = disk.read(&self.marked(LEAVING), MAX_LEAVING_BYTES)? {
            let paths = String::from_utf8(list.bytes)?;
            paths.split_terminator('\0').try_for_each(|path| self.set_aside(path))?;
            disk.sync_all()?;
            self.remove(&self.marked(LEAVING))?;
        }
        self.move_in(NEW, "")?;
        let kept_at = format!("{}/{}", self.name(REPLACED), Disk::name_for_now());
        let has_kept = !self.names(&self.marked(ASIDE))?.is_empty();
        if has_kept {
            disk.make_folder(&self.name(REPLACED))?;
            disk.rename_over(&self.marked(ASIDE), &kept_at)?;
        }
        disk.sync_all()?;
        self.remove(&self.name(UNFINISHED_RESTORE))?;
        Ok(has_kept.then(|| disk.path().join(kept_at)))
    }

    /// Moves in what `source` has in `folder`, which is empty or ends with a slash.
    fn move_in(&self, source: &str, folder: &str) -> anyhow::Result<()> {
        let is_folder = |path: &str| self.current.short_path(path).is_dir();
        for name in self.names(&self.marked(&format!("{source}/{folder}")))? {
            let path = format!("{folder}{name}");
            let staged = self.marked(&format!("{source}/{path}"));
            if is_folder(&path) && self.current.stat_file(&staged)?.is_none() {
                self.move_in(source, &format!("{path}/"))?;
            } else {
                self.set_aside(&path)?;
                self.current.rename_over(&staged, &path)?;
            }
        }
        Ok(())
    }

    fn set_aside(&self, path: &str) -> anyhow::Result<()> {
        if self.current.stat(path)?.is_some() {
            let aside = self.marked(&format!("{ASIDE}/{path}"));
            make_parents(&self.current, &aside)?;
            self.current.rename_over(path, &aside)?;
        }
        Ok(())
    }

    fn remove(&self, path: &str) -> anyhow::Result<()> {
        if self.current.stat(path)?.is_some() {
            self.current.remove_tree(path)?;
        }
        Ok(self.current.sync_all()?)
    }

    fn names(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let mut names = Vec::new();
        self.current.list(folder, |name| names.push(String::from_utf8_lossy(name).into()))?;
        Ok(names)
    }

    /// A path in the committed swap.
    fn marked(&self, path: &str) -> String {
        format!("{}/{path}", self.name(UNFINISHED_RESTORE))
    }

    /// In a master's folder, saltgate's own names get a prefix.
    fn name(&self, name: &str) -> String {
        if self.part == Part::Pki { format!(".saltgate-{name}") } else { name.into() }
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        // Neither step harms a committed swap: `staged` is renamed, and the folders are not empty.
        let _ = self.current.remove_tree(&self.staged);
        self.made.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}

pub(super) fn make_parents(disk: &Disk, path: &str) -> anyhow::Result<()> {
    Ok(path.match_indices('/').try_for_each(|(end, _)| disk.make_folder(&path[..end]))?)
}

/// Whether a folder itself is at `path`, and not a link to one.
pub(super) fn has_folder(disk: &Disk, path: &str) -> anyhow::Result<bool> {
    Ok(disk.stat(path)?.is_some() && disk.stat_file(path)?.is_none())
}
