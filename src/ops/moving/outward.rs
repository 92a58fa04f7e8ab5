//! From one snapshot of a database into a state folder. The database is only read.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use deadpool_postgres::Transaction;
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::sign_in::KeyLocation;
use saltgate_core::state::{Disk, Folder, IMPORTED, JOINED, Layout, UNFINISHED_IMPORT};
use saltgate_core::store::Store;
use saltgate_postgres::tables::fleet::{master_pin, pinned_master};
use saltgate_postgres::tables::revocations;
use saltgate_postgres::{Database, DatabaseSettings, InDatabase, audit, tokens};
use saltgate_proto::crypto::PublicKey;
use tokio_postgres::IsolationLevel;

use super::{Moved, UNFINISHED_MOVE_OUT, aside, keys, master_key};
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
    ensure_no_node_serves(database)?;

    let copy = || {
        state.open_marker(UNFINISHED_MOVE_OUT)?;
        database.mark_in(&state)?;
        let set_aside = || aside::set_aside(&state, &aside::prepare(&state)?);
        let kept_at = (!aside::entries(&state)?.is_empty()).then(set_aside).transpose()?;
        let moved = snapshot(database, &state)?;
        state.sync_all()?;
        // In this order, or a second run would take the copied keys for the folder's own.
        for name in [JOINED, UNFINISHED_MOVE_OUT] {
            state.remove_tree(name)?;
            state.sync(".")?;
        }
        anyhow::Ok(Moved { kept_at, ..moved })
    };
    copy().context("the move is unfinished; run it again")
}

/// Copies the database of `node` into a new state folder at `path`, without the master's files.
pub fn copy_out(node: &Store, settings: &MasterKeySettings, path: &Path) -> anyhow::Result<Store> {
    let database = node.database().context("there is no database")?;
    ensure_whole(node, database, &master_key(node.disk(), settings)?)?;
    let copy = Arc::new(Disk::create_state(path, None)?);
    snapshot(database, &copy)?;
    Ok(Store::in_files(copy))
}

/// The copy would not hear of what such a node revokes, nor the node of what is revoked here.
fn ensure_no_node_serves(database: &Database) -> anyhow::Result<()> {
    let count: i64 = database.run(async |client| {
        Ok(client.query_one("SELECT count(*) FROM serving", &[]).await?.try_get(0)?)
    })?;
    ensure!(count == 0, "nodes that still serve {}: {count}; stop them first", database.url());
    Ok(())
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
    let Some(pin) = pinned_master(database)? else {
        bail!("{url} holds no fleet: no node has served it, and no move into it has finished");
    };
    ensure!(
        pin == master_pin(master),
        "the nodes of {url} have another master key than {folder}; copy master.pem and master.pub \
         from one of them"
    );
    database.check_filled()
}

fn snapshot(database: &Database, state: &Arc<Disk>) -> anyhow::Result<Moved> {
    Ok(database.run_slow(async |client| {
        let one_moment = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
        let transaction = one_moment.read_only(true).start().await?;
        let is_whole = document(&transaction, UNFINISHED_IMPORT).await?.is_none();
        ensure!(is_whole, "an import into the database has begun meanwhile");
        let keys = keys::copy_out(&transaction, state).await?;
        let tokens = tokens::copy_out(&transaction, state).await?;
        revocations::copy_out(&transaction, state).await?;
        audit::copy_out(&transaction, state).await?;
        if let Some(record) = document(&transaction, IMPORTED).await? {
            state.create(IMPORTED, &record)?;
        }
        history::copy_out(&transaction, state).await?;
        transaction.commit().await?;
        Ok(Moved { keys, tokens, kept_at: None })
    })?)
}

async fn document(transaction: &Transaction<'_>, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let query = "SELECT content FROM documents WHERE name = $1";
    Ok(transaction.query_opt(query, &[&name]).await?.map(|row| row.try_get(0)).transpose()?)
}
