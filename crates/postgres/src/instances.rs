//! The machines that have joined on a proof, on any node.

use std::sync::Arc;

use deadpool_postgres::Transaction;
use saltgate_core::instances::{Found, InstanceStore, Joined, MAX_INSTANCES, Name, Question};
use saltgate_core::state::{Disk, Lookup};
use saltgate_proto::crypto::KeyMark;
use tokio::sync::Semaphore;
use tokio_postgres::Row;

use crate::connection::Database;

/// Anyone can send a good proof again and again, so these queries never take all connections.
const AT_ONCE: usize = 2;

pub(crate) struct InstanceTable {
    database: Arc<Database>,
    turns: Semaphore,
}

impl InstanceTable {
    pub(crate) fn new(database: Arc<Database>) -> Self {
        Self { database, turns: Semaphore::new(AT_ONCE) }
    }
}

impl InstanceStore for InstanceTable {
    fn look_up(&self, Question { instance, rival, marks }: Question) -> Lookup<'_, Found> {
        let query = "SELECT rival.*, (SELECT holder FROM instances WHERE instance = $1) AS own,
                EXISTS (SELECT FROM revocations WHERE key = ANY($3)) AS is_revoked
            FROM fleet LEFT JOIN (
                SELECT * FROM instances WHERE holder = $2 ORDER BY number DESC LIMIT 1
            ) AS rival ON true";
        Box::pin(async move {
            let _turn = self.turns.acquire().await;
            let look = async move |client: &mut deadpool_postgres::Client| {
                let (query, rival) = (client.prepare_cached(query).await?, rival.map(Vec::from));
                let marks = Vec::from(marks.map(hex::encode));
                let row = client.query_one(&query, &[&&instance[..], &rival, &marks]).await?;
                let is_revoked = row.try_get("is_revoked")?;
                Ok(Found { holder: name(&row, "own"), rival: joined(&row), is_revoked })
            };
            self.database.call(look).await
        })
    }

    /// The transaction that accepts the key looks for its revocation again.
    fn take(&self, joined: Joined, _: [KeyMark; 2]) -> Lookup<'_, bool> {
        // The acceptance of the key follows, and its commit makes this one durable.
        // A repeat must use up no number, since old rows are dropped by theirs.
        let insert = "WITH known AS (SELECT holder FROM instances WHERE instance = $1), taken AS (
                INSERT INTO instances (instance, scope, holder, issued)
                SELECT $1, $2, $3, $4 WHERE NOT EXISTS (TABLE known)
                ON CONFLICT (instance) DO UPDATE SET holder = instances.holder RETURNING holder, number
            ), trimmed AS (DELETE FROM instances WHERE number < (SELECT number FROM taken) - $5)
            SELECT holder = $3, set_config('synchronous_commit', 'off', true)
            FROM (TABLE known UNION ALL SELECT holder FROM taken) AS found";
        Box::pin(async move {
            let _turn = self.turns.acquire().await;
            let take = async move |client: &mut deadpool_postgres::Client| {
                let Joined { scope, instance, holder, issued } = &joined;
                let (insert, kept) =
                    (client.prepare_cached(insert).await?, i64::try_from(MAX_INSTANCES)?);
                let row = client
                    .query_one(&insert, &[&&instance[..], &&scope[..], &&holder[..], issued, &kept])
                    .await?;
                Ok(row.try_get(0)?)
            };
            self.database.call(take).await
        })
    }
}

fn name(row: &Row, column: &str) -> Option<Name> {
    row.try_get::<_, &[u8]>(column).ok()?.try_into().ok()
}

fn joined(row: &Row) -> Option<Joined> {
    let (scope, instance) = (name(row, "scope")?, name(row, "instance")?);
    Some(Joined {
        scope,
        instance,
        holder: name(row, "holder")?,
        issued: row.try_get("issued").ok()?,
    })
}

/// Adds those of a state folder.
pub(crate) async fn copy_in(state: &Disk, transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let insert = "INSERT INTO instances (instance, scope, holder, issued)
        SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::bytea[], $4::bigint[]) ON CONFLICT DO NOTHING";
    for group in Joined::all_in(state)?.chunks(16_384) {
        let (instances, scopes, holders, times): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = group
            .iter()
            .map(|it| (&it.instance[..], &it.scope[..], &it.holder[..], it.issued))
            .collect();
        transaction.execute(insert, &[&instances, &scopes, &holders, &times]).await?;
    }
    Ok(())
}

/// The other way.
pub(crate) async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    let rows = transaction.query("SELECT * FROM instances ORDER BY number", &[]).await?;
    if !rows.is_empty() {
        Joined::put_all(state, &Vec::from_iter(rows.iter().filter_map(joined)))?;
    }
    Ok(())
}
