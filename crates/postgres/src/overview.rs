//! Quick looks at the keys, for a node's status and for suggestions. They do not read the whole
//! table.

use std::collections::BTreeMap;
use std::time::Duration;

use saltgate_core::state::Folder;
use saltgate_core::store::PendingKey;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use tokio_postgres::types::{ToSql, Type};

use crate::connection::Database;

/// The status matters most when the database is in trouble, so it does not wait long for it.
const PATIENCE: Duration = Duration::from_secs(1);

/// A key may have come through another node, and then only the history has its address.
const OVERVIEW: &str = "SELECT accepted, pending, rejected, denied, id, pem,
    extract(epoch FROM clock_timestamp() - written)::float8 AS age,
    (SELECT address FROM sightings WHERE sightings.id = newest.id AND outcome = 'pending'
        AND last > (extract(epoch FROM written) - 1) * 1000000 ORDER BY last DESC LIMIT 1)
    FROM fleet LEFT JOIN (
        SELECT * FROM keys WHERE state = 'pending' ORDER BY written DESC LIMIT $1
    ) AS newest ON true ORDER BY written DESC";

impl Database {
    /// The counts by state, and the `named` newest pending keys, from one query.
    pub fn key_overview(
        &self,
        named: usize,
    ) -> anyhow::Result<(BTreeMap<String, usize>, Vec<PendingKey>)> {
        let named = i64::try_from(named)?;
        let query = self.call(async |client| {
            Ok(client.query(&client.prepare_cached(OVERVIEW).await?, &[&named]).await?)
        });
        let rows = self.block_on(async { tokio::time::timeout(PATIENCE, query).await })??;
        let (mut counts, mut pending) = (BTreeMap::new(), Vec::new());
        for row in &rows {
            for state in Folder::ALL.map(Folder::name) {
                counts.insert(state.into(), row.try_get::<_, i64>(state)?.try_into()?);
            }
            let id = row.try_get::<_, Option<&str>>("id")?.unwrap_or_default();
            let Ok(id) = MinionId::stored(id.as_bytes()) else { continue };
            let age = Duration::try_from_secs_f64(row.try_get("age")?).unwrap_or_default();
            pending.push(PendingKey {
                id,
                age_seconds: age.as_secs(),
                address: row.try_get("address")?,
                fingerprint: Fingerprint::of_file(row.try_get("pem")?),
            });
        }
        Ok((counts, pending))
    }

    /// Up to `most` ids with a key, and those of `guesses` that are accepted.
    pub fn some_ids(&self, most: usize, guesses: &[MinionId]) -> anyhow::Result<Vec<MinionId>> {
        let query = "(SELECT id FROM keys WHERE state IN ('accepted', 'pending') LIMIT $1)
            UNION ALL SELECT id FROM keys WHERE state = 'accepted' AND id = ANY ($2)";
        let guesses = Vec::from_iter(guesses.iter().map(MinionId::as_str));
        self.query_ids(query, &[(&i64::try_from(most)?, Type::INT8), (&guesses, Type::TEXT_ARRAY)])
    }

    /// Runs a query whose one column is an id. Names that no lookup would find are left out.
    pub(crate) fn query_ids(
        &self,
        query: &str,
        values: &[(&(dyn ToSql + Sync), Type)],
    ) -> anyhow::Result<Vec<MinionId>> {
        let found = self.run(async |client| Ok(client.query_typed(query, values).await?))?;
        let names = found.iter().map(|row| row.get::<_, &str>(0));
        Ok(names.filter_map(|name| MinionId::stored(name.as_bytes()).ok()).collect())
    }
}
