//! One step on disk, which can be shown before it is taken.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::files;
use crate::salt::user::Account;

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
            Self::MakeFolder { path, mode, owner } => {
                DirBuilder::new().mode(0o700).create(path)?;
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
                if let Some(owner) = owner.as_ref().filter(|owner| !owner.is_us()) {
                    fchown(&folder, Some(owner.uid), Some(owner.gid))?;
                }
                folder.set_permissions(Permissions::from_mode(*mode))
            }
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

/// A master that starts meanwhile sees the old file or the new: its wildcards skip dot names.
fn replace(path: &Path, text: &str, access: Access) -> io::Result<()> {
    let staged = path.with_file_name(format!(".saltgate-{:016x}", rand::random::<u64>()));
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
            Self::RemoveIfEmpty(_) => write!(f, "remove {path}/ if it is empty"),
        }
    }
}
