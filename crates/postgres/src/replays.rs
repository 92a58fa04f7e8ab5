//! The requests that any node has opened. All nodes have the same session keys, and keep them
//! across a restart, so one node's memory alone would not stop a replay.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::anyhow;
use saltgate_core::limits::{FixedTable, Rate};
use saltgate_core::requests::OVERTAKING_SECONDS;
use saltgate_core::state::{Lookup, StoreError};
use saltgate_core::store::SharedReplays;
use saltgate_proto::id::MinionId;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::connection::{Database, PATIENCE, ask_task};

/// The most requests that share a commit.
const GROUP: usize = 1024;
/// The requests of one minion in a second, and the burst before that applies. Each takes a row.
const PACE: (u32, u32) = (200, 2000);
const PACE_SLOTS: usize = 16_384;
/// Each group removes up to twice as many expired rows as it adds.
const ADD: &str = "WITH expired AS (
        DELETE FROM requests WHERE mark = ANY(ARRAY(
            SELECT mark FROM requests WHERE expires < now()
            ORDER BY expires LIMIT 2 * cardinality($1::bytea[]) FOR UPDATE SKIP LOCKED
        ))
    )
    INSERT INTO requests SELECT mark, now() + $2::bigint * interval '1 second'
    FROM unnest($1::bytea[]) AS mark ORDER BY mark ON CONFLICT DO NOTHING RETURNING mark";

/// A hash of a request's sender and name.
pub type Mark = [u8; 32];
type Claim = (Mark, oneshot::Sender<Result<bool, StoreError>>);

/// A handle on the task that writes them. Dropping it stops the task.
pub struct OpenedAnywhere {
    database: Arc<Database>,
    paces: FixedTable<Arc<Rate>>,
    claims: mpsc::Sender<Claim>,
    _task: JoinSet<()>,
}

impl OpenedAnywhere {
    /// For requests whose time is within `max_age` seconds of a node's, in either direction.
    pub fn new(database: Arc<Database>, max_age: i64) -> Self {
        let ((claims, inbox), mut task) = (mpsc::channel(GROUP), JoinSet::new());
        let kept_for = max_age.saturating_mul(2).saturating_add(OVERTAKING_SECONDS);
        task.spawn_on(write(Arc::clone(&database), inbox, kept_for), database.runtime());
        Self { database, paces: FixedTable::new(PACE_SLOTS), claims, _task: task }
    }
}

impl SharedReplays for OpenedAnywhere {
    fn is_first<'a>(&'a self, id: &'a MinionId, mark: Mark) -> Lookup<'a, bool> {
        Box::pin(async move {
            let fresh = || Arc::new(Rate::new(PACE.0, PACE.1));
            let pace = self.paces.with(id, |pace| Arc::clone(pace.get_or_insert_with(fresh)));
            if !pace.turn_before(Instant::now() + PATIENCE).await {
                let error = anyhow!("{} sends too many requests", id.as_str());
                return Err(self.database.error(error));
            }
            let answer = ask_task(&self.claims, mark, PATIENCE).await;
            answer.unwrap_or_else(|| Err(self.database.error(anyhow!("it cannot keep up"))))
        })
    }
}

async fn write(database: Arc<Database>, mut inbox: mpsc::Receiver<Claim>, kept_for: i64) {
    let mut group = Vec::new();
    while inbox.recv_many(&mut group, GROUP).await > 0 {
        let marks = Vec::from_iter(group.iter().map(|(mark, _)| mark.to_vec()));
        let add = database.call(async move |client| {
            let add = client.prepare_cached(ADD).await?;
            let rows = client.query(&add, &[&marks, &kept_for]).await?;
            rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
        });
        let mut added: Result<HashSet<Vec<u8>>, _> = add.await;
        for (mark, answer) in group.drain(..) {
            let is_first = added.as_mut().map(|added| added.remove(mark.as_slice()));
            let _ = answer.send(is_first.map_err(|error| error.clone()));
        }
    }
}
