//! What a node's status says of the keys in the database, from one query.

use std::collections::BTreeMap;
use std::time::Duration;

use saltgate_core::state::Folder;
use saltgate_postgres::Database;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;

use super::status::Pending;

/// The status matters most when the database is in trouble, so it does not wait long for it.
const PATIENCE: Duration = Duration::from_secs(1);

/// A key may have come through another node, and then only the history has its address.
const KEYS: &str = "SELECT accepted, pending, rejected, denied, id, pem,
    extract(epoch FROM clock_timestamp() - written)::float8 AS age,
    (SELECT address FROM sightings WHERE sightings.id = newest.id AND outcome = 'pending'
        AND last > (extract(epoch FROM written) - 1) * 1000000 ORDER BY last DESC LIMIT 1)
    FROM fleet LEFT JOIN (
        SELECT * FROM keys WHERE state = 'pending' ORDER BY written DESC LIMIT $1
    ) AS newest ON true ORDER BY written DESC";

/// The counts by state, and the `named` newest pending keys.
pub(super) fn keys(
    database: &Database,
    named: usize,
) -> anyhow::Result<(BTreeMap<String, usize>, Vec<Pending>)> {
    let named = i64::try_from(named)?;
    let query = database.call(async |client| {
        Ok(client.query(&client.prepare_cached(KEYS).await?, &[&named]).await?)
    });
    let rows = database.block_on(async { tokio::time::timeout(PATIENCE, query).await })??;
    let (mut counts, mut pending) = (BTreeMap::new(), Vec::new());
    for row in &rows {
        for state in Folder::ALL.map(Folder::name) {
            counts.insert(state.into(), row.try_get::<_, i64>(state)?.try_into()?);
        }
        let id = row.try_get::<_, Option<&str>>("id")?.unwrap_or_default();
        let Ok(id) = MinionId::stored(id.as_bytes()) else { continue };
        pending.push(Pending {
            id,
            age_seconds: Duration::try_from_secs_f64(row.try_get("age")?)
                .unwrap_or_default()
                .as_secs(),
            address: row.try_get("address")?,
            fingerprint: Fingerprint::of_file(row.try_get("pem")?),
        });
    }
    Ok((counts, pending))
}
