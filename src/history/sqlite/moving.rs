//! The history's way from a state folder into the database, and back.

use anyhow::Context;
use saltgate_core::history::History;
use saltgate_core::state::Disk;
use saltgate_postgres::{Transaction, history as tables};

use super::reader::{COLUMNS, attempt};
use super::{DATABASE, HistoryFile, insert, open_for_writing};

/// Puts the folder's history in place of the database's.
pub async fn copy_in(state: &Disk, transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let file = HistoryFile::open(state)?;
    let unreadable = || format!("cannot read {DATABASE}; if it is damaged, delete it");
    let (watch, all) = (file.watch()?, format!("SELECT {COLUMNS} FROM sightings ORDER BY id"));
    let Some(file) = &file.0 else {
        return tables::copy_in(transaction, watch, std::iter::empty()).await;
    };
    let mut query = file.prepare(&all).with_context(unreadable)?;
    let rows = query.query_and_then([], |row| anyhow::Ok((row.get(0)?, attempt(row)?)))?;
    tables::copy_in(transaction, watch, rows.map(|row| row.with_context(unreadable))).await
}

/// Puts the database's history in place of the folder's, durably. No daemon may serve the folder.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    for name in ["-wal", "-shm", ""].map(|ending| format!("{DATABASE}{ending}")) {
        state.stat(&name)?.map(|_| state.remove(&name)).transpose()?;
    }
    let file = open_for_writing(state)?;
    file.execute_batch("PRAGMA synchronous = FULL; BEGIN IMMEDIATE")?;
    let watch =
        tables::copy_out(transaction, |id, attempt| Ok(insert(&file, id, &attempt)?)).await?;
    for (start, end) in watch.0 {
        file.execute("INSERT INTO watches VALUES (?1, ?2)", [start, end])?;
    }
    Ok(file.execute_batch("COMMIT")?)
}
