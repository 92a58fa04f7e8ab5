//! Copying the whole history into the database, and out of it.

use deadpool_postgres::Transaction;
use saltgate_core::history::{Attempt, Watch};

use super::reader::watch;
use super::rows::{self, COLUMNS};
use crate::pages::each_result;

const ROWS_AT_ONCE: usize = 5000;

/// Replaces the history. Each of `attempts` comes with its id.
pub async fn copy_in(
    transaction: &Transaction<'_>,
    watch: Watch,
    mut attempts: impl Iterator<Item = anyhow::Result<(String, Attempt)>>,
) -> anyhow::Result<()> {
    let clear = "SELECT FROM history FOR UPDATE;
        DELETE FROM sightings; DELETE FROM watches; DELETE FROM recorders";
    transaction.batch_execute(clear).await?;
    let (starts, ends): (Vec<_>, Vec<_>) = watch.0.into_iter().unzip();
    let insert = "INSERT INTO watches SELECT * FROM unnest($1::bigint[], $2::bigint[])";
    transaction.execute(insert, &[&starts, &ends]).await?;
    loop {
        let group = attempts.by_ref().take(ROWS_AT_ONCE).collect::<Result<Vec<_>, _>>()?;
        if group.is_empty() {
            break;
        }
        rows::merge(transaction, &group).await?;
    }
    let count = "UPDATE history SET (others, admitted) = (
        SELECT count(*) FILTER (WHERE NOT admitted), count(*) FILTER (WHERE admitted) FROM sightings)";
    Ok(transaction.batch_execute(count).await?)
}

/// Calls `visit` with each attempt and its id, and gives the watch that goes with them.
pub async fn copy_out(
    transaction: &Transaction<'_>,
    mut visit: impl FnMut(&str, Attempt) -> anyhow::Result<()>,
) -> anyhow::Result<Watch> {
    // Read first: a later watch would cover sign-ins that were not read.
    let watch = watch(transaction).await?;
    let all = format!("SELECT {COLUMNS} FROM sightings ORDER BY id");
    each_result(transaction, &all, &[], |row| visit(row.try_get(0)?, rows::attempt(row)?)).await?;
    Ok(watch)
}
