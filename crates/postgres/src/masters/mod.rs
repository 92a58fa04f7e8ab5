//! Stock masters that share the database: the list of them, and the database's side of each one's
//! mirror.

mod merging;
mod shared_store;

use std::time::Duration;

use anyhow::ensure;
use saltgate_core::state::{Member, StoreError};
use serde::{Deserialize, Serialize};

pub use merging::{MasterKeys, Merge, copy_records_out};
pub use shared_store::MastersDatabase;

use crate::connection::Database;

/// The status matters most when the database is in trouble, so it does not wait long for it.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedMaster {
    pub name: String,
    /// Whether its saltgate is running and reaches the database.
    pub connected: bool,
    /// The time since it last did.
    pub unseen_seconds: u64,
    /// How many of its key files wait for an operator's choice.
    pub missing: u64,
}

impl Database {
    /// In the order of their names.
    pub fn masters(&self) -> Result<Vec<ListedMaster>, StoreError> {
        let query = "SELECT name, coalesce(node IN (SELECT node FROM serving), false),
            extract(epoch FROM clock_timestamp() - seen)::bigint, missing FROM masters ORDER BY name";
        self.block_on(self.within(PATIENCE, async |client| {
            let listed = |row: tokio_postgres::Row| {
                let count =
                    |column| anyhow::Ok(row.try_get::<_, i64>(column)?.try_into().unwrap_or(0));
                let (name, connected) = (row.try_get(0)?, row.try_get(1)?);
                let unseen_seconds = if connected { 0 } else { count(2)? };
                Ok(ListedMaster { name, connected, unseen_seconds, missing: count(3)? })
            };
            client.query_typed(query, &[]).await?.into_iter().map(listed).collect()
        }))
    }

    /// Takes a master that is gone off the list. If it comes back, it lists itself again.
    pub fn forget_master(&self, name: &str) -> anyhow::Result<()> {
        let masters = self.masters()?;
        let named = Vec::from_iter(masters.iter().filter(|master| master.name == name));
        ensure!(!named.is_empty(), "{} lists no master of that name", self.url());
        ensure!(named.iter().all(|it| !it.connected), "that master is connected; stop it first");
        let delete = "DELETE FROM masters WHERE name = $1";
        Ok(self.run(async |client| Ok(client.execute(delete, &[&name]).await.map(drop)?))?)
    }

    /// Takes a master that is leaving off the list.
    pub fn unlist(&self, member: &Member) -> Result<(), StoreError> {
        let delete = "DELETE FROM masters WHERE uid = $1";
        self.run(async |client| Ok(client.execute(delete, &[&member.uid]).await.map(drop)?))
    }
}
