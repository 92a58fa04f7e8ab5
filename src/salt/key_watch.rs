//! Hears which files in a stock master's key folders are touched, by whomever.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::id::MinionId;
use crate::store::{Disk, Folder, Store};

/// One thing that happened.
pub(super) enum Touch<'a> {
    /// This id's file was written, moved or deleted.
    Key(MinionId),
    /// This name was deleted from a folder given to [`KeyWatch::add_deletions`].
    Deletion(&'a [u8]),
}

pub(super) struct KeyWatch {
    /// Opened at each use, because it may be replaced whole.
    pub pki_dir: PathBuf,
    inotify: OwnedFd,
    /// Each folder has no watch while it is missing, or after events were lost.
    watches: Vec<(Folder, Option<i32>)>,
}

impl KeyWatch {
    /// It hears nothing before [`KeyWatch::find_again`].
    pub(super) fn new(pki_dir: &Path, folders: &[Folder]) -> std::io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let watches = folders.iter().map(|&folder| (folder, None)).collect();
        Ok(Self { pki_dir: pki_dir.into(), inotify, watches })
    }

    /// Reports deletions from another folder too, in order with the keys, if it is there.
    pub(super) fn add_deletions(&self, folder: &Path) {
        let _ = inotify::add_watch(&self.inotify, folder, WatchFlags::DELETE);
    }

    /// Calls `visit` with all that has happened since the last call, in order.
    pub(super) fn drain(&mut self, mut visit: impl FnMut(Touch<'_>)) {
        let (mut buffer, mut lost_track) = ([MaybeUninit::uninit(); 16 * 1024], false);
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let name = event.file_name().map(std::ffi::CStr::to_bytes).unwrap_or_default();
            let losses = ReadFlags::QUEUE_OVERFLOW | ReadFlags::MOVE_SELF | ReadFlags::IGNORED;
            if event.events().intersects(losses) {
                lost_track = true;
            } else if self.watches.iter().any(|(_, watch)| *watch == Some(event.wd())) {
                MinionId::stored(name).into_iter().for_each(|id| visit(Touch::Key(id)));
            } else {
                visit(Touch::Deletion(name));
            }
        }
        self.watches.iter_mut().filter(|_| lost_track).for_each(|(_, watch)| *watch = None);
    }

    /// Whether any file in `folder` may have changed unheard.
    pub(super) fn has_lost(&self, folder: Folder) -> bool {
        self.watches.contains(&(folder, None))
    }

    /// Watches whichever folder now has this one's name, and lists it.
    pub(super) fn find_again(&mut self, folder: Folder) -> anyhow::Result<BTreeSet<MinionId>> {
        let changes = WatchFlags::CLOSE_WRITE
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF;
        let path = self.pki_dir.join(folder.salt_name());
        let found = inotify::add_watch(&self.inotify, &path, changes);
        let found = found.with_context(|| format!("cannot watch {}", path.display()))?;
        let ids = Store::new(Disk::open_shared(&self.pki_dir)?).list(folder)?;
        let places = self.watches.iter_mut().filter(|(watched, _)| *watched == folder);
        places.for_each(|(_, watch)| *watch = Some(found));
        Ok(ids)
    }
}
