//! The open folder that a [`Disk`](super::Disk)'s paths start from.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags, Stat};
use rustix::io::Errno;

pub(super) struct Root {
    open: Mutex<Open>,
    /// If this is set, the folder that has this name now is the one that counts.
    pub followed: Option<PathBuf>,
}

struct Open {
    folder: Arc<OwnedFd>,
    facts: Stat,
    /// Stays open, since another thread may hold a path that names its descriptor.
    _previous: Option<Arc<OwnedFd>>,
}

impl Root {
    /// Opens a folder, unless anyone can write to it.
    pub(super) fn open(path: &Path) -> io::Result<(Self, Stat)> {
        let open = Open::at(path)?;
        let facts = open.facts;
        Ok((Self { open: open.into(), followed: None }, facts))
    }

    pub(super) fn folder(&self) -> io::Result<Arc<OwnedFd>> {
        let named = self.followed.as_ref().map(|path| (path, fs::stat(path)));
        let mut open = self.open.lock();
        match named {
            // Root may be acting as an owner who cannot enter the folders above this one.
            None | Some((_, Err(Errno::ACCESS))) => {}
            Some((path, now)) => {
                let now = now?;
                if (now.st_dev, now.st_ino) != (open.facts.st_dev, open.facts.st_ino) {
                    *open = Open { _previous: Some(Arc::clone(&open.folder)), ..Open::at(path)? };
                    tracing::warn!(folder = %path.display(), "the folder was replaced; the new one is in use");
                }
            }
        }
        Ok(Arc::clone(&open.folder))
    }
}

impl Open {
    fn at(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = fs::open(path, flags, Mode::empty())?;
        let facts = fs::fstat(&folder)?;
        if facts.st_mode & 0o002 != 0 {
            return Err(io::Error::other("anyone can write to it; chmod it to 700"));
        }
        Ok(Self { folder: folder.into(), facts, _previous: None })
    }
}
