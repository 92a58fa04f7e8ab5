//! Works out when a key was revoked. No join token that is older than that may admit the key again.
//!
//! Where the time is in doubt, the latest possible one is taken, since that shuts out more tokens.

use std::collections::HashMap;
use std::sync::Arc;

use saltgate_proto::crypto::{Fingerprint, KeyMark};
use saltgate_proto::id::MinionId;

use super::DECIDED;
use super::watch::FolderChanges;
use crate::audit::{Audit, AuditEvent, By, KeyEvent, Line};
use crate::os::clock::{self, Time};
use crate::state::{Disk, Folder, Layout, REVOKED, StoreError};
use crate::tokens::Tokens;

/// The latest moment at which the id can have lost its key. The time of this look would be too
/// late: a token that was made between the two must admit the key.
pub(super) fn removed_at(
    keys: &Disk,
    id: &MinionId,
    heard: &FolderChanges,
    is_first: bool,
) -> Time {
    let shard = keys.layout().shard(id);
    // The times in a folder that was swapped in are those of its copying.
    if is_first || heard.lost.contains(&shard) {
        return heard.stopped_changing.unwrap_or_else(clock::now);
    }
    // The times of the file behind a link do not show when it took another's place.
    if keys.is_followed_link(&shard.file(Folder::Accepted, id)) {
        return clock::now();
    }
    let changed = |path: &str| keys.stat(path).ok().flatten().map(|it| it.changed);
    let files = DECIDED.map(|it| changed(&shard.file(it, id)));
    let folder = changed(&shard.folder(Folder::Accepted));
    let latest = folder.and_then(|_| files.into_iter().chain([folder]).max()?);
    latest.map_or_else(clock::now, |nanoseconds| nanoseconds / 1000)
}

/// When a key can last have been removed while no revoker ran: the latest change to a key
/// file, to a folder on the way to one, or to a link that leads there.
pub(super) fn last_change<'a>(
    keys: &Disk,
    ids: impl Iterator<Item = &'a MinionId>,
) -> Option<Time> {
    let layout = keys.layout();
    let folders =
        layout.shards().into_iter().flat_map(|it| [it.path(), it.folder(Folder::Accepted)]);
    let files = ids.flat_map(|id| DECIDED.map(|folder| layout.shard(id).file(folder, id)));
    let paths = Vec::from_iter(folders.chain([layout.root().into()]).chain(files));
    if paths.iter().any(|path| keys.is_followed_link(path)) {
        return None;
    }
    let link = rustix::fs::lstat(keys.path()).ok().filter(|_| layout == Layout::Flat);
    let times =
        paths.iter().filter_map(|path| keys.stat(path).ok()?).chain(link.as_ref().map(Into::into));
    times.map(|it| it.changed / 1000).max()
}

/// Adds to `revoked` the revocations in the audit log. No running revoker may have seen them.
pub(super) fn learn_from_log(
    audit: &Arc<Audit>,
    state: &Disk,
    revoked: &mut HashMap<KeyMark, Time>,
) -> Result<(), StoreError> {
    // Without that folder, the log is the only record of all of them.
    let all = state.stat(REVOKED)?.is_none().then_some(0);
    let Some(since) = all.or(Tokens::in_folder(Arc::clone(audit)).oldest()?) else {
        return Ok(());
    };
    let is_revocation =
        |line: &Line| matches!(&line.event, AuditEvent::Key(it) if it.revoked().is_some());
    for line in audit.read(since, is_revocation)? {
        let Some(key) = line.key().and_then(KeyEvent::revoked).map(Fingerprint::mark) else {
            continue;
        };
        // The line for a change by hand is written after the change, so a time on record is better.
        if line.actor.by != By::Outside || state.revoked_at(key)?.is_none() {
            revoked.insert(key, line.micros());
        }
    }
    Ok(())
}
