//! Moving a state folder's keys, tokens, audit log and history into a database, and back out.
//!
//! While either move is under way, the folder is marked as a node's and also holds key files. No
//! daemon serves such a folder. So a move that is cut short can simply be run again.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use saltgate_core::audit::AUDITED_KEYS;
use saltgate_core::secrets::master_files::{MASTER, MasterKeySettings};
use saltgate_core::secrets::saved::SavedPair;
use saltgate_core::sign_in::KeyLocation;
use saltgate_core::state::{
    AUDIT, Disk, FORMAT_FILE, Folder, IMPORTED, INSTANCES, JOINED, KEY_RECORD, KEYS, Layout,
    REPLACED, REVOKED, Shard, StoreError, TOKENS,
};
use saltgate_core::store::Store;
use saltgate_postgres::moving::{self, Copied, MOVED_IN, UNFINISHED};
use saltgate_postgres::{Database, DatabaseSettings, InDatabase};
use saltgate_proto::crypto::PublicKey;
use saltgate_stock_master::key_folder;
use serde::Serialize;

use super::import::MAX_LEDGER_BYTES;
use super::state_files::paths_in;
use crate::history::{self, HISTORY};

/// While this empty file and the mark are both there, the folder's key files are half a copy.
const UNFINISHED_MOVE_OUT: &str = "unfinished-move-out";

#[derive(Serialize)]
pub struct Moved {
    /// Its `keys` are empty if an earlier run copied everything.
    #[serde(flatten)]
    pub copied: Copied,
    /// Where the folder's own files are now, if it had any.
    pub kept_at: Option<PathBuf>,
}

/// Moves the state folder's keys, tokens, audit log and history into the database.
pub fn move_in(
    state_dir: &Path,
    database: &DatabaseSettings,
    settings: &MasterKeySettings,
) -> anyhow::Result<Moved> {
    let is_set_up = state_dir.join(FORMAT_FILE).exists();
    ensure!(is_set_up, "{} is no state folder (see --state-dir)", state_dir.display());
    let state = Arc::new(Disk::open_state(state_dir)?);
    state.ensure_no_master()?;
    let _claim = state.claim()?;
    let master = master_key(&state, settings)?;
    let node = database.store_of(Arc::clone(&state))?;
    let database = node.database().context("there is no database")?;
    let is_marked = state.joined()?.is_some();
    if state.stat(UNFINISHED_MOVE_OUT)?.is_some() {
        ensure!(!is_marked, "a move out is unfinished; run `saltgate store move-out` again");
        state.remove(UNFINISHED_MOVE_OUT)?;
    }
    if is_marked && let Some(folder) = earlier_move(&state, database)? {
        let kept_at = set_aside(&state, &folder).context(UNFINISHED)?;
        return Ok(Moved { copied: Copied::default(), kept_at: Some(kept_at) });
    }

    let _locks = keep_commands_out(&state)?;
    let imported = state.read(IMPORTED, MAX_LEDGER_BYTES).context("nothing is moved")?;
    let imported = imported.as_ref().map(|file| &file.bytes[..]);
    let (copied, folder) =
        moving::copy_in(database, &state, &master, imported, async |transaction| {
            history::copy_in(&state, transaction, None).await?;
            Ok(make_aside_folder(&state)?)
        })?;
    Ok(Moved { copied, kept_at: Some(set_aside(&state, &folder).context(UNFINISHED)?) })
}

/// The folder for the old files, if the database holds this state folder's keys already.
fn earlier_move(state: &Disk, database: &Database) -> anyhow::Result<Option<String>> {
    let Some(named) = database.document(MOVED_IN)? else { return Ok(None) };
    Ok(paths_in(state, REPLACED)?.into_iter().find(|path| path.as_bytes() == named))
}

/// `key` and `token` do not claim the folder, and what they revoked after the copy would be lost.
fn keep_commands_out(state: &Disk) -> anyhow::Result<Vec<File>> {
    let shards = Shard::all().map(|shard| state.lock_shard(shard));
    Ok(shards.chain(lock_tokens(state).transpose()).collect::<Result<_, _>>()?)
}

pub(super) fn lock_tokens(state: &Disk) -> Result<Option<File>, StoreError> {
    let lock = |_| state.lock(state.open_folder(TOKENS)?, TOKENS, File::try_lock);
    state.stat(TOKENS)?.map(lock).transpose()
}

/// Makes a file store of a state folder that holds the fleet's master key and no minion key.
pub fn move_out(
    state_dir: &Path,
    database: &DatabaseSettings,
    settings: &MasterKeySettings,
) -> anyhow::Result<Moved> {
    let master = master_key(&Disk::open_as_it_is(state_dir, Layout::Hashed)?, settings)?;
    let state = Arc::new(Disk::create_state(state_dir, None)?);
    state.ensure_no_master()?;
    let _claim = state.claim()?;
    let node = database.store_of(Arc::clone(&state))?;
    let database = node.database().context("there is no database")?;
    if state.joined()?.is_none() || state.stat(UNFINISHED_MOVE_OUT)?.is_none() {
        ensure_no_keys(&state)?;
    }
    ensure_whole(&node, database, &master)?;
    moving::ensure_no_node_serves(database)?;

    let copy = || {
        state.open_marker(UNFINISHED_MOVE_OUT)?;
        database.mark_in(&state)?;
        let clear = || set_aside(&state, &make_aside_folder(&state)?);
        let kept_at = (!to_set_aside(&state)?.is_empty()).then(clear).transpose()?;
        let copied = moving::copy_out(database, &state, history::copy_out)?;
        state.sync_all()?;
        // In this order, or a second run would take the copied keys for the folder's own.
        for name in [JOINED, UNFINISHED_MOVE_OUT] {
            state.remove_tree(name)?;
            state.sync(".")?;
        }
        anyhow::Ok(Moved { copied, kept_at })
    };
    copy().context(UNFINISHED)
}

/// Copies the database of `node` into a new state folder at `path`, without the master's files.
pub fn copy_out(node: &Store, settings: &MasterKeySettings, path: &Path) -> anyhow::Result<Store> {
    let database = node.database().context("there is no database")?;
    ensure_whole(node, database, &master_key(node.disk(), settings)?)?;
    let copy = Arc::new(Disk::create_state(path, None)?);
    moving::copy_out(database, &copy, history::copy_out)?;
    Ok(Store::in_files(copy))
}

fn ensure_no_keys(state: &Arc<Disk>) -> anyhow::Result<()> {
    let files = Store::in_files(Arc::clone(state));
    for folder in Folder::ALL {
        ensure!(
            files.list(folder)?.is_empty(),
            "{} holds minion keys of its own; if `saltgate store move-in` was cut short, run it \
             again, or else name a new folder with just master.pem and master.pub",
            state.path().display()
        );
    }
    Ok(())
}

/// Fails unless the database holds all the keys of this master's fleet.
fn ensure_whole(node: &Store, database: &Database, master: &PublicKey) -> anyhow::Result<()> {
    let (url, folder) = (database.url(), node.disk().path().display());
    let Some(is_same) = database.is_pinned_to(master)? else {
        bail!("{url} holds no fleet: no node has served it, and no move into it has finished");
    };
    ensure!(
        is_same,
        "the nodes of {url} have another master key than {folder}; copy master.pem and master.pub \
         from one of them"
    );
    database.check_filled()
}

fn master_key(state: &Disk, settings: &MasterKeySettings) -> anyhow::Result<PublicKey> {
    key_folder::master_finger(state, settings)?;
    let pair = SavedPair::in_folder(MASTER, state.path(), settings)?;
    let folder = state.path().display();
    let missing = || format!("{folder} holds no master key; copy master.pem and master.pub there");
    Ok(pair.with_context(missing)?.key)
}

/// Makes, durably, a new folder for the files that a move makes useless. None of them is deleted.
pub(super) fn make_aside_folder(state: &Disk) -> Result<String, StoreError> {
    let folder = format!("{REPLACED}/{}", Disk::name_for_now());
    [REPLACED, &folder].into_iter().try_for_each(|path| state.make_folder(path))?;
    [REPLACED, "."].into_iter().try_for_each(|path| state.sync(path))?;
    Ok(folder)
}

/// What there is to set aside. The keys come last, so that no node starts until all is done.
fn to_set_aside(state: &Disk) -> Result<Vec<String>, StoreError> {
    // A shard at a time, because a state folder without its `keys` cannot be opened.
    let shards = Shard::all().map(Shard::path);
    let whole = [TOKENS, REVOKED, INSTANCES, AUDIT, AUDITED_KEYS, KEY_RECORD, HISTORY, IMPORTED];
    let all = whole.map(String::from).into_iter().chain(shards);
    all.filter_map(|path| state.stat(&path).map(|found| found.map(|_| path)).transpose()).collect()
}

fn set_aside(state: &Disk, folder: &str) -> Result<PathBuf, StoreError> {
    state.make_folder(&format!("{folder}/{KEYS}"))?;
    for path in to_set_aside(state)? {
        state.rename_over(&path, &format!("{folder}/{path}"))?;
    }
    state.sync_all()?;
    Ok(state.path().join(folder))
}
