//! Every system call that touches the state folder. Paths are relative to it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use saltgate_proto::crypto::MAX_KEY_FILE_BYTES;
use saltgate_proto::text::Escaped;

use super::root::Root;
use super::{AUTOSIGN_STUBS, Folder, Layout};
use crate::os::files::{self, Contents, Identity};

/// A step that reads a file or changes the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    Read(&'a str),
    Create(&'a str, &'a [u8]),
    Rename(&'a str, &'a str),
    Link(&'a str, &'a str),
    Remove(&'a str),
    MakeFolder(&'a str),
    Sync(&'a str),
    SyncAll,
    /// A line goes to the audit log.
    Append(&'a str),
    SyncAppended(&'a str),
}

/// Sees each step before it is taken, and can fail it. Tests inject faults through this.
pub type DiskHook = Arc<dyn Fn(Step<'_>) -> io::Result<()> + Send + Sync>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", Escaped(.path.as_os_str().as_encoded_bytes()))]
pub struct StoreError {
    path: PathBuf,
    cause: Arc<io::Error>,
}

/// Work on a store that may have to wait, as for a database.
pub type Lookup<'a, T> = futures_util::future::BoxFuture<'a, Result<T, StoreError>>;

impl StoreError {
    /// An error about a place that is no file of a [`Disk`].
    pub fn at(place: impl Into<PathBuf>, cause: io::Error) -> Self {
        Self { path: place.into(), cause: Arc::new(cause) }
    }

    /// An error whose cause is reported elsewhere, for just as long as it lasts.
    pub fn passing(place: impl Into<PathBuf>, cause: impl ToString) -> Self {
        Self::at(place, io::Error::new(io::ErrorKind::WouldBlock, cause.to_string()))
    }

    pub fn is_passing(&self) -> bool {
        self.kind() == io::ErrorKind::WouldBlock && self.cause.get_ref().is_some()
    }

    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }

    /// Takes an error of the `harmless` kind for success.
    pub(crate) fn unless(self, harmless: io::ErrorKind) -> Result<(), Self> {
        if self.kind() == harmless { Ok(()) } else { Err(self) }
    }

    /// Whether a read met something that is no small regular file, as opposed to a failing disk.
    pub fn is_odd_file(&self) -> bool {
        let is_link_or_socket =
            matches!(Errno::from_io_error(&self.cause), Some(Errno::LOOP | Errno::NXIO));
        is_link_or_socket || self.kind() == io::ErrorKind::InvalidData
    }

    /// Whether it comes of how the folders are laid out or shared, and not of a full or failing
    /// disk or a damaged file. Another program may then be able to do what failed here.
    pub fn is_of_layout(&self) -> bool {
        use Errno as E;
        let causes =
            [E::LOOP, E::NOTDIR, E::XDEV, E::ACCESS, E::PERM, E::INVAL, E::NOTSUP, E::NOLCK];
        Errno::from_io_error(&self.cause).is_some_and(|cause| causes.contains(&cause))
    }
}

pub struct Disk {
    path: PathBuf,
    /// `None` if there is no such folder.
    root: Option<Root>,
    owner: (Uid, Gid),
    /// Root is working in a folder that belongs to someone else.
    borrowed: bool,
    layout: Layout,
    links: Links,
    /// Another host may change the keys, as on NFS.
    is_remote: bool,
    watcher: Option<DiskHook>,
}

impl Disk {
    pub(super) fn open(path: &Path, layout: Layout, watcher: Option<DiskHook>) -> io::Result<Self> {
        let (root, stat) = Root::open(path)?;
        let owner = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
        let borrowed = rustix::process::geteuid().is_root() && !owner.0.is_root();
        let links = if layout == Layout::Flat { Links::FoldersAndFiles } else { Links::None };
        let folders = [path.into(), path.join(Folder::Accepted.salt_name())];
        let is_remote = folders.iter().any(|it: &PathBuf| matches!(files::is_local(it), Ok(false)));
        let (path, root) = (path.into(), Some(root));
        Ok(Self { path, root, owner, borrowed, layout, links, is_remote, watcher })
    }

    /// Stands for a state folder that is not there. It holds nothing, and takes nothing.
    pub fn absent(path: &Path) -> Self {
        let (owner, layout, links) = ((Uid::ROOT, Gid::ROOT), Layout::Hashed, Links::None);
        Self {
            path: path.into(),
            root: None,
            owner,
            borrowed: false,
            layout,
            links,
            is_remote: false,
            watcher: None,
        }
    }

    /// From now on it works on whichever folder has this one's name. A daemon needs that: if the
    /// folder is swapped for a copy, commands and Salt work on the copy.
    pub fn following_its_name(mut self) -> io::Result<Self> {
        if let Some(root) = &mut self.root {
            root.followed = Some(std::path::absolute(&self.path)?);
        }
        Ok(self)
    }

    /// From now on a key file that is a link cannot be read. Salt 3008 takes it for no key.
    pub fn without_linked_files(self) -> Self {
        Self { links: Links::Folders, ..self }
    }

    fn root(&self) -> io::Result<Arc<OwnedFd>> {
        self.root.as_ref().ok_or(Errno::NOENT)?.folder()
    }

    /// Gives `look` a base and a path from it. A followed name costs no further system call.
    fn look_at<T>(
        &self,
        path: &str,
        look: impl FnOnce(BorrowedFd<'_>, &Path) -> io::Result<T>,
    ) -> io::Result<T> {
        match self.root.as_ref().and_then(|root| root.followed.as_ref()) {
            Some(folder) if !self.borrowed => look(fs::CWD, &folder.join(path)),
            _ => look(self.root()?.as_fd(), Path::new(path)),
        }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A short absolute name for a file here. Socket addresses hold only 107 bytes.
    pub fn short_path(&self, name: &str) -> PathBuf {
        use std::os::fd::AsRawFd;
        let short =
            |root: Arc<OwnedFd>| format!("/proc/self/fd/{}/{name}", root.as_raw_fd()).into();
        self.root().map_or_else(|_| self.path.join(name), short)
    }

    pub fn owner(&self) -> u32 {
        self.owner.0.as_raw()
    }

    pub fn error(&self, path: &str, cause: impl Into<io::Error>) -> StoreError {
        StoreError { path: self.path.join(path), cause: Arc::new(cause.into()) }
    }

    /// The identity of whatever is at `path`. Only a link in Salt's key folders is followed,
    /// and one that leads nowhere stands for itself.
    pub fn stat(&self, path: &str) -> Result<Option<Identity>, StoreError> {
        Ok(self.facts(path)?.as_ref().map(Identity::from))
    }

    /// The same, but never from the cache of an NFS client. That can be a minute old, until the file
    /// is opened.
    pub fn stat_afresh(&self, path: &str) -> Result<Option<Identity>, StoreError> {
        let found = self.stat(path)?;
        if found.is_none() || !self.is_remote {
            return Ok(found);
        }
        drop(self.open_at(path, OFlags::RDONLY));
        self.stat(path)
    }

    /// As [`Disk::stat`], but a folder counts as nothing.
    pub fn stat_file(&self, path: &str) -> Result<Option<Identity>, StoreError> {
        let is_file = |facts: &&Stat| !FileType::from_raw_mode(facts.st_mode).is_dir();
        Ok(self.facts(path)?.as_ref().filter(is_file).map(Identity::from))
    }

    fn facts(&self, path: &str) -> Result<Option<Stat>, StoreError> {
        let facts = self.facts_with(path, AtFlags::SYMLINK_NOFOLLOW).map(|own| {
            let is_followed = is_link(&own) && self.links.cover(path);
            if is_followed { self.facts_with(path, AtFlags::empty()).unwrap_or(own) } else { own }
        });
        files::optional(facts).map_err(|cause| self.error(path, cause))
    }

    fn facts_with(&self, path: &str, flags: AtFlags) -> io::Result<Stat> {
        self.look_at(path, |base, path| Ok(fs::statat(base, path, flags)?))
    }

    /// Whether `path` is a link of the kind that is followed.
    pub fn is_followed_link(&self, path: &str) -> bool {
        self.links.cover(path)
            && self.facts_with(path, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|own| is_link(&own))
    }

    /// Whether a key folder holds such a link.
    pub fn has_followed_links(&self, folder: &str) -> Result<bool, StoreError> {
        let mut found = false;
        if self.links.cover(folder) {
            self.each_entry(folder, |name, kind| {
                found |= matches!(kind, FileType::Symlink | FileType::Unknown)
                    && str::from_utf8(name)
                        .is_ok_and(|name| self.is_followed_link(&[folder, name].join("/")));
            })?;
        }
        Ok(found)
    }

    /// Whether something other than a plain file is at `path`, such as a link.
    pub fn is_no_plain_file(&self, path: &str) -> bool {
        self.facts_with(path, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|own| !FileType::from_raw_mode(own.st_mode).is_file())
    }

    /// The file behind a link, also one that is not followed, with the rights of the folder's owner.
    pub fn read_behind_link(&self, path: &str, limit: usize) -> Option<Vec<u8>> {
        let read =
            || self.look_at(path, |at, path| files::read_at(at, path, OFlags::empty(), limit));
        self.as_owner(read).ok().map(|file| file.bytes)
    }

    /// Opens `path` in one way or another. If it is a link that is followed, does so again.
    fn through_link<T>(&self, path: &str, open: impl Fn(OFlags) -> io::Result<T>) -> io::Result<T> {
        open(OFlags::NOFOLLOW).or_else(|error| {
            let may_be_link =
                matches!(Errno::from_io_error(&error), Some(Errno::LOOP | Errno::NOTDIR));
            if !may_be_link || !self.links.cover(path) {
                return Err(error);
            }
            // A link that leads nowhere is not the same as no file.
            files::optional(self.as_owner(|| open(OFlags::empty())))?.ok_or(error)
        })
    }

    /// Reads a regular file of at most `limit` bytes. Links are followed as by [`Disk::stat`].
    pub fn read(&self, path: &str, limit: usize) -> Result<Option<Contents>, StoreError> {
        let read =
            |flags| self.look_at(path, |base, path| files::read_at(base, path, flags, limit));
        files::optional(self.watch(Step::Read(path)).and_then(|()| self.through_link(path, read)))
            .map_err(|cause| self.error(path, cause))
    }

    /// Calls `visit` with each name in a folder. A missing folder is an empty one.
    pub fn list(&self, path: &str, mut visit: impl FnMut(&[u8])) -> Result<(), StoreError> {
        self.each_entry(path, |name, _| visit(name))
    }

    /// The same for a key folder, in which folders and dot files are no keys.
    pub fn list_keys(&self, path: &str, mut visit: impl FnMut(&[u8])) -> Result<(), StoreError> {
        self.each_entry(path, |name, kind| {
            let is_folder = || match kind {
                // Some file systems do not say, and a link may lead to a folder.
                FileType::Unknown | FileType::Symlink => str::from_utf8(name)
                    .is_ok_and(|name| matches!(self.stat_file(&[path, name].join("/")), Ok(None))),
                kind => kind.is_dir(),
            };
            if !name.starts_with(b".") && !is_folder() {
                visit(name);
            }
        })
    }

    fn each_entry(
        &self,
        path: &str,
        mut visit: impl FnMut(&[u8], FileType),
    ) -> Result<(), StoreError> {
        let mut walk = || {
            for entry in fs::Dir::new(self.open_at(path, OFlags::DIRECTORY)?)? {
                let entry = entry?;
                match entry.file_name().to_bytes() {
                    b"." | b".." => {}
                    name => visit(name, entry.file_type()),
                }
            }
            Ok(())
        };
        files::optional(walk()).map(drop).map_err(|cause| self.error(path, cause))
    }

    /// Opens a folder, to lock it.
    pub fn open_folder(&self, path: &str) -> Result<File, StoreError> {
        self.open_at(path, OFlags::DIRECTORY).map_err(|cause| self.error(path, cause))
    }

    /// Opens a file for writing, and makes it if it is missing.
    pub fn open_marker(&self, path: &str) -> Result<File, StoreError> {
        self.as_owner(|| self.open_at(path, OFlags::WRONLY | OFlags::CREATE))
            .map_err(|cause| self.error(path, cause))
    }

    /// Writes a new file that only the owner can read. It is not synced.
    pub fn create(&self, path: &str, bytes: &[u8]) -> Result<(), StoreError> {
        self.create_as_of(path, bytes, None)
    }

    /// The same, as if at another time.
    pub fn create_as_of(
        &self,
        path: &str,
        bytes: &[u8],
        time: Option<SystemTime>,
    ) -> Result<(), StoreError> {
        self.change(Step::Create(path, bytes), path, || {
            let mut file = self.open_at(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            file.write_all(bytes)?;
            // The kernel's own stamp is too coarse to tell this file from its inode's last one.
            file.set_modified(time.unwrap_or_else(SystemTime::now))
        })
    }

    /// Renames a file to a name that is free.
    pub fn rename(&self, from: &str, to: &str) -> Result<(), StoreError> {
        self.change(Step::Rename(from, to), to, || {
            let root = self.root()?;
            match fs::renameat_with(&root, from, &root, to, RenameFlags::NOREPLACE) {
                // NFS and older ZFS lack the flag. A link cannot replace either.
                Err(Errno::INVAL) => {
                    fs::linkat(&root, from, &root, to, AtFlags::empty())?;
                    Ok(fs::unlinkat(&root, from, AtFlags::empty())?)
                }
                Err(Errno::XDEV) if self.is_among_keys(from, to) => self.carry_key(from, to, false),
                result => Ok(result?),
            }
        })
    }

    pub fn rename_over(&self, from: &str, to: &str) -> Result<(), StoreError> {
        self.change(Step::Rename(from, to), to, || {
            let root = self.root()?;
            let moves_link = from != to && self.links.cover(to) && self.is_followed_link(from);
            // A link that cannot be read is moved as it is.
            if moves_link && self.carry_key(from, to, true).is_ok() {
                return Ok(());
            }
            match fs::renameat(&root, from, &root, to) {
                Err(Errno::XDEV) if self.is_among_keys(from, to) => self.carry_key(from, to, true),
                result => Ok(result?),
            }
        })
    }

    /// Puts a copy of a key file at `to`, where a rename cannot: on another file system, or for a
    /// link that might lead nowhere from there. The copy is on disk when this returns.
    fn copy_key(&self, from: &str, to: &str, replaces: bool) -> io::Result<()> {
        let (root, folder) = (self.root()?, to.rsplit_once('/').map_or(".", |(folder, _)| folder));
        let key = files::read_at(&root, Path::new(from), OFlags::empty(), MAX_KEY_FILE_BYTES)?;
        // Neither Salt nor saltgate lists a dot file.
        let draft = format!("{folder}/.saltgate-{:032x}", rand::random::<u128>());
        let mut file = self.open_at(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        let placed = file.write_all(&key.bytes).and_then(|()| file.sync_all()).and_then(|()| {
            Ok(match replaces {
                true => fs::renameat(&root, &draft, &root, to),
                false => fs::linkat(&root, &draft, &root, to, AtFlags::empty()),
            }?)
        });
        let _ = fs::unlinkat(&root, &draft, AtFlags::empty());
        placed.and_then(|()| self.open_at(folder, OFlags::DIRECTORY)?.sync_all())
    }

    /// The same, and then removes the file or the link at `from`.
    fn carry_key(&self, from: &str, to: &str, replaces: bool) -> io::Result<()> {
        self.copy_key(from, to, replaces)?;
        Ok(fs::unlinkat(self.root()?, from, AtFlags::empty())?)
    }

    /// Whether either path is in a key folder that may be a link to another file system.
    fn is_among_keys(&self, from: &str, to: &str) -> bool {
        let mut folders = [from, to].into_iter().filter_map(|path| path.split_once('/'));
        folders.any(|(folder, _)| self.links.cover(folder))
    }

    pub fn link(&self, from: &str, to: &str) -> Result<(), StoreError> {
        self.change(Step::Link(from, to), from, || {
            let root = self.root()?;
            match fs::linkat(&root, from, &root, to, AtFlags::empty()) {
                // Linux may refuse a link to another user's file, such as salt-cloud leaves.
                Err(Errno::XDEV | Errno::PERM) if self.is_among_keys(from, to) => {
                    self.copy_key(from, to, false)
                }
                result => Ok(result?),
            }
        })
    }

    /// Removes a file, and never a folder.
    pub fn remove(&self, path: &str) -> Result<(), StoreError> {
        let remove = || Ok(fs::unlinkat(self.root()?, path, AtFlags::empty())?);
        self.change(Step::Remove(path), path, remove)
    }

    /// Removes a file, or a folder of saltgate's own with all that it holds.
    pub fn remove_tree(&self, path: &str) -> Result<(), StoreError> {
        self.change(Step::Remove(path), path, || {
            match fs::unlinkat(self.root()?, path, AtFlags::empty()) {
                Err(Errno::ISDIR) => std::fs::remove_dir_all(self.short_path(path)),
                result => Ok(result?),
            }
        })
    }

    /// Makes a folder, unless it is there.
    pub fn make_folder(&self, path: &str) -> Result<(), StoreError> {
        if self.stat(path)?.is_some() {
            return Ok(());
        }
        self.change(Step::MakeFolder(path), path, || {
            match fs::mkdirat(self.root()?, path, Mode::RWXU) {
                Err(Errno::EXIST) => Ok(()),
                result => Ok(result?),
            }
        })
    }

    /// Makes a file's content, or a folder's names, survive a power cut.
    pub fn sync(&self, path: &str) -> Result<(), StoreError> {
        self.change(Step::Sync(path), path, || self.open_at(path, OFlags::RDONLY)?.sync_all())
    }

    pub fn sync_all(&self) -> Result<(), StoreError> {
        self.change(Step::SyncAll, ".", || Ok(fs::syncfs(self.root()?)?))
    }

    /// Runs `action` as the folder's owner, if root is working in another user's folder.
    ///
    /// New files then belong to that user, and no link of theirs can lead root's writes astray.
    /// Only this thread changes its identity.
    pub fn as_owner<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
        // The second holds within another call of this.
        if !self.borrowed || !rustix::process::geteuid().is_root() {
            return action();
        }
        let own_group = rustix::process::getegid();
        set_thread_res_gid(None, self.owner.1, None)?;
        let result = set_thread_res_uid(None, self.owner.0, None)
            .and_then(|()| crate::os::core_dumps::after_change_of_user())
            .map(|()| action());
        set_thread_res_uid(None, Uid::ROOT, None)?;
        set_thread_res_gid(None, own_group, None)?;
        crate::os::core_dumps::after_change_of_user()?;
        result?
    }

    /// Opens a file. Links are followed as by [`Disk::stat`], but never to make one.
    /// A new one is for its owner alone.
    pub fn open_at(&self, path: &str, flags: OFlags) -> io::Result<File> {
        let open = |more| {
            let flags = flags | more | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
            Ok(fs::openat(self.root()?, path, flags, Mode::RUSR | Mode::WUSR)?.into())
        };
        if flags.contains(OFlags::CREATE) {
            open(OFlags::NOFOLLOW)
        } else {
            self.through_link(path, open)
        }
    }

    pub(crate) fn watch(&self, step: Step<'_>) -> io::Result<()> {
        self.watcher.as_ref().map_or(Ok(()), |watcher| watcher(step))
    }

    fn change(
        &self,
        step: Step<'_>,
        path: &str,
        action: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), StoreError> {
        self.watch(step)
            .and_then(|()| self.as_owner(action))
            .map_err(|cause| self.error(path, cause))
    }
}

fn is_link(facts: &Stat) -> bool {
    FileType::from_raw_mode(facts.st_mode).is_symlink()
}

/// Which symbolic links are followed, such as a `minions` that leads to a checkout. None is outside
/// Salt's key folders. They are followed as the folder's owner, so root fetches no secret for them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Links {
    /// In saltgate's own store, a link is damage.
    None,
    /// A key folder may be one, as from Salt 3008 on.
    Folders,
    /// A key file may be one too.
    FoldersAndFiles,
}

impl Links {
    fn cover(self, path: &str) -> bool {
        let (folder, is_covered) = match path.split_once('/') {
            Some((folder, _)) => (folder, self == Self::FoldersAndFiles),
            None => (path, self != Self::None),
        };
        is_covered
            && (folder == AUTOSIGN_STUBS || Folder::ALL.map(Folder::salt_name).contains(&folder))
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

    use super::*;

    #[test]
    fn a_file_is_opened_to_be_sure_of_it_only_where_another_host_may_have_removed_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("key");
        std::fs::write(&file, "").unwrap();
        let opens = inotify::init(CreateFlags::NONBLOCK).unwrap();
        inotify::add_watch(&opens, &file, WatchFlags::OPEN).unwrap();
        for is_remote in [false, true] {
            let disk = Disk { is_remote, ..Disk::open(folder.path(), Layout::Flat, None).unwrap() };
            assert!(disk.stat_afresh("key").unwrap().is_some());
            assert_eq!(rustix::io::read(&opens, &mut [0; 256]).is_ok(), is_remote);
        }
        assert!(Disk::open(Path::new("/proc"), Layout::Flat, None).unwrap().is_remote);
    }
}
