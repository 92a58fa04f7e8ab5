//! Copying every key file, with its times, between a state folder and a database.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use deadpool_postgres::Transaction;
use saltgate_core::state::{Disk, Folder, Shard};
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;

use crate::tables::rows::each_row;

const ROWS_AT_ONCE: usize = 2000;
const MEND: &str = "run `saltgate fsck --repair` first";

pub(super) type Counts = BTreeMap<&'static str, usize>;

/// A file that is no key goes along as it is, and so still holds its id.
pub(super) async fn copy_in(
    files: &Store,
    transaction: &Transaction<'_>,
) -> anyhow::Result<Counts> {
    let insert = "INSERT INTO keys (state, id, pem, written, placed)
        SELECT $1, * FROM unnest($2::text[], $3::bytea[], $4::timestamptz[], $5::timestamptz[])";
    let (mut counts, mut with_state) = (Counts::new(), BTreeSet::<MinionId>::new());
    for folder in Folder::ALL {
        let all = Vec::from_iter(files.list(folder)?);
        counts.insert(folder.name(), all.len());
        for group in all.chunks(ROWS_AT_ONCE) {
            let (mut ids, mut texts, mut written, mut placed) = (vec![], vec![], vec![], vec![]);
            for id in group {
                let is_once = folder == Folder::Denied || with_state.insert(id.clone());
                ensure!(is_once, "{id} is in two states, so {MEND}");
                let file = files.read(folder, id).context(MEND)?;
                let (seen, text) = file.context("the keys changed meanwhile; run it again")?;
                ids.push(id.as_str());
                texts.push(text);
                written.push(time(seen.identity.modified));
                placed.push(time(seen.identity.changed));
            }
            transaction.execute(insert, &[&folder.name(), &ids, &texts, &written, &placed]).await?;
        }
    }
    Ok(counts)
}

/// Into a folder without keys. Nothing is synced.
pub(super) async fn copy_out(
    transaction: &Transaction<'_>,
    state: &Disk,
) -> anyhow::Result<Counts> {
    let mut counts: Counts = Folder::ALL.map(|folder| (folder.name(), 0)).into();
    let mut made = BTreeSet::new();
    each_row(transaction, |id, row| {
        let (shard, folder) = (Shard::of(&id), row.seen.folder);
        if made.insert((shard, folder)) {
            // The rejected folder is made too, so that a full disk cannot stop a rejection later.
            let folders = [shard.path(), shard.folder(folder), shard.folder(Folder::Rejected)];
            folders.iter().try_for_each(|path| state.make_folder(path))?;
        }
        *counts.entry(folder.name()).or_default() += 1;
        Ok(state.create_as_of(&shard.file(folder, &id), &row.text, Some(row.written))?)
    })
    .await?;
    Ok(counts)
}

fn time(nanoseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds.try_into().unwrap_or_default())
}
