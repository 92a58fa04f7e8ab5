//! The state folder as a whole: its format mark, its locks and its single files.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, AtFlags, OFlags};
use rustix::io::Errno;
use saltgate_proto::text;

use super::Shard;
use super::disk::{Disk, DiskHook, StoreError};
use super::home::MASTER_RECORD;
use super::layout::{Folder, KEYS, Layout};
use crate::os::files::Identity;

/// Where files are written before they get their real name.
pub const STAGING: &str = "staging";
/// The same, in Salt's folders. In a key folder, Salt would take each for a minion.
const SHARED_STAGING: &str = ".saltgate-staging";
pub const AUDIT: &str = "audit";
pub const TOKENS: &str = "tokens";
/// Where an empty file named like an id admits that id once.
pub const AUTOSIGN_STUBS: &str = "minions_autosign";
/// There while an import is half done. It holds the public half of the master key to come.
pub const UNFINISHED_IMPORT: &str = "unfinished-import";
/// There while a restore is half done. It holds the files that are on their way in and out.
pub const UNFINISHED_RESTORE: &str = "unfinished-restore";
/// Where each restore or move keeps what it replaced.
pub const REPLACED: &str = "replaced";
/// The record of what imports have brought in.
pub const IMPORTED: &str = "imported";
/// The keys that were accepted when saltgate last looked.
pub const KEY_RECORD: &str = "accepted.keys";
/// What a master's key folders and the database last agreed on.
pub const MIRROR_RECORD: &str = "mirror.jsonl";
/// There while a master's move into a database is half done.
pub const UNFINISHED_MERGE: &str = "unfinished-merge";
/// The machines that have joined on a proof.
pub const INSTANCES: &str = "instances";
/// The latest change of the master key, and the minions' pins while that lasts.
pub const REKEY_RECORD: &str = "rekey.json";
pub const REKEY_PINS: &str = "rekey-pins.jsonl";
/// The fingerprint of the master key in the last run.
pub const LAST_MASTER_KEY: &str = "last-master-key.json";
/// Job returns that wait for the next run.
pub const SPOOL: &str = "returns.spool";
/// The same, for an upstream.
pub const UPSTREAM_SPOOL: &str = "upstream.spool";
/// A node's copy of the database's revocations: the older file, and the newer.
pub const SEEN_REVOCATIONS: [&str; 2] = ["revocations.1.jsonl", "revocations.jsonl"];
/// Names the layout of the state folder.
pub const FORMAT_FILE: &str = "format";
const FORMAT: &str = "saltgate state 1";
/// A file that is not empty while a rotation is owed.
pub const ROTATE: &str = "rotate";
/// Locks are held for microseconds, so only a stopped process makes anyone wait this long.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// A staged file this old belongs to no running command.
const STALE_NANOSECONDS: i64 = 600 * 1_000_000_000;

impl Disk {
    /// Opens a state folder, and makes it first if it is missing.
    pub fn create_state(path: &Path, watcher: Option<DiskHook>) -> anyhow::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let disk = Self::open(path, Layout::Hashed, watcher)?;
            ensure!(
                disk.stat(UNFINISHED_RESTORE)?.is_none(),
                "a restore into it is unfinished; run `saltgate restore` again"
            );
            if !disk.has_format()? {
                disk.lay_out()?;
            }
            ensure!(
                disk.stat(KEYS)?.is_some(),
                "its {KEYS} folder is gone; restore it from a backup"
            );
            disk.make_folder(STAGING)?;
            Ok(disk)
        };
        open().with_context(|| format!("cannot use the state folder {}", path.display()))
    }

    /// Opens a state folder that exists or is empty, so that a mistyped path is an error.
    pub fn open_state(path: &Path) -> anyhow::Result<Self> {
        let context =
            || format!("cannot use the state folder {} (see --state-dir)", path.display());
        let is_empty = path.read_dir().with_context(context)?.next().is_none();
        let has = |name: &&str| path.join(name).exists();
        if !is_empty && ![KEYS, FORMAT_FILE, MASTER_RECORD, UNFINISHED_RESTORE].iter().any(has) {
            bail!("{}: `saltgate serve` or `saltgate import` has not set it up", context());
        }
        Self::create_state(path, None)
    }

    /// Opens one of Salt's folders. Nothing is written to it yet.
    pub fn open_shared(path: &Path) -> anyhow::Result<Self> {
        Self::open_as_it_is(path, Layout::Flat)
    }

    /// Opens a folder whatever it holds, and writes nothing.
    pub fn open_as_it_is(path: &Path, layout: Layout) -> anyhow::Result<Self> {
        Self::open(path, layout, None).with_context(|| format!("cannot use {}", path.display()))
    }

    fn has_format(&self) -> anyhow::Result<bool> {
        let Some(file) = self.read(FORMAT_FILE, 1024)? else {
            return Ok(false);
        };
        let found = text::decode(&file.bytes);
        let found = found.trim();
        ensure!(found == FORMAT, "its format is {found:?}, not {FORMAT:?}; use a newer saltgate");
        Ok(true)
    }

    fn lay_out(&self) -> anyhow::Result<()> {
        if self.stat(Folder::Accepted.salt_name())?.is_some() {
            bail!("it is a Salt master's key folder; copy it to a new one with `saltgate import`");
        }
        for folder in [KEYS, STAGING, AUTOSIGN_STUBS] {
            self.make_folder(folder)?;
        }
        // Made now, so that a full disk cannot stand in the way of a revocation later.
        self.open_marker(ROTATE)?;
        self.sync(".")?;
        // The folder's own name must survive too, and its parent may be closed to us.
        self.sync("..").or_else(|_| self.sync_all())?;
        // Last, because no later start repeats the steps above once the mark is there.
        Ok(self.replace_file(FORMAT_FILE, format!("{FORMAT}\n").as_bytes())?)
    }

    /// Claims the folder for one daemon, for as long as the result is kept.
    pub fn claim(&self) -> anyhow::Result<File> {
        let folder = self.open_folder(".")?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another saltgate is already serving the state folder {}; stop it, or use another \
                 --state-dir",
                self.path().display()
            ),
            result => result.context("cannot lock the state folder")?,
        }
        Ok(folder)
    }

    /// Takes a lock on `file`, which is open at `path`, waiting a bounded time.
    pub fn lock(
        &self,
        file: File,
        path: &str,
        attempt: fn(&File) -> Result<(), TryLockError>,
    ) -> Result<File, StoreError> {
        let start = Instant::now();
        loop {
            match attempt(&file) {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Err(cause) => return Err(self.error(path, cause)),
            }
        }
    }

    /// Keeps other writers out of a shard, for as long as the result is kept.
    pub fn lock_shard(&self, shard: Shard) -> Result<File, StoreError> {
        let path = shard.path();
        self.make_folder(&path)?;
        self.lock(self.open_folder(&path)?, &path, File::try_lock)
    }

    /// The same, but it makes no folder, and gives up in silence.
    pub fn lock_if_there(&self, shard: Shard) -> Option<File> {
        let path = shard.path();
        self.lock(self.open_folder(&path).ok()?, &path, File::try_lock).ok()
    }

    /// A name in the staging folder that nothing else has.
    pub fn staging_name(&self) -> String {
        format!("{}/{:032x}", self.staging(), rand::random::<u128>())
    }

    /// A name for a new folder in [`REPLACED`].
    pub fn name_for_now() -> String {
        humantime::format_rfc3339_micros(SystemTime::now()).to_string().replace([':', '-'], "")
    }

    /// Whether a path has the form of a [`Disk::staging_name`].
    pub fn is_staging_name(path: &str) -> bool {
        let name = path.strip_prefix(STAGING).and_then(|rest| rest.strip_prefix('/'));
        name.is_some_and(|name| hex::decode_to_slice(name, &mut [0; 16]).is_ok())
    }

    fn staging(&self) -> &'static str {
        if self.layout() == Layout::Hashed { STAGING } else { SHARED_STAGING }
    }

    pub fn make_staging(&self) -> Result<(), StoreError> {
        self.make_folder(self.staging())
    }

    /// Makes the staging folder, or removes what killed processes left in it.
    pub fn sweep_staging(&self) -> Result<(), StoreError> {
        self.make_staging()?;
        for path in self.staged()? {
            if self.is_stale(&path)? {
                self.remove_tree(&path)?;
            }
        }
        Ok(())
    }

    /// The path of all that is in the staging folder.
    pub(crate) fn staged(&self) -> Result<Vec<String>, StoreError> {
        let (folder, mut paths) = (self.staging(), Vec::new());
        self.list(folder, |name| {
            paths.push(format!("{folder}/{}", String::from_utf8_lossy(name)))
        })?;
        Ok(paths)
    }

    /// Whether a staged file or folder belongs to no running command.
    pub fn is_stale(&self, path: &str) -> Result<bool, StoreError> {
        // A restore locks its folder before it puts anything there.
        let mut is_filled = false;
        if self.list(path, |_| is_filled = true).is_ok() && is_filled {
            return Ok(self.open_folder(path).is_ok_and(|folder| folder.try_lock().is_ok()));
        }
        Ok(self.stat(path)?.is_some_and(|file| Identity::now() - file.changed > STALE_NANOSECONDS))
    }

    /// Writes a file durably and whole. It is an error if the name is taken.
    pub fn add_file(&self, name: &str, bytes: &[u8]) -> Result<(), StoreError> {
        self.place(name, bytes, Self::rename)
    }

    /// Writes a file durably and whole, over any older one.
    pub fn replace_file(&self, name: &str, bytes: &[u8]) -> Result<(), StoreError> {
        self.place(name, bytes, Self::rename_over)
    }

    fn place(
        &self,
        name: &str,
        bytes: &[u8],
        rename: fn(&Self, &str, &str) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let staged = self.staging_name();
        self.create(&staged, bytes)
            .and_then(|()| self.sync(&staged))
            .and_then(|()| rename(self, &staged, name))
            .inspect_err(|_| drop(self.remove(&staged)))?;
        self.sync(name.rsplit_once('/').map_or(".", |(folder, _)| folder))
    }

    /// Fails if a folder that enrolment writes to is full, read-only or closed to this user. The
    /// check leaves no file there.
    pub fn check_writable(&self) -> Result<(), StoreError> {
        let folders = match self.layout() {
            Layout::Hashed => [STAGING, KEYS, AUDIT],
            Layout::Flat => [".", Folder::Pending.salt_name(), Folder::Accepted.salt_name()],
        };
        folders.into_iter().try_for_each(|folder| self.check_folder_writable(folder))
    }

    /// The same for one folder. One that is missing passes.
    pub fn check_folder_writable(&self, folder: &str) -> Result<(), StoreError> {
        let probe = || {
            let error = match self.open_at(folder, OFlags::WRONLY | OFlags::TMPFILE) {
                // Too long to fit into the inode.
                Ok(mut nameless) => return nameless.write_all(&[0; 4096]),
                Err(error) => error,
            };
            if Errno::from_io_error(&error) != Some(Errno::OPNOTSUPP) {
                return Err(error);
            }
            // NFS has no files without a name.
            let folder = self.open_at(folder, OFlags::DIRECTORY)?;
            rustix::fs::accessat(&folder, ".", Access::WRITE_OK, AtFlags::EACCESS)?;
            let room = rustix::fs::fstatvfs(&folder)?;
            let is_full = room.f_bavail == 0 || (room.f_files > 0 && room.f_favail == 0);
            if is_full { Err(Errno::NOSPC.into()) } else { Ok(()) }
        };
        let probed = crate::os::files::optional(self.as_owner(probe));
        probed.map(drop).map_err(|cause| self.error(folder, cause))
    }
}
