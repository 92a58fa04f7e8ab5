//! A private folder beside a command's output, for work that is not finished yet.
//!
//! It may hold the master's private key. A running command keeps a file in it locked, so the next
//! command can tell what a killed one left behind, and removes that.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use saltgate_core::os::files;
use tempfile::TempDir;

/// How the name of a backup's draft starts.
pub const BACKUP: &str = ".saltgate-backup-";
/// The same, for an export.
pub const EXPORT: &str = ".saltgate-export-";
const RANDOM_LETTERS: usize = 6;
/// A file, because NFS does not show other hosts the lock on a folder.
const LOCK: &str = "lock";
/// A draft without a lock is abandoned once nothing was written to it for this long.
const PATIENCE: Duration = Duration::from_secs(3600);

/// It is removed when dropped.
pub struct Draft {
    _folder: TempDir,
    opened: File,
    _lock: File,
}

impl Draft {
    /// Makes one in the folder of `target`, and removes the abandoned ones there.
    pub fn beside(target: &Path, prefix: &str) -> io::Result<Self> {
        if is_draft(target) {
            return Err(io::Error::other("saltgate gives such names to its drafts; use another"));
        }
        let parent = files::parent(target);
        sweep(parent);
        let mut folder = tempfile::Builder::new();
        folder.prefix(prefix).rand_bytes(RANDOM_LETTERS).permissions(Permissions::from_mode(0o700));
        let folder = folder.tempdir_in(parent)?;
        // Whoever owns the parent can swap the draft, so only the folder that is opened here is used.
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = File::from(rustix::fs::open(folder.path(), flags, Mode::empty())?);
        let path = pinned(&opened);
        if !is_ours(&opened.metadata()?) || path.read_dir()?.next().is_some() {
            return Err(io::Error::other("its draft was swapped"));
        }
        // It gets its name only once it is locked, or a sweep could come in between.
        let lock = File::create_new(path.join("new-lock"))?;
        if lock.try_lock().is_ok() {
            fs::rename(path.join("new-lock"), path.join(LOCK))?;
        }
        Ok(Self { _folder: folder, opened, _lock: lock })
    }

    /// A path in the draft, which holds only in this process.
    pub fn path(&self, name: &str) -> PathBuf {
        pinned(&self.opened).join(name)
    }
}

fn pinned(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

fn is_ours(entry: &fs::Metadata) -> bool {
    entry.uid() == rustix::process::geteuid().as_raw()
}

fn is_draft(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let rest = [BACKUP, EXPORT].into_iter().find_map(|prefix| name.strip_prefix(prefix));
    rest.is_some_and(|it| {
        it.len() == RANDOM_LETTERS && it.bytes().all(|c| c.is_ascii_alphanumeric())
    })
}

/// What cannot be removed must not cost today's backup, and the next run tries again.
fn sweep(parent: &Path) {
    let paths = parent.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| is_draft(path) && is_abandoned(path).unwrap_or(false)) {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
}

fn is_abandoned(path: &Path) -> io::Result<bool> {
    let entry = path.symlink_metadata()?;
    if !is_ours(&entry) || entry.is_symlink() {
        return Ok(false);
    }
    let mut written = entry.modified()?;
    if entry.is_dir() {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let lock = rustix::fs::open(path.join(LOCK), flags, Mode::empty());
        if let Some(lock) = files::optional(lock.map_err(Into::into))? {
            return Ok(File::from(lock).try_lock().is_ok());
        }
        for inner in path.read_dir()? {
            written = written.max(inner?.metadata()?.modified()?);
        }
    }
    Ok(written.elapsed().is_ok_and(|age| age > PATIENCE))
}
