//! Questions to the history in the database.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::bail;
use deadpool_postgres::GenericClient;
use saltgate_core::os::clock::Time;
use saltgate_postgres::Database;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;
use tokio_postgres::types::{ToSql, Type};

use super::{NOW, rows};
use crate::history::Attempt;
use crate::history::reader::COLUMNS;
use crate::history::watch::Watch;

const IDS_PER_QUERY: usize = 2000;
/// How long a node may take to write its batch, and a new one to write its first.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_WITH_NEW_NODE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);

/// One node that has not written up to a moment: whether it records at all, and where it is.
const LAGGARD: &str =
    "SELECT until IS NOT NULL, coalesce(host(client_addr), 'an unknown address'), pid
    FROM serving LEFT JOIN recorders USING (node) LEFT JOIN pg_stat_activity USING (pid)
    WHERE until IS NULL OR until < $1 ORDER BY until NULLS LAST LIMIT 1";

/// Waits until every serving node has written all that it answered before this call.
pub(in crate::history) fn wait_for_nodes(
    database: &Database,
    hurry: impl FnOnce(),
) -> anyhow::Result<()> {
    let clock = format!("SELECT {NOW}");
    let moment: Time = database
        .run(async |client| Ok(client.query_typed_one(&clock, &[]).await?.try_get(0)?))?;
    let began = Instant::now();
    hurry();
    loop {
        let laggard = database.run(async |client| {
            let row = client.query_typed_opt(LAGGARD, &[(&moment, Type::INT8)]).await?;
            Ok(row
                .map(|row| (row.get::<_, bool>(0), row.get::<_, String>(1), row.get::<_, i32>(2))))
        })?;
        let Some((records, address, pid)) = laggard else { return Ok(()) };
        let node = format!("the node at {} (server process {pid})", Escaped(address.as_bytes()));
        if records && began.elapsed() > PATIENCE {
            bail!("{node} has not written its history for {PATIENCE:?}; see its log, or stop it");
        } else if !records && began.elapsed() > PATIENCE_WITH_NEW_NODE {
            bail!(
                "{node} keeps no history: it runs with history = false, is a program built on the \
                 library, or cannot write it"
            );
        }
        std::thread::sleep(PAUSE);
    }
}

/// As `History::each_of`.
pub(in crate::history) fn each_of(
    database: &Database,
    ids: &[&MinionId],
    mut visit: impl FnMut(&[Attempt]),
) -> anyhow::Result<()> {
    let query =
        format!("SELECT {COLUMNS} FROM sightings WHERE id = ANY ($1) ORDER BY id, last DESC");
    for group in ids.chunks(IDS_PER_QUERY) {
        let names = Vec::from_iter(group.iter().map(|id| id.as_str()));
        let (owners, attempts): (Vec<String>, Vec<_>) = database.run(async |client| {
            let found = client.query_typed(&query, &[(&names, Type::TEXT_ARRAY)]).await?;
            found
                .iter()
                .map(|row| Ok((row.try_get::<_, String>(0)?, rows::attempt(row)?)))
                .collect()
        })?;
        for name in names {
            let start = owners.partition_point(|owner| owner.as_str() < name);
            visit(&attempts[start..owners.partition_point(|owner| owner.as_str() <= name)]);
        }
    }
    Ok(())
}

/// As `History::last_sightings`.
pub(in crate::history) fn last_sightings(
    database: &Database,
) -> anyhow::Result<BTreeMap<String, Time>> {
    Ok(database.run_slow(async |client| {
        let found = client.query("SELECT id, max(last) FROM sightings GROUP BY id", &[]).await?;
        found.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    })?)
}

/// As `History::neighbours`.
pub(in crate::history) fn neighbours(
    database: &Database,
    id: &str,
    reach: u32,
) -> anyhow::Result<Vec<MinionId>> {
    let query = "(SELECT DISTINCT id FROM sightings WHERE id < $1 ORDER BY id DESC LIMIT $2)
        UNION ALL (SELECT DISTINCT id FROM sightings WHERE id >= $1 ORDER BY id LIMIT $2)";
    ids(database, query, &[&id, &i64::from(reach)])
}

/// Up to `most` ids with a key, and those of `guesses` that are accepted.
pub(in crate::history) fn stored_ids(
    database: &Database,
    most: usize,
    guesses: &[MinionId],
) -> anyhow::Result<Vec<MinionId>> {
    let query = "(SELECT id FROM keys WHERE state IN ('accepted', 'pending') LIMIT $1)
        UNION ALL SELECT id FROM keys WHERE state = 'accepted' AND id = ANY ($2)";
    let guesses = Vec::from_iter(guesses.iter().map(MinionId::as_str));
    ids(database, query, &[&i64::try_from(most)?, &guesses])
}

fn ids(
    database: &Database,
    query: &str,
    values: &[&(dyn ToSql + Sync)],
) -> anyhow::Result<Vec<MinionId>> {
    let found = database.run(async |client| Ok(client.query(query, values).await?))?;
    let id = |row: &tokio_postgres::Row| MinionId::stored(row.get::<_, &str>(0).as_bytes()).ok();
    Ok(found.iter().filter_map(id).collect())
}

pub(in crate::history) async fn watch(client: &impl GenericClient) -> anyhow::Result<Watch> {
    let found = client.query("SELECT start, until FROM watches ORDER BY start", &[]).await?;
    let stretches = found.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    stretches.collect::<anyhow::Result<_>>().map(Watch)
}
