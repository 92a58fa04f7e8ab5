//! The state folder's note that there has been an autoreject file.
//!
//! It names no path, so a setting that is changed to a mistyped name lets nobody in either.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::files;
use crate::state::{Disk, Layout};

pub const RULE_FILES: &str = "rule-files";
const CONTENT: &str = "saltgate rule files 1\nautoreject_file\n";

pub(super) struct Record {
    state_dir: PathBuf,
    seen: AtomicBool,
    saved: AtomicBool,
    has_complained: AtomicBool,
}

impl Record {
    pub(super) fn read(state_dir: &Path) -> Self {
        // Whatever it holds, since a damaged or newer record must not let anyone in.
        let found = files::optional(state_dir.join(RULE_FILES).symlink_metadata());
        let [seen, saved] = [!matches!(found, Ok(None)); 2].map(AtomicBool::new);
        Self { state_dir: state_dir.into(), seen, saved, has_complained: false.into() }
    }

    pub(super) fn is_seen(&self) -> bool {
        self.seen.load(Relaxed)
    }

    pub(super) fn note_seen(&self) {
        self.seen.store(true, Relaxed);
    }

    /// Writes the file if it is owed. After a failure, the next call tries again.
    pub(super) fn save(&self) {
        if self.is_seen() && !self.saved.load(Relaxed) {
            let write = |disk: Disk| Ok(disk.replace_file(RULE_FILES, CONTENT.as_bytes())?);
            self.saved.store(self.change(write), Relaxed);
        }
    }

    /// For when the setting is gone.
    pub(super) fn forget(&self) {
        if self.seen.swap(false, Relaxed) {
            self.change(|disk| Ok(disk.remove(RULE_FILES).and_then(|()| disk.sync("."))?));
        }
    }

    /// Says whether it worked.
    fn change(&self, action: impl FnOnce(Disk) -> anyhow::Result<()>) -> bool {
        let result = Disk::open_as_it_is(&self.state_dir, Layout::Hashed).and_then(action);
        let Err(error) = result else { return true };
        if !self.has_complained.swap(true, Relaxed) {
            let error = format!("{error:#}");
            tracing::error!(error, "cannot record whether there is an autoreject file");
        }
        false
    }
}
