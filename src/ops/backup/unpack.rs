//! Unpacking a backup into staging folders, and checking what it holds.

use std::io;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rustix::fs::OFlags;
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::state::{AUTOSIGN_STUBS, Disk, FORMAT_FILE, KEYS, REVOKED};
use saltgate_core::store::Store;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::key_folder;

use super::archive::{Manifest, Member};
use super::audit_log::{Log, SavedLog};
use super::keys::SavedKeys;
use super::swap::make_parents;
use crate::history::{self, DATABASE};

/// A backup, unpacked and checked.
pub(super) struct Saved {
    pub state: Arc<Disk>,
    /// The folder whose keys count: the state folder, or a stock master's key folder.
    pub key_folder: Store,
    pub keys: SavedKeys,
    pub log: SavedLog,
    /// The state folder that it is restored into has signed it.
    pub is_own: bool,
}

/// Writes one file of the backup into the folder for its part.
pub(super) fn unpack(
    folders: &[Arc<Disk>],
    manifest: &Manifest,
    member: Member<'_>,
) -> anyhow::Result<()> {
    ensure_same_kind(manifest, folders)?;
    let Member { part, path, modified, content } = member;
    let disk =
        folders.get(part as usize).context("it has files that its manifest does not name")?;
    make_parents(disk, path)?;
    let mut write = || {
        let new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mut file = disk.as_owner(|| disk.open_at(path, new))?;
        io::copy(content, &mut file)?;
        // These files hold nothing but their time.
        let is_dated = [AUTOSIGN_STUBS, REVOKED].iter().any(|folder| path.starts_with(folder));
        if is_dated { file.set_modified(modified) } else { Ok(()) }
    };
    write().with_context(|| format!("cannot unpack {}", Escaped(path.as_bytes())))
}

/// Checks all that is in the unpacked folders.
pub(super) fn check(
    settings: &MasterKeySettings,
    manifest: &Manifest,
    folders: &[Arc<Disk>],
    is_own: bool,
) -> anyhow::Result<Saved> {
    ensure_same_kind(manifest, folders)?;
    let state = Arc::clone(&folders[0]);
    ensure!(state.stat(FORMAT_FILE)?.is_some(), "it holds no state folder");
    state.make_folder(KEYS)?;
    // This checks its format.
    Disk::open_state(&state.short_path("."))?;
    state.stat(DATABASE)?.map(|_| history::check_copy(&state.path().join(DATABASE))).transpose()?;
    // The last folder is the one whose keys count.
    let (mut key_folder, mut keys, mut finger) = (Store::in_files(Arc::clone(&state)), None, None);
    for folder in folders {
        key_folder = Store::in_files(Arc::clone(folder));
        finger = key_folder::master_finger(folder, settings)?;
        keys = Some(SavedKeys::read(&key_folder)?);
    }
    ensure!(finger == manifest.master_finger, "it lacks the master key that its manifest names");
    let log = SavedLog::new(Log::of_folder(&state)?, &manifest.taken)?;
    Ok(Saved { state, key_folder, keys: keys.unwrap_or_default(), log, is_own })
}

fn ensure_same_kind(manifest: &Manifest, folders: &[Arc<Disk>]) -> anyhow::Result<()> {
    match (manifest.stock_master, folders.len() > 1) {
        (true, false) => bail!("it holds a stock master's keys, so give --salt-config"),
        (false, true) => bail!(
            "it holds saltgate's own keys; restore it into a new --state-dir without --salt-config, \
             and `saltgate export` it for a stock master"
        ),
        _ => Ok(()),
    }
}
