//! One step on disk, which can be shown before it is taken.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use saltgate_core::os::files;
use saltgate_stock_master::user::Account;

const STAGED_PREFIX: &str = ".saltgate-";

/// Who may read a file, whatever the umask.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub mode: u32,
    pub owner: Option<u32>,
    pub group: Option<u32>,
}

impl Access {
    pub(super) const PUBLIC: Self = Self { mode: 0o644, owner: None, group: None };
}

pub(super) enum Change {
    MakeFolder {
        path: PathBuf,
        mode: u32,
        owner: Option<Account>,
    },
    /// `summary` stands for the text, which may be long or secret.
    Write {
        path: PathBuf,
        text: String,
        access: Access,
        summary: String,
    },
    Remove(PathBuf),
    RemoveIfEmpty(PathBuf),
}

impl Change {
    pub(super) fn apply(&self) -> io::Result<()> {
        match self {
            Self::MakeFolder { path, mode, owner } => make_folder(path, *mode, owner.as_ref()),
            Self::Write { path, text, access, .. } => replace(path, text, *access),
            Self::Remove(path) => files::optional(fs::remove_file(path)).map(drop),
            Self::RemoveIfEmpty(path) => match files::optional(fs::remove_dir(path)) {
                Err(error) if is_in_use(&error) => Ok(()),
                other => other.map(drop),
            },
        }
    }

    pub(super) fn path(&self) -> &Path {
        match self {
            Self::MakeFolder { path, .. } | Self::Write { path, .. } => path,
            Self::Remove(path) | Self::RemoveIfEmpty(path) => path,
        }
    }
}

/// It holds something, or has since become a mount point or a link.
fn is_in_use(error: &io::Error) -> bool {
    use io::ErrorKind::{DirectoryNotEmpty, NotADirectory, ResourceBusy};
    matches!(error.kind(), DirectoryNotEmpty | NotADirectory | ResourceBusy)
}

/// A name beside `path` for what is not finished yet.
fn staged(path: &Path) -> PathBuf {
    path.with_file_name(format!("{STAGED_PREFIX}{:016x}", rand::random::<u64>()))
}

/// The removal of what a killed run left unfinished in `folder`. A file may hold secrets.
pub(super) fn leftovers(folder: &Path) -> Vec<Change> {
    let is_staged = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix(STAGED_PREFIX));
        number.is_some_and(|it| it.len() == 16 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    let removal = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => Change::RemoveIfEmpty(entry.path()),
        _ => Change::Remove(entry.path()),
    };
    folder.read_dir().into_iter().flatten().flatten().filter(is_staged).map(removal).collect()
}

/// It gets its name last, or the next run would take a half-made folder for the user's own.
fn make_folder(path: &Path, mode: u32, owner: Option<&Account>) -> io::Result<()> {
    let staged = staged(path);
    DirBuilder::new().mode(0o700).create(&staged)?;
    let finish = || {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(&staged, flags, Mode::empty())?);
        if let Some(owner) = owner.filter(|owner| !owner.is_us()) {
            fchown(&folder, Some(owner.uid), Some(owner.gid))?;
        }
        folder.set_permissions(Permissions::from_mode(mode))?;
        fs::rename(&staged, path)
    };
    finish().inspect_err(|_| _ = fs::remove_dir(&staged))
}

/// A master that starts meanwhile sees the old file or the new: its wildcards skip dot names.
pub(super) fn replace(path: &Path, text: &str, access: Access) -> io::Result<()> {
    let staged = staged(path);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staged)?;
    let mut fill = || {
        file.write_all(text.as_bytes())?;
        fchown(&file, access.owner, access.group)?;
        file.set_permissions(Permissions::from_mode(access.mode))?;
        file.sync_all()?;
        fs::rename(&staged, path)
    };
    fill().inspect_err(|_| _ = fs::remove_file(&staged))
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path().display();
        match self {
            Self::MakeFolder { owner: None, .. } => write!(f, "create {path}/"),
            Self::MakeFolder { owner: Some(owner), mode, .. } => {
                write!(f, "create {path}/ for {}, mode {mode:o}", owner.name)
            }
            Self::Write { summary, .. } => {
                write!(f, "write  {path}")?;
                summary.lines().try_for_each(|line| write!(f, "\n         {line}"))
            }
            Self::Remove(_) => write!(f, "remove {path}"),
            Self::RemoveIfEmpty(_) => {
                write!(f, "remove {path}/, an empty folder that salt-setup made")
            }
        }
    }
}
