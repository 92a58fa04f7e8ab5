//! From one snapshot of a database into a state folder. The database is only read.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::sign_in::KeyLocation;
use saltgate_core::state::{Disk, Folder, JOINED, Layout};
use saltgate_core::store::Store;
use saltgate_postgres::{Database, DatabaseSettings, InDatabase, moving};
use saltgate_proto::crypto::PublicKey;

use super::{Moved, UNFINISHED_MOVE_OUT, aside, master_key};
use crate::history;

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
        let set_aside = || aside::set_aside(&state, &aside::prepare(&state)?);
        let kept_at = (!aside::entries(&state)?.is_empty()).then(set_aside).transpose()?;
        let copied = moving::copy_out(database, &state, history::copy_out)?;
        state.sync_all()?;
        // In this order, or a second run would take the copied keys for the folder's own.
        for name in [JOINED, UNFINISHED_MOVE_OUT] {
            state.remove_tree(name)?;
            state.sync(".")?;
        }
        anyhow::Ok(Moved { copied, kept_at })
    };
    copy().context(moving::UNFINISHED)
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
