//! Rows of `sightings`, on their way in and out.

use deadpool_postgres::Transaction;
use saltgate_core::history::{Attempt, Watch};
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use super::reader;
use crate::connection::each_result;

const ROWS_AT_ONCE: usize = 5000;
pub(super) const COLUMNS: &str =
    "id, address, outcome, fingerprint, first, last, count, transport, version, reason, master";

/// Nodes write in any order, so the details that stay are those of the later sighting.
const MERGE: &str = "WITH merged AS (
    INSERT INTO sightings AS held
        (id, address, outcome, fingerprint, first, last, count, transport, version, reason, admitted,
        master)
    SELECT unnest($1::text[]), unnest($2::inet[]), unnest($3::text[]), unnest($4::bytea[]),
        unnest($5::bigint[]), unnest($6::bigint[]), unnest($7::bigint[]), unnest($8::text[]),
        unnest($9::smallint[]), unnest($10::bytea[]), unnest($11::boolean[]), unnest($12::text[])
    ON CONFLICT (id, address, outcome, fingerprint, master) DO UPDATE SET
        first = least(held.first, excluded.first),
        last = greatest(held.last, excluded.last),
        count = held.count + excluded.count,
        transport = CASE WHEN held.last > excluded.last THEN held.transport ELSE excluded.transport END,
        version = CASE WHEN held.last > excluded.last THEN held.version ELSE excluded.version END,
        reason = CASE WHEN held.last > excluded.last THEN held.reason ELSE excluded.reason END
    RETURNING id, admitted, xmax = 0 AS is_new
) SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(admitted), '{}') FROM merged WHERE is_new";

/// Adds attempts with their ids, no two alike, in one statement. For each row that is new, it gives
/// the id and whether the minion got in.
pub(super) async fn merge(
    transaction: &Transaction<'_>,
    rows: &[(impl AsRef<str>, Attempt)],
) -> anyhow::Result<(Vec<String>, Vec<bool>)> {
    macro_rules! column {
        ($row:ident => $value:expr) => {
            &Vec::from_iter(rows.iter().map(|(_, $row)| $value))
        };
    }
    let columns: [&(dyn ToSql + Sync); _] = [
        &Vec::from_iter(rows.iter().map(|(id, _)| id.as_ref())),
        column!(row => row.address),
        column!(row => &row.outcome),
        column!(row => row.fingerprint.as_ref().map_or(&[][..], |it| it.as_bytes())),
        column!(row => row.first),
        column!(row => row.last),
        column!(row => row.count),
        column!(row => &row.transport),
        column!(row => row.version.map(i16::from)),
        column!(row => row.reason.as_deref().map(str::as_bytes)),
        column!(row => row.is_admitted()),
        column!(row => row.master.as_deref().unwrap_or_default()),
    ];
    let new = transaction.query_one(&transaction.prepare_cached(MERGE).await?, &columns).await?;
    Ok((new.try_get(0)?, new.try_get(1)?))
}

/// From a row of `COLUMNS`.
pub(super) fn attempt(row: &Row) -> anyhow::Result<Attempt> {
    Ok(Attempt {
        address: row.try_get(1)?,
        outcome: row.try_get(2)?,
        fingerprint: <[u8; 32]>::try_from(row.try_get::<_, &[u8]>(3)?).ok().map(Into::into),
        first: row.try_get(4)?,
        last: row.try_get(5)?,
        count: row.try_get(6)?,
        transport: row.try_get(7)?,
        version: row.try_get::<_, Option<i16>>(8)?.map(u8::try_from).transpose()?,
        reason: row.try_get::<_, Option<&[u8]>>(9)?.map(|it| String::from_utf8_lossy(it).into()),
        master: Some(row.try_get(10)?).filter(|name: &String| !name.is_empty()),
    })
}

/// Adds a state folder's history. Each of `attempts` comes with its id. Unless it `is_first`, only
/// the time that both have watched counts from now on.
pub async fn copy_in(
    transaction: &Transaction<'_>,
    (mut watch, is_first): (Watch, bool),
    mut attempts: impl Iterator<Item = anyhow::Result<(String, Attempt)>>,
) -> anyhow::Result<()> {
    transaction.batch_execute("SELECT FROM history FOR UPDATE").await?;
    match is_first {
        true => transaction.batch_execute("DELETE FROM sightings").await?,
        false => watch = watch.shared_with(&reader::watch(transaction).await?),
    }
    transaction.batch_execute("DELETE FROM watches; DELETE FROM recorders").await?;
    let (starts, ends): (Vec<_>, Vec<_>) = watch.0.into_iter().unzip();
    let insert = "INSERT INTO watches SELECT * FROM unnest($1::bigint[], $2::bigint[])";
    transaction.execute(insert, &[&starts, &ends]).await?;
    loop {
        let group = attempts.by_ref().take(ROWS_AT_ONCE).collect::<Result<Vec<_>, _>>()?;
        if group.is_empty() {
            break;
        }
        merge(transaction, &group).await?;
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
    let watch = reader::watch(transaction).await?;
    // A state folder's history names no master, so the rows of all masters are merged.
    let all = "SELECT DISTINCT ON (id, address, outcome, fingerprint) id, address, outcome,
            fingerprint, min(first) OVER alike, last, (sum(count) OVER alike)::bigint, transport,
            version, reason, ''
        FROM sightings WINDOW alike AS (PARTITION BY id, address, outcome, fingerprint)
        ORDER BY id, address, outcome, fingerprint, last DESC";
    each_result(transaction, all, &[], |row| visit(row.try_get(0)?, attempt(row)?)).await?;
    Ok(watch)
}
