//! Where damage is kept: `quarantine/<run>/<the path that it had>`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use saltgate_core::state::Disk;

use crate::ops::state_files::QUARANTINE;

/// One run's folder. It is made when first needed. Unlike `Disk`, it takes names that are no text.
pub(super) struct Quarantine<'a> {
    disk: &'a Disk,
    folder: PathBuf,
}

impl<'a> Quarantine<'a> {
    pub(super) fn new(disk: &'a Disk) -> Self {
        let seconds = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let run = format!("{seconds}-{:08x}", rand::random::<u32>());
        Self { disk, folder: Path::new(QUARANTINE).join(run) }
    }

    /// Moves whatever is at `path` here, and says where it is now.
    pub(super) fn take(&self, path: &Path) -> anyhow::Result<PathBuf> {
        self.relocate(path, |from, to| fs::rename(from, to))
    }

    /// The same, but leaves `text` in its place. At no moment is the name free.
    pub(super) fn swap(&self, path: &Path, text: &[u8]) -> anyhow::Result<PathBuf> {
        self.relocate(path, |from, to| {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(to)?;
            file.write_all(text).and_then(|()| file.sync_all())?;
            match renameat_with(CWD, from, CWD, to, RenameFlags::EXCHANGE) {
                // NFS and older ZFS lack the flag.
                Err(Errno::INVAL) => {
                    let spare = self.absolute(&self.folder.join("placeholder"));
                    fs::rename(to, &spare)?;
                    fs::hard_link(from, to)?;
                    fs::rename(spare, from)
                }
                result => Ok(result?),
            }
        })
    }

    fn relocate(
        &self,
        path: &Path,
        move_it: impl FnOnce(&Path, &Path) -> io::Result<()>,
    ) -> anyhow::Result<PathBuf> {
        let kept_at = self.folder.join(path);
        let [old_home, new_home] = [path, &kept_at].map(|path| path.parent().unwrap_or(path));
        let sync = |folder: &Path| File::open(self.absolute(folder))?.sync_all();
        self.disk.as_owner(|| {
            DirBuilder::new().recursive(true).mode(0o700).create(self.absolute(new_home))?;
            new_home.ancestors().skip(1).try_for_each(sync)?;
            move_it(&self.absolute(path), &self.absolute(&kept_at))?;
            [new_home, old_home].into_iter().try_for_each(sync)
        })?;
        Ok(kept_at)
    }

    /// The owner may be unable to reach the state folder by its own path.
    fn absolute(&self, path: &Path) -> PathBuf {
        self.disk.short_path(".").join(path)
    }
}
