//! Reading the table of keys.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Context;
use deadpool_postgres::{GenericClient, Transaction};
use saltgate_core::os::files::Identity;
use saltgate_core::state::Folder;
use saltgate_core::store::KeyVersion;
use saltgate_proto::id::MinionId;

use crate::connection::each_result;

pub(crate) const COLUMNS: &str = "id, state, pem, version, written, placed";
pub(crate) const OF_IDS: &str =
    "SELECT id, state, pem, version, written, placed FROM keys WHERE id = ANY($1)";

/// What would be one key file.
#[derive(Clone, Debug)]
pub struct Row {
    /// Its state and its version.
    pub seen: KeyVersion,
    pub text: Vec<u8>,
    /// When that text was first stored.
    pub written: SystemTime,
}

/// An id's rows.
#[derive(Clone, Debug, Default)]
pub(crate) struct RowsOfId {
    pub own: Option<Row>,
    pub denied: Option<Row>,
}

/// The rows of some ids, as they were at one moment.
pub(crate) type RowsById = HashMap<MinionId, RowsOfId>;

impl Row {
    /// Stands for a row that a transaction is about to write. No change can name its version.
    pub(crate) fn unwritten(folder: Folder) -> Self {
        let identity = Identity { inode: 0, changed: 0, modified: 0, size: -1 };
        Self { seen: KeyVersion { folder, identity }, text: Vec::new(), written: UNIX_EPOCH }
    }

    /// From [`COLUMNS`]. A row whose id no lookup would find gives `None`.
    pub(crate) fn read(row: &tokio_postgres::Row) -> anyhow::Result<Option<(MinionId, Self)>> {
        let state: &str = row.try_get(1)?;
        let folder = Folder::ALL.into_iter().find(|folder| folder.name() == state);
        let (text, written): (Vec<u8>, _) = (row.try_get(2)?, row.try_get(4)?);
        // The times count too: after a restore from a dump, versions are given out again.
        let identity = Identity {
            inode: row.try_get::<_, i64>(3)?.try_into()?,
            changed: nanoseconds(row.try_get(5)?),
            modified: nanoseconds(written),
            size: text.len().try_into()?,
        };
        let seen = KeyVersion { folder: folder.context("a key has an unknown state")?, identity };
        let id = MinionId::stored(row.try_get::<_, &str>(0)?.as_bytes());
        Ok(id.ok().map(|id| (id, Self { seen, text, written })))
    }
}

impl RowsOfId {
    pub(crate) fn place_for(&mut self, folder: Folder) -> &mut Option<Row> {
        if folder == Folder::Denied { &mut self.denied } else { &mut self.own }
    }

    pub(crate) fn take(mut self, folder: Folder) -> Option<Row> {
        self.place_for(folder).take().filter(|row| row.seen.folder == folder)
    }

    /// Sorts the answer to [`OF_IDS`].
    pub(crate) fn gather(rows: &[tokio_postgres::Row]) -> anyhow::Result<RowsById> {
        let mut held = RowsById::new();
        for row in rows {
            if let Some((id, row)) = Row::read(row)? {
                let folder = row.seen.folder;
                *held.entry(id).or_default().place_for(folder) = Some(row);
            }
        }
        Ok(held)
    }

    pub async fn fetch(client: &impl GenericClient, ids: &[&str]) -> anyhow::Result<RowsById> {
        Self::gather(&client.query(&client.prepare_cached(OF_IDS).await?, &[&ids]).await?)
    }
}

/// Visits every row of one moment, in the order of their ids.
pub async fn each_row(
    transaction: &Transaction<'_>,
    mut visit: impl FnMut(MinionId, Row) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let query = format!("SELECT {COLUMNS} FROM keys ORDER BY id");
    each_result(transaction, &query, &[], |row| {
        Row::read(row)?.map_or(Ok(()), |(id, row)| visit(id, row))
    })
    .await
}

fn nanoseconds(time: SystemTime) -> i64 {
    let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_1970.as_nanos().try_into().unwrap_or(i64::MAX)
}
