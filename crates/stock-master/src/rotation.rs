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

use crate::cluster_rotation::ClusterRotation;
use crate::engine::Engine;
use crate::sessions::SessionFiles;
use crate::settings::MasterSettings;

/// The file in `cachedir` that the master looks for in each round of maintenance.
const REQUEST: &str = ".dfn";
/// The master insists on this very mode.
const REQUEST_MODE: u32 = 0o400;
/// `salt-key` asks by itself after its last deletion, so it is given this long.
const QUIET: Duration = Duration::from_secs(2);
/// Deletions that never pause are still acted on after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(7);
/// In a cluster, another member's request is left to that member for this long. It may be down.
const PATIENCE_WITH_A_PEER: Duration = Duration::from_secs(7);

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
}

/// Asks for a rotation when the revoker finds that a key has left the master's folder.
pub struct MasterRotation {
    request: PathBuf,
    cachedir: PathBuf,
    terms: Arc<Mutex<RotationTerms>>,
    /// Whether a request is there that the engine has not been told of.
    must_hurry: bool,
    hurried_at: Option<Instant>,
    cluster: Option<ClusterRotation>,
}

impl MasterRotation {
    pub fn new(settings: &MasterSettings, terms: Arc<Mutex<RotationTerms>>) -> Self {
        let (request, cachedir) = (settings.cachedir.join(REQUEST), settings.cachedir.clone());
        let cluster = settings.cluster.as_ref().map(|it| ClusterRotation::new(&it.pki_dir));
        Self { request, cachedir, terms, must_hurry: false, hurried_at: None, cluster }
    }

    /// Whether the request is another member's, which that member may be about to act on.
    fn is_left_to_a_peer(&self, master_id: Option<&str>) -> bool {
        let disk = Disk::open_shared(&self.cachedir).ok();
        let request = disk.and_then(|disk| disk.read(REQUEST, 1024).ok()?);
        request.is_some_and(|file| {
            Some(&file.bytes[..]) != master_id.map(str::as_bytes)
                && file.identity.age() < PATIENCE_WITH_A_PEER
        })
    }
}

impl MasterBehind for MasterRotation {
    fn rotate(&mut self, owed: Option<Owed>, is_stopping: bool) -> anyhow::Result<bool> {
        let RotationTerms { is_wanted, master_id, engine, merge_window } =
            self.terms.lock().clone();
        let is_due = owed.is_some_and(|Owed { first, latest }| {
            is_stopping || latest.elapsed() >= QUIET || first.elapsed() >= LONGEST_WAIT
        });
        // Left alone, the master would take up to its loop_interval, a minute by default.
        let may_hurry =
            is_stopping || self.hurried_at.is_none_or(|at| at.elapsed() >= merge_window);
        let acts = (is_wanted && is_due) || (self.must_hurry && may_hurry);
        let waits = acts && self.cluster.is_some() && self.is_left_to_a_peer(master_id.as_deref());
        if let Some(cluster) = &mut self.cluster {
            cluster.look();
            if owed.is_some_and(|owed| cluster.has_rotated_since(owed.latest)) {
                return Ok(true);
            }
            if waits || (acts && !cluster.take_turn()?) {
                return Ok(false);
            }
        }
        if is_wanted && is_due {
            let id = master_id
                .context("the master's id is unknown without its engine; restart the master")?;
            if request(&self.cachedir, &id)? {
                tracing::info!(
                    "an accepted key is gone, so the master is asked for a new publish key"
                );
            }
            self.must_hurry = true;
        }
        if self.must_hurry && may_hurry && engine.is_some_and(|engine| engine.hurry().is_ok()) {
            (self.must_hurry, self.hurried_at) = (false, Some(Instant::now()));
        }
        Ok(is_due || !is_wanted)
    }

    fn request_file(&self) -> &Path {
        &self.request
    }

    fn has_session(&self, id: &MinionId) -> bool {
        SessionFiles::open(&self.cachedir)
            .is_ok_and(|files| matches!(files.identity(id), Ok(Some(_))))
    }
}
