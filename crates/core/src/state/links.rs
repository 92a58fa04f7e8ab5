//! Symbolic links in Salt's key folders, such as a `minions` that leads to a checkout.
//!
//! They are followed as the folder's owner, so that root fetches nobody's secrets for them.

use std::io::{self, Write};
use std::path::Path;

use rustix::fs::{self, AtFlags, OFlags};
use saltgate_proto::crypto::MAX_KEY_FILE_BYTES;

use super::{AUTOSIGN_STUBS, Disk, Folder};
use crate::os::files;

/// Which links are followed. No link is ever followed outside the key folders.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Links {
    /// In saltgate's own store, a link is damage.
    None,
    /// A key folder may be one, as from Salt 3008 on.
    Folders,
    /// A key file may be one too.
    FoldersAndFiles,
}

impl Links {
    pub(super) fn cover(self, path: &str) -> bool {
        let (folder, is_covered) = match path.split_once('/') {
            Some((folder, _)) => (folder, self == Self::FoldersAndFiles),
            None => (path, self != Self::None),
        };
        is_covered
            && (folder == AUTOSIGN_STUBS || Folder::ALL.map(Folder::salt_name).contains(&folder))
    }
}

impl Disk {
    /// Puts a copy of a key file at `to`, where a rename cannot: on another file system, or for a
    /// link that might lead nowhere from there. The copy is on disk when this returns.
    pub(super) fn copy_key(&self, from: &str, to: &str, replaces: bool) -> io::Result<()> {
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
    pub(super) fn carry_key(&self, from: &str, to: &str, replaces: bool) -> io::Result<()> {
        self.copy_key(from, to, replaces)?;
        Ok(fs::unlinkat(self.root()?, from, AtFlags::empty())?)
    }
}
