//! Asking a stock master for a new publish key.
//!
//! Removing a key file does not stop that minion reading jobs. Only a rotation does, and not
//! every tool that removes keys asks for one.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use saltgate_core::revoker::{MasterBehind, Owed};
use saltgate_core::state::Disk;
use saltgate_proto::id::MinionId;

use crate::engine::Engine;
use crate::minion_cache::purge;
use crate::sessions::SessionFiles;

/// The file in `cachedir` that the master looks for in each round of maintenance.
pub(crate) const REQUEST: &str = ".dfn";
/// The master insists on this very mode.
const REQUEST_MODE: u32 = 0o400;
/// `salt-key` asks by itself after its last deletion, so it is given this long.
const QUIET: Duration = Duration::from_secs(2);
/// Deletions that never pause are still acted on after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(7);

/// Leaves a request for a rotation, unless one is there. `master_id` must be the master's own:
/// from 3007 a request with another is never acted on, and blocks all later ones.
pub fn request(cachedir: &Path, master_id: &str) -> anyhow::Result<bool> {
    let disk = Disk::open_shared(cachedir)?;
    if is_pending(&disk, master_id) {
        return Ok(false);
    }
    disk.sweep_staging()?;
    let staged = disk.staging_name();
    let place = || {
        disk.create(&staged, master_id.as_bytes())?;
        let mode = Permissions::from_mode(REQUEST_MODE);
        disk.as_owner(|| std::fs::set_permissions(disk.short_path(&staged), mode))?;
        anyhow::Ok(disk.rename_over(&staged, REQUEST)?)
    };
    place().inspect_err(|_| drop(disk.remove(&staged))).map(|()| true)
}

/// Whether a request is there that the master will act on. On 3006 it may name nobody.
fn is_pending(disk: &Disk, master_id: &str) -> bool {
    let mode = disk.short_path(REQUEST).metadata().map(|file| file.permissions().mode() & 0o7777);
    let file = disk.read(REQUEST, master_id.len()).ok().flatten();
    mode.is_ok_and(|mode| mode == REQUEST_MODE)
        && file.is_some_and(|file| file.bytes.is_empty() || file.bytes == master_id.as_bytes())
}

/// What the master that runs now wants after a revocation.
#[derive(Clone, Default)]
pub struct RotationTerms {
    /// Whether saltgate asks for rotations at all.
    pub is_wanted: bool,
    /// The id of the master that was last heard from.
    pub master_id: Option<String>,
    pub engine: Option<Arc<Engine>>,
    /// The master is hurried once in this time at most, since each rotation starts a storm.
    pub merge_window: Duration,
    pub preserve_minion_cache: bool,
}

/// Asks for a rotation when the revoker finds that a key has left the master's folder.
pub struct MasterRotation {
    request: PathBuf,
    cachedir: PathBuf,
    terms: Arc<Mutex<RotationTerms>>,
    /// Whether a request is there that the engine has not been told of.
    must_hurry: bool,
    hurried_at: Option<Instant>,
}

impl MasterRotation {
    pub fn new(cachedir: &Path, terms: Arc<Mutex<RotationTerms>>) -> Self {
        let (request, cachedir) = (cachedir.join(REQUEST), cachedir.into());
        Self { request, cachedir, terms, must_hurry: false, hurried_at: None }
    }
}

/// Whether it is time to ask for the rotation that is `owed`.
pub(crate) fn is_due(Owed { first, latest, is_urgent }: Owed, is_stopping: bool) -> bool {
    is_stopping || is_urgent || latest.elapsed() >= QUIET || first.elapsed() >= LONGEST_WAIT
}

pub(crate) fn ask(cachedir: &Path, master_id: &str) -> anyhow::Result<()> {
    if request(cachedir, master_id)? {
        tracing::info!("an accepted key is gone, so the master is asked for a new publish key");
    }
    Ok(())
}

pub(crate) fn has_session(cachedir: &Path, id: &MinionId) -> bool {
    SessionFiles::open(cachedir).is_ok_and(|files| matches!(files.identity(id), Ok(Some(_))))
}

impl MasterBehind for MasterRotation {
    fn rotate(&mut self, owed: Option<Owed>, is_stopping: bool) -> anyhow::Result<bool> {
        let RotationTerms { is_wanted, master_id, engine, merge_window, .. } =
            self.terms.lock().clone();
        let is_due = owed.is_some_and(|owed| is_due(owed, is_stopping));
        if is_wanted && is_due {
            let id = master_id
                .context("the master's id is unknown without its engine; restart the master")?;
            ask(&self.cachedir, &id)?;
            self.must_hurry = true;
        }
        // Left alone, the master would take up to its loop_interval, a minute by default.
        let may_hurry =
            is_stopping || self.hurried_at.is_none_or(|at| at.elapsed() >= merge_window);
        if self.must_hurry && may_hurry && engine.is_some_and(|engine| engine.hurry().is_ok()) {
            (self.must_hurry, self.hurried_at) = (false, Some(Instant::now()));
        }
        Ok(is_due || !is_wanted)
    }

    fn request_file(&self) -> Option<&Path> {
        Some(&self.request)
    }

    fn has_session(&self, id: &MinionId) -> bool {
        has_session(&self.cachedir, id)
    }

    fn forget(&self, id: &MinionId) {
        let purge = || {
            Disk::open_shared(&self.cachedir)
                .ok()
                .map(|it| it.as_owner(|| purge(&self.cachedir, id)))
        };
        if !self.terms.lock().preserve_minion_cache
            && let Some(Err(error)) = purge()
        {
            tracing::warn!(id = id.to_string(), %error, "cannot clear a deleted minion from the cache");
        }
    }
}
