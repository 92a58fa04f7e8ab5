//! From a state folder into a database: one transaction, and then the files are set aside.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::sign_in::KeyLocation;
use saltgate_core::state::{Disk, FORMAT_FILE, IMPORTED, REPLACED, Shard, TOKENS};
use saltgate_postgres::moving::{self, Copied, MOVED_IN, UNFINISHED};
use saltgate_postgres::{Database, DatabaseSettings, InDatabase};

use super::{Moved, UNFINISHED_MOVE_OUT, aside, master_key};
use crate::history;
use crate::ops::import::MAX_LEDGER_BYTES;
use crate::ops::state_files::paths_in;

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
        let kept_at = aside::set_aside(&state, &folder).context(UNFINISHED)?;
        return Ok(Moved { copied: Copied::default(), kept_at: Some(kept_at) });
    }

    let _locks = keep_commands_out(&state)?;
    let imported = state.read(IMPORTED, MAX_LEDGER_BYTES).context("nothing is moved")?;
    let imported = imported.as_ref().map(|file| &file.bytes[..]);
    let (copied, folder) =
        moving::copy_in(database, &state, &master, imported, async |transaction| {
            history::copy_in(&state, transaction).await?;
            Ok(aside::prepare(&state)?)
        })?;
    Ok(Moved { copied, kept_at: Some(aside::set_aside(&state, &folder).context(UNFINISHED)?) })
}

/// The folder for the old files, if the database holds this state folder's keys already.
fn earlier_move(state: &Disk, database: &Database) -> anyhow::Result<Option<String>> {
    let Some(named) = database.document(MOVED_IN)? else { return Ok(None) };
    Ok(paths_in(state, REPLACED)?.into_iter().find(|path| path.as_bytes() == named))
}

/// `key` and `token` do not claim the folder, and what they revoked after the copy would be lost.
fn keep_commands_out(state: &Disk) -> anyhow::Result<Vec<File>> {
    let shards = Shard::all().map(|shard| state.lock_shard(shard));
    let tokens = |_| state.lock(state.open_folder(TOKENS)?, TOKENS, File::try_lock);
    Ok(shards.chain(state.stat(TOKENS)?.map(tokens)).collect::<Result<_, _>>()?)
}
