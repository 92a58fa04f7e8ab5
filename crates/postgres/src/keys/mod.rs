//! Minion keys in the database, and the documents that stand for single files of a state folder.

mod follower;
mod node_store;
mod seen;
pub(crate) mod write;

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::ensure;
use deadpool_postgres::GenericClient;
use saltgate_core::audit::{Actor, Audit};
use saltgate_core::instances::InstanceStore;
use saltgate_core::state::{Disk, Folder, StoreError};
use saltgate_core::store::{
    Applied, Backend, Change, KeyCount, KeyText, KeyVersion, RekeyTable, Store, Visit,
};
use saltgate_core::tokens::Tokens;
use saltgate_proto::id::MinionId;

pub use follower::Follower;
pub(crate) use follower::{Following, Subscriber};
pub(crate) use node_store::FollowedKeys;

use crate::audit::AuditTable;
use crate::connection::Database;
use crate::instances::InstanceTable;
use crate::rekey::SharedRekey;
use crate::tables::fleet::Fleet;
use crate::tables::rows::{RowsById, RowsOfId, each_row};
use crate::tokens::TokenTable;

pub(crate) struct KeyTable {
    pub database: Arc<Database>,
    ahead: RowsById,
}

impl KeyTable {
    /// The keys in `database`, for the node or the command whose state folder is `disk`.
    pub(crate) fn store(database: Arc<Database>, disk: Arc<Disk>) -> Store {
        let (log, master) = (AuditTable(database.clone()), database.master_name().map(Into::into));
        Self::store_with(database, Arc::clone(&disk), Audit::with(disk, log, master))
    }

    pub(crate) fn store_with(database: Arc<Database>, disk: Arc<Disk>, audit: Arc<Audit>) -> Store {
        Store::new(Self { database, ahead: RowsById::new() }, disk, Some(audit))
    }

    /// The database that `store` is in, unless it is in files.
    pub(crate) fn database_of(store: &Store) -> Option<&Arc<Database>> {
        (store.backend() as &dyn Any).downcast_ref().map(|table: &Self| &table.database)
    }

    /// An id's rows: those that were read ahead, or else those of this moment.
    fn held(&self, id: &MinionId) -> Result<RowsOfId, StoreError> {
        if let Some(held) = self.ahead.get(id) {
            return Ok(held.clone());
        }
        let found = self.database.run(async |client| RowsOfId::fetch(client, &[id.as_str()]).await);
        Ok(found?.remove(id).unwrap_or_default())
    }

    fn fleet(&self) -> Result<Fleet, StoreError> {
        self.database.run(async |client| Fleet::fetch(client, "").await)
    }
}

impl Backend for KeyTable {
    fn current(&self, id: &MinionId) -> Result<Option<KeyVersion>, StoreError> {
        Ok(self.held(id)?.own.map(|row| row.seen))
    }

    fn seen(&self, folder: Folder, id: &MinionId) -> Result<Option<KeyVersion>, StoreError> {
        Ok(self.held(id)?.take(folder).map(|row| row.seen))
    }

    fn read(
        &self,
        folder: Folder,
        id: &MinionId,
    ) -> Result<Option<(KeyVersion, Vec<u8>)>, StoreError> {
        Ok(self.held(id)?.take(folder).map(|row| (row.seen, row.text)))
    }

    fn list(&self, folder: Folder) -> Result<BTreeSet<MinionId>, StoreError> {
        self.database.run_slow(async |client| {
            let query = "SELECT coalesce(array_agg(id), '{}') FROM keys WHERE state = $1";
            let row = client.query_one(query, &[&folder.name()]).await?;
            let ids = row.try_get::<_, Vec<&str>>(0)?.into_iter();
            Ok(ids.filter_map(|id| MinionId::offered(id.as_bytes()).ok()).collect())
        })
    }

    fn count(&self, key_count: &mut KeyCount) -> Result<usize, StoreError> {
        Ok(self.fleet()?.counts[key_count.folder as usize])
    }

    fn survey(&self, visit: &mut Visit<'_>) -> anyhow::Result<()> {
        Ok(self.database.run_slow(async |client| {
            each_row(&client.transaction().await?, |id, row| {
                let folder = row.seen.folder;
                let place = || format!("the {} key of {id}", folder.name());
                KeyText::of(row.text).pass_on(folder, &id, place, visit)
            })
            .await
        })?)
    }

    fn apply<'a>(
        &self,
        store: &Store,
        changes: &[Change],
        actor: &dyn Fn(usize) -> &'a Actor,
    ) -> Vec<Applied> {
        write::apply(store, &self.database, changes.into(), actor, |_, _| Ok(()))
    }

    fn tokens(&self, audit: Arc<Audit>) -> Tokens {
        Tokens(Box::new(TokenTable::new(Arc::clone(&self.database), audit)))
    }

    fn document(&self, name: &str, _: usize) -> Result<Option<Vec<u8>>, StoreError> {
        self.database.document(name)
    }

    fn set_document(&self, name: &str, content: &[u8]) -> Result<(), StoreError> {
        self.database.set_document(name, Some(content))
    }

    fn ensure_in_use(&self) -> anyhow::Result<()> {
        let fleet = self.fleet()?;
        ensure!(
            fleet.seeds.is_some() || fleet.counts != [0; 4],
            "{} has no keys, and no node has joined it; check the database's name",
            self.database.url()
        );
        Ok(())
    }

    fn read_ahead(&self, ids: &[MinionId]) -> Result<Option<Arc<dyn Backend>>, StoreError> {
        let names = Vec::from_iter(ids.iter().map(MinionId::as_str));
        let mut ahead = self.database.run(async |client| RowsOfId::fetch(client, &names).await)?;
        ids.iter().for_each(|id| _ = ahead.entry(id.clone()).or_default());
        Ok(Some(Arc::new(Self { database: Arc::clone(&self.database), ahead })))
    }

    fn instances(&self, _: Arc<Audit>) -> Box<dyn InstanceStore> {
        Box::new(InstanceTable::new(Arc::clone(&self.database)))
    }

    fn rekey_table(&self, audit: Arc<Audit>) -> Option<Arc<dyn RekeyTable>> {
        Some(Arc::new(SharedRekey { database: Arc::clone(&self.database), audit }))
    }

    fn runtime(&self) -> Option<&tokio::runtime::Handle> {
        Some(self.database.runtime())
    }
}

impl Database {
    pub fn document(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.run_slow(async |client| document(client, name).await)
    }

    /// Writes a document durably over any older one, or removes it.
    pub fn set_document(&self, name: &str, content: Option<&[u8]>) -> Result<(), StoreError> {
        let write = "INSERT INTO documents VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET content = excluded.content";
        self.run_slow(async |client| {
            match content {
                Some(content) => client.execute(write, &[&name, &content]).await?,
                None => client.execute("DELETE FROM documents WHERE name = $1", &[&name]).await?,
            };
            Ok(())
        })
    }
}

pub async fn document(client: &impl GenericClient, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let query = "SELECT content FROM documents WHERE name = $1";
    Ok(client.query_opt(query, &[&name]).await?.map(|row| row.try_get(0)).transpose()?)
}
