//! The history's way from a state folder into the database, and back.

use anyhow::Context;
use deadpool_postgres::Transaction;
use rusqlite::params;
use saltgate_core::state::Disk;
use saltgate_core::telemetry::sightings::is_admitted;

use super::reader;
use super::rows::{self, Addition};
use crate::history::reader::COLUMNS;
use crate::history::{Attempt, DATABASE, History, database};

const ROWS_AT_ONCE: u16 = 5000;

/// Puts the folder's history in place of the database's.
pub async fn copy_in(state: &Disk, transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let clear = "SELECT FROM history FOR UPDATE;
        DELETE FROM sightings; DELETE FROM watches; DELETE FROM recorders";
    transaction.batch_execute(clear).await?;
    let (starts, ends): (Vec<_>, Vec<_>) = History::open(state)?.watch()?.0.into_iter().unzip();
    let insert = "INSERT INTO watches SELECT * FROM unnest($1::bigint[], $2::bigint[])";
    transaction.execute(insert, &[&starts, &ends]).await?;
    if let Some(file) = database::open_existing(state)? {
        let unreadable = || format!("cannot read {DATABASE}; if it is damaged, delete it");
        let query = format!("SELECT {COLUMNS} FROM sightings ORDER BY id");
        let mut query = file.prepare(&query).with_context(unreadable)?;
        let mut found = query.query_and_then([], |row| Ok((row.get(0)?, Attempt::read(row)?)))?;
        loop {
            let group: anyhow::Result<Vec<_>> = found.by_ref().take(ROWS_AT_ONCE.into()).collect();
            let group = group.with_context(unreadable)?;
            if group.is_empty() {
                break;
            }
            rows::merge(transaction, &Vec::from_iter(group.iter().map(addition))).await?;
        }
    }
    let count = "UPDATE history SET (others, admitted) = (
        SELECT count(*) FILTER (WHERE NOT admitted), count(*) FILTER (WHERE admitted) FROM sightings)";
    Ok(transaction.batch_execute(count).await?)
}

/// Puts the database's history in place of the folder's, durably. No daemon may serve the folder.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    for name in ["-wal", "-shm", ""].map(|ending| format!("{DATABASE}{ending}")) {
        state.stat(&name)?.map(|_| state.remove(&name)).transpose()?;
    }
    let file = database::open_for_writing(state)?;
    file.execute_batch("PRAGMA synchronous = FULL; BEGIN IMMEDIATE")?;
    // Read first: a later watch would cover sign-ins that were not read.
    for (start, end) in reader::watch(transaction).await?.0 {
        file.execute("INSERT INTO watches VALUES (?1, ?2)", [start, end])?;
    }
    let all = format!("SELECT {COLUMNS} FROM sightings ORDER BY id");
    let portal = transaction.bind(&all, &[]).await?;
    let insert = format!(
        "INSERT INTO sightings ({COLUMNS}, admitted) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    );
    loop {
        let group = transaction.query_portal(&portal, ROWS_AT_ONCE.into()).await?;
        for row in &group {
            let it = rows::attempt(row)?;
            file.prepare_cached(&insert)?.execute(params![
                row.try_get::<_, &str>(0)?,
                it.address.to_string(),
                it.outcome,
                it.fingerprint.as_ref().map_or(&[][..], |finger| finger.as_bytes()),
                it.first,
                it.last,
                it.count,
                it.transport,
                it.version,
                it.reason,
                is_admitted(&it.outcome)
            ])?;
        }
        if group.len() < ROWS_AT_ONCE.into() {
            return Ok(file.execute_batch("COMMIT")?);
        }
    }
}

fn addition((id, attempt): &(String, Attempt)) -> Addition<'_> {
    Addition {
        id,
        address: attempt.address,
        outcome: &attempt.outcome,
        fingerprint: attempt.fingerprint.as_ref(),
        first: attempt.first,
        last: attempt.last,
        count: attempt.count,
        transport: &attempt.transport,
        version: attempt.version,
        reason: attempt.reason.as_deref(),
    }
}
