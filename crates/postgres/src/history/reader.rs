//! Questions to the history in the database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use deadpool_postgres::GenericClient;
use saltgate_core::history::{Attempt, History, Watch};
use saltgate_core::os::clock::Time;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::text::Escaped;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::NOW;
use super::rows::{self, COLUMNS};
use crate::connection::Database;

const IDS_PER_QUERY: usize = 2000;
/// How long a node may take to write its batch, and a new one to write its first.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_WITH_NEW_NODE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);

/// One node that has not written up to a moment: whether it records at all, and where it is.
const LATE_NODE: &str =
    "SELECT until IS NOT NULL, coalesce(host(client_addr), 'an unknown address'), pid
    FROM serving LEFT JOIN recorders USING (node) LEFT JOIN pg_stat_activity USING (pid)
    WHERE until IS NULL OR until < $1 ORDER BY until NULLS LAST LIMIT 1";

/// Waits until every serving node has written all that it answered before this call. `hurry` is
/// called once the wait has begun.
pub fn wait_for_nodes(database: &Database, hurry: impl FnOnce()) -> anyhow::Result<()> {
    let clock = format!("SELECT {NOW}");
    let moment: Time = database
        .run(async |client| Ok(client.query_typed_one(&clock, &[]).await?.try_get(0)?))?;
    let began = Instant::now();
    if let Some(away) = database.masters()?.into_iter().find(|master| !master.connected) {
        let name = Escaped(away.name.as_bytes());
        bail!(
            "the master {name} is not connected, and may serve minions that no other has seen; start \
             its saltgate, or if it is gone for good, run `saltgate store forget {name}`"
        );
    }
    hurry();
    loop {
        let late_node = database.run(async |client| {
            Ok(client.query_typed_opt(LATE_NODE, &[(&moment, Type::INT8)]).await?)
        })?;
        let Some(row) = late_node else { return Ok(()) };
        let (records, address, pid): (bool, String, i32) = (row.get(0), row.get(1), row.get(2));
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

/// The history that the nodes of a database share.
pub struct HistoryTables(pub Arc<Database>);

impl History for HistoryTables {
    fn each_of(&self, ids: &[&MinionId], visit: &mut dyn FnMut(&[Attempt])) -> anyhow::Result<()> {
        let query =
            format!("SELECT {COLUMNS} FROM sightings WHERE id = ANY ($1) ORDER BY id, last DESC");
        for group in ids.chunks(IDS_PER_QUERY) {
            let names = Vec::from_iter(group.iter().map(|id| id.as_str()));
            let (owners, attempts): (Vec<String>, Vec<_>) = self.0.run(async |client| {
                let found = client.query_typed(&query, &[(&names, Type::TEXT_ARRAY)]).await?;
                let read = |row: &Row| Ok((row.try_get::<_, String>(0)?, rows::attempt(row)?));
                found.iter().map(read).collect()
            })?;
            for name in names {
                let start = owners.partition_point(|owner| owner.as_str() < name);
                visit(&attempts[start..owners.partition_point(|owner| owner.as_str() <= name)]);
            }
        }
        Ok(())
    }

    fn ids_with(&self, outcomes: &[Outcome]) -> anyhow::Result<Vec<MinionId>> {
        let query = "SELECT DISTINCT id FROM sightings WHERE outcome = ANY ($1) ORDER BY id";
        let names = Vec::from_iter(outcomes.iter().map(|outcome| outcome.name()));
        self.0.query_ids(query, &[(&names, Type::TEXT_ARRAY)])
    }

    fn neighbours(&self, id: &str, reach: u32) -> anyhow::Result<Vec<MinionId>> {
        let query = "(SELECT DISTINCT id FROM sightings WHERE id < $1 ORDER BY id DESC LIMIT $2)
            UNION ALL (SELECT DISTINCT id FROM sightings WHERE id >= $1 ORDER BY id LIMIT $2)";
        self.0.query_ids(query, &[(&id, Type::TEXT), (&i64::from(reach), Type::INT8)])
    }

    fn last_sightings(&self) -> anyhow::Result<BTreeMap<String, Time>> {
        let query = "SELECT id, max(last) FROM sightings GROUP BY id";
        let found = self.0.run_slow(async |client| Ok(client.query(query, &[]).await?))?;
        found.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    }

    fn watch(&self) -> anyhow::Result<Watch> {
        Ok(self.0.run(async |client| watch(client).await)?)
    }

    fn shared_name(&self) -> Option<&str> {
        Some(&self.0.identity)
    }
}

pub(super) async fn watch(client: &impl GenericClient) -> anyhow::Result<Watch> {
    let found = client.query("SELECT start, until FROM watches ORDER BY start", &[]).await?;
    let stretches = found.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    stretches.collect::<anyhow::Result<_>>().map(Watch)
}
