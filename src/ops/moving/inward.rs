//! From a state folder into a database: one transaction, and then the files are set aside.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use deadpool_postgres::Transaction;
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::sign_in::KeyLocation;
use saltgate_core::state::{Disk, FORMAT_FILE, IMPORTED, REPLACED, Shard, TOKENS};
use saltgate_core::store::Store;
use saltgate_postgres::keys::UNFINISHED_MOVE_IN;
use saltgate_postgres::tables::fleet::{check_master, pin_master, renew_publish_seed};
use saltgate_postgres::tables::revocations;
use saltgate_postgres::{Database, DatabaseSettings, InDatabase, audit, tokens};
use saltgate_proto::crypto::PublicKey;

use super::{Moved, UNFINISHED_MOVE_OUT, aside, keys, master_key};
use crate::history;

/// The document that names the folder for the old files. Only the state folder that was moved has
/// one of that name, so a second run can tell that the first one's transaction stands.
const MOVED_IN: &str = "moved-in";
const UNFINISHED: &str = "the move is unfinished; run it again";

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
        return Ok(Moved { kept_at: Some(kept_at), ..Moved::default() });
    }

    let _locks = keep_commands_out(&state)?;
    close_to_nodes(database, &master).context("nothing is moved")?;
    let mut may_be_marked = false;
    let copied = database.run_slow(async |client| {
        let transaction = client.transaction().await?;
        let moved = copy_in(&state, &transaction, &master).await?;
        let folder = aside::prepare(&state)?;
        let note = "UPDATE documents SET name = $1, content = $2 WHERE name = $3";
        let noted = transaction
            .execute(note, &[&MOVED_IN, &folder.as_bytes(), &UNFINISHED_MOVE_IN])
            .await?;
        ensure!(noted == 1, "another move into the database got there first");
        // Before the commit, and no sooner: a move that is refused leaves the folder in use.
        may_be_marked = true;
        database.mark_in(&state)?;
        transaction.commit().await?;
        Ok((moved, folder))
    });
    let (moved, folder) =
        copied.context(if may_be_marked { UNFINISHED } else { "nothing is moved" })?;
    Ok(Moved { kept_at: Some(aside::set_aside(&state, &folder).context(UNFINISHED)?), ..moved })
}

/// Until the move stands, no node may join the empty database and leave every id open to claim.
fn close_to_nodes(database: &Database, master: &PublicKey) -> anyhow::Result<()> {
    check_master(database, master).context("the database is another fleet's")?;
    Ok(database.run(async |client| {
        let transaction = client.transaction().await?;
        ensure_empty(&transaction).await?;
        let old = [MOVED_IN, UNFINISHED_MOVE_IN];
        transaction.execute("DELETE FROM documents WHERE name = ANY($1)", &[&&old[..]]).await?;
        transaction
            .execute("INSERT INTO documents VALUES ($1, '')", &[&UNFINISHED_MOVE_IN])
            .await?;
        Ok(transaction.commit().await?)
    })?)
}

/// Takes the lock on the keys too.
async fn ensure_empty(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    transaction.batch_execute("SELECT FROM fleet FOR UPDATE").await?;
    let look = "SELECT EXISTS (SELECT FROM keys) OR EXISTS (SELECT FROM tokens)";
    let is_in_use: bool = transaction.query_one(look, &[]).await?.try_get(0)?;
    ensure!(!is_in_use, "the database holds keys or tokens already; move into an empty one");
    Ok(())
}

/// The folder for the old files, if the database holds this state folder's keys already.
fn earlier_move(state: &Disk, database: &Database) -> anyhow::Result<Option<String>> {
    let Some(named) = database.document(MOVED_IN)? else { return Ok(None) };
    let mut folder = None;
    state.list(REPLACED, |name| {
        let path = format!("{}/{}", REPLACED, String::from_utf8_lossy(name));
        folder = folder.take().or((path.as_bytes() == named).then_some(path));
    })?;
    Ok(folder)
}

/// `key` and `token` do not claim the folder, and what they revoked after the copy would be lost.
fn keep_commands_out(state: &Arc<Disk>) -> anyhow::Result<Vec<File>> {
    let files = Store::in_files(Arc::clone(state));
    let shards = Shard::all().map(|shard| files.disk().lock_shard(shard));
    let tokens = |_| state.lock(state.open_folder(TOKENS)?, TOKENS, File::try_lock);
    Ok(shards.chain(state.stat(TOKENS)?.map(tokens)).collect::<Result<_, _>>()?)
}

async fn copy_in(
    state: &Arc<Disk>,
    transaction: &Transaction<'_>,
    master: &PublicKey,
) -> anyhow::Result<Moved> {
    ensure_empty(transaction).await?;
    pin_master(transaction, master).await?;
    renew_publish_seed(transaction).await?;

    let keys = keys::copy_in(&Store::in_files(Arc::clone(state)), transaction).await?;
    let tokens = tokens::copy_in(state, transaction).await?;
    revocations::copy_in(state, transaction).await?;
    audit::copy_in(state, transaction).await?;
    history::copy_in(state, transaction).await?;
    if let Some(record) = state.read(IMPORTED, crate::ops::import::MAX_LEDGER_BYTES)? {
        let add = "INSERT INTO documents VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET content = documents.content || excluded.content";
        transaction.execute(add, &[&IMPORTED, &record.bytes]).await?;
    }
    Ok(Moved { keys, tokens, kept_at: None })
}
