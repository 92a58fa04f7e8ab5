//! The database's side of a move from a state folder, or to one.
//!
//! The caller copies the history, since this crate cannot open a state folder's file of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use deadpool_postgres::Transaction;
use saltgate_core::state::{Disk, Folder, IMPORTED, Shard, UNFINISHED_IMPORT};
use saltgate_core::store::Store;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use tokio_postgres::IsolationLevel;

use crate::connection::{Database, in_transaction};
use crate::instances;
use crate::keys::document;
use crate::location::UNFINISHED_MOVE_IN;
use crate::tables::rows::each_row;
use crate::tables::{fleet, revocations};
use crate::{audit, tokens};

const ROWS_AT_ONCE: usize = 2000;
const MEND: &str = "run `saltgate fsck --repair` first";
/// The document that names the folder for the old files. Only the state folder that was moved has
/// a folder of that name, so a second run can tell that the first one's transaction stands.
pub const MOVED_IN: &str = "moved-in";
/// What to say of an error once the state folder is marked as moved.
pub const UNFINISHED: &str = "the move is unfinished; run it again";
const NOTHING_MOVED: &str = "nothing is moved";

type Counts = BTreeMap<&'static str, usize>;

#[derive(Default, serde::Serialize)]
pub struct Copied {
    /// By state, reserved ids among them.
    pub keys: Counts,
    pub tokens: usize,
}

/// Copies a state folder into an empty database in one transaction, and marks the folder as moved.
///
/// `imported` is the folder's record of imports. `finish` copies the history, and gives the name of
/// the folder for the old files, which is passed on.
pub fn copy_in(
    database: &Database,
    state: &Arc<Disk>,
    master: &PublicKey,
    imported: Option<&[u8]>,
    finish: impl AsyncFnOnce(&Transaction<'_>) -> anyhow::Result<String>,
) -> anyhow::Result<(Copied, String)> {
    close_to_nodes(database, master).context(NOTHING_MOVED)?;
    let mut may_be_marked = false;
    let copied = database.run_slow(async |client| {
        let transaction = client.transaction().await?;
        ensure_empty(&transaction).await?;
        fleet::pin_master(&transaction, master).await?;
        fleet::renew_publish_seed(&transaction).await?;

        let keys = copy_keys_in(&Store::in_files(Arc::clone(state)), &transaction).await?;
        let tokens = tokens::copy_in(state, &transaction).await?;
        revocations::copy_in(state, &transaction).await?;
        instances::copy_in(state, &transaction).await?;
        audit::copy_in(state, &transaction, None).await?;
        if let Some(record) = imported {
            let add = "INSERT INTO documents VALUES ($1, $2)
                ON CONFLICT (name) DO UPDATE SET content = documents.content || excluded.content";
            transaction.execute(add, &[&IMPORTED, &record]).await?;
        }
        let folder = finish(&transaction).await?;

        let note = "UPDATE documents SET name = $1, content = $2 WHERE name = $3";
        let content = folder.as_bytes();
        let noted = transaction.execute(note, &[&MOVED_IN, &content, &UNFINISHED_MOVE_IN]).await?;
        ensure!(noted == 1, "another move into the database got there first");
        // The mark comes before the commit, but no sooner, so a refused move leaves the folder in
        // use.
        may_be_marked = true;
        database.mark_in(state)?;
        transaction.commit().await?;
        Ok((Copied { keys, tokens }, folder))
    });
    copied.context(if may_be_marked { UNFINISHED } else { NOTHING_MOVED })
}

/// Until the move stands, no node may join the empty database and leave every id open to claim.
fn close_to_nodes(database: &Database, master: &PublicKey) -> anyhow::Result<()> {
    fleet::check_master(database, master).context("the database is another fleet's")?;
    Ok(database.run(in_transaction(async |transaction| {
        ensure_empty(transaction).await?;
        let old = [MOVED_IN, UNFINISHED_MOVE_IN];
        transaction.execute("DELETE FROM documents WHERE name = ANY($1)", &[&&old[..]]).await?;
        let close = "INSERT INTO documents VALUES ($1, '')";
        Ok(transaction.execute(close, &[&UNFINISHED_MOVE_IN]).await.map(drop)?)
    }))?)
}

/// Takes the lock on the keys too.
async fn ensure_empty(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    fleet::lock(transaction).await?;
    let look = "SELECT EXISTS (SELECT FROM keys) OR EXISTS (SELECT FROM tokens)";
    let is_in_use: bool = transaction.query_one(look, &[]).await?.try_get(0)?;
    ensure!(!is_in_use, "the database holds keys or tokens already; move into an empty one");
    Ok(())
}

/// Copies one snapshot of the database into a state folder without keys. Nothing is synced.
pub fn copy_out(
    database: &Database,
    state: &Arc<Disk>,
    copy_history: impl AsyncFnOnce(&Transaction<'_>, &Disk) -> anyhow::Result<()>,
) -> anyhow::Result<Copied> {
    Ok(database.run_slow(async |client| {
        let one_moment = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
        let transaction = one_moment.read_only(true).start().await?;
        let is_whole = document(&transaction, UNFINISHED_IMPORT).await?.is_none();
        ensure!(is_whole, "an import into the database has begun meanwhile");
        let keys = copy_keys_out(&transaction, state).await?;
        let tokens = tokens::copy_out(&transaction, state).await?;
        revocations::copy_out(&transaction, state).await?;
        instances::copy_out(&transaction, state).await?;
        audit::copy_out(&transaction, state).await?;
        if let Some(record) = document(&transaction, IMPORTED).await? {
            state.create(IMPORTED, &record)?;
        }
        copy_history(&transaction, state).await?;
        transaction.commit().await?;
        Ok(Copied { keys, tokens })
    })?)
}

/// After a move out, neither the copy nor a serving node would hear of what the other revokes.
pub fn ensure_no_node_serves(database: &Database) -> anyhow::Result<()> {
    let count: i64 = database.run(async |client| {
        Ok(client.query_one("SELECT count(*) FROM serving", &[]).await?.try_get(0)?)
    })?;
    ensure!(count == 0, "nodes that still serve {}: {count}; stop them first", database.url());
    Ok(())
}

/// Each file keeps its times. One that is no key goes along as it is, and so still holds its id.
async fn copy_keys_in(files: &Store, transaction: &Transaction<'_>) -> anyhow::Result<Counts> {
    let insert = "INSERT INTO keys (state, id, pem, written, placed)
        SELECT $1, * FROM unnest($2::text[], $3::bytea[], $4::timestamptz[], $5::timestamptz[])";
    let (mut counts, mut with_state) = (Counts::new(), BTreeSet::<MinionId>::new());
    for folder in Folder::ALL {
        let all = Vec::from_iter(files.list(folder)?);
        counts.insert(folder.name(), all.len());
        for group in all.chunks(ROWS_AT_ONCE) {
            let (mut ids, mut texts, mut written, mut placed) = (vec![], vec![], vec![], vec![]);
            for id in group {
                let is_once = folder == Folder::Denied || with_state.insert(id.clone());
                ensure!(is_once, "{id} is in two states, so {MEND}");
                let file = files.read(folder, id).context(MEND)?;
                let (seen, text) = file.context("the keys changed meanwhile; run it again")?;
                ids.push(id.as_str());
                texts.push(text);
                written.push(time(seen.identity.modified));
                placed.push(time(seen.identity.changed));
            }
            transaction.execute(insert, &[&folder.name(), &ids, &texts, &written, &placed]).await?;
        }
    }
    Ok(counts)
}

/// Into a folder without keys. Nothing is synced.
async fn copy_keys_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<Counts> {
    let mut counts: Counts = Folder::ALL.map(|folder| (folder.name(), 0)).into();
    let mut made = BTreeSet::new();
    each_row(transaction, |id, row| {
        let (shard, folder) = (Shard::of(&id), row.seen.folder);
        if made.insert((shard, folder)) {
            // The rejected folder is made too, so that a full disk cannot stop a rejection later.
            let folders = [shard.path(), shard.folder(folder), shard.folder(Folder::Rejected)];
            folders.iter().try_for_each(|path| state.make_folder(path))?;
        }
        *counts.entry(folder.name()).or_default() += 1;
        Ok(state.create_as_of(&shard.file(folder, &id), &row.text, Some(row.written))?)
    })
    .await?;
    Ok(counts)
}

fn time(nanoseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds.try_into().unwrap_or_default())
}
