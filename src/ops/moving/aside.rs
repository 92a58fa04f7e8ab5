//! Setting aside the files that a move makes useless. None is deleted.

use std::path::PathBuf;

use saltgate_core::audit::AUDITED_KEYS;
use saltgate_core::state::{
    AUDIT, Disk, IMPORTED, KEY_RECORD, KEYS, REPLACED, REVOKED, Shard, StoreError, TOKENS,
};

use crate::history::HISTORY;

/// Makes, durably, a new folder for them.
pub(super) fn prepare(state: &Disk) -> Result<String, StoreError> {
    let folder = format!("{REPLACED}/{}", Disk::name_for_now());
    [REPLACED, &folder].into_iter().try_for_each(|path| state.make_folder(path))?;
    [REPLACED, "."].into_iter().try_for_each(|path| state.sync(path))?;
    Ok(folder)
}

/// What there is to set aside. The keys come last, so that no node starts until all is done.
pub(super) fn entries(state: &Disk) -> Result<Vec<String>, StoreError> {
    // A shard at a time, because a state folder without its `keys` cannot be opened.
    let shards = Shard::all().map(Shard::path);
    let all = [TOKENS, REVOKED, AUDIT, AUDITED_KEYS, KEY_RECORD, HISTORY, IMPORTED]
        .map(String::from)
        .into_iter()
        .chain(shards);
    all.filter_map(|path| state.stat(&path).map(|found| found.map(|_| path)).transpose()).collect()
}

pub(super) fn set_aside(state: &Disk, folder: &str) -> Result<PathBuf, StoreError> {
    state.make_folder(&format!("{folder}/{KEYS}"))?;
    for path in entries(state)? {
        state.rename_over(&path, &format!("{folder}/{path}"))?;
    }
    state.sync_all()?;
    Ok(state.path().join(folder))
}
