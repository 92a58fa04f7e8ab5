//! Telling keys that went with their folder from keys that someone deleted. A restore brings only
//! the first kind back.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, UNIX_EPOCH};

use saltgate_proto::id::MinionId;

use crate::state::{Disk, Folder};

/// Keys count as still going for so long after the last one went.
const PAUSE: Duration = Duration::from_millis(500);
/// How long their audit lines wait at most.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// Each folder's inode and, since an inode is soon used again, the microsecond of its making.
pub(super) type Births = BTreeMap<String, (u64, Option<u64>)>;

/// The folders that are no longer the ones that held the keys.
#[derive(Default)]
pub(super) struct RemadeFolders(BTreeSet<String>);

impl RemadeFolders {
    /// Brings `births` up to date for the folders that hold `ids`. `had` says whether an id had a
    /// file in a folder.
    pub(super) fn find(
        keys: &Disk,
        folders: &[Folder],
        ids: &[MinionId],
        births: &mut Births,
        had: impl Fn(&MinionId, Folder) -> bool,
    ) -> Self {
        let shards = BTreeSet::from_iter(ids.iter().map(|id| keys.layout().shard(id)));
        let mut remade = BTreeSet::new();
        for path in shards.iter().flat_map(|shard| folders.iter().map(|&it| shard.folder(it))) {
            let Ok(found) = keys.path().join(&path).metadata() else { continue };
            let made = found.created().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
            let birth = (found.ino(), made.and_then(|it| it.as_micros().try_into().ok()));
            if births.insert(path.clone(), birth).is_some_and(|last| last != birth) {
                remade.insert(path);
            }
        }
        let was_copied = |id: &MinionId| {
            let shard = keys.layout().shard(id);
            folders.iter().any(|&folder| {
                had(id, folder)
                    && remade.contains(&shard.folder(folder))
                    && !matches!(keys.stat(&shard.file(folder, id)), Ok(None))
            })
        };
        // What a copy lacks was left out of it on purpose.
        if !remade.is_empty() && ids.iter().any(was_copied) {
            remade.clear();
        }
        Self(remade)
    }

    /// Whether the folder that had the id's file is gone, even if another has its name now.
    pub(super) fn is_lost(&self, keys: &Disk, id: &MinionId, folder: Folder) -> bool {
        let path = keys.layout().shard(id).folder(folder);
        self.0.contains(&path) || matches!(keys.stat(&path), Ok(None))
    }
}

/// `rm -r` removes files before their folder. So while several keys are going, their audit lines
/// wait to see whether the folder follows. Nothing else waits.
#[derive(Default)]
pub(super) struct RemovalsInProgress {
    ids: BTreeSet<MinionId>,
    /// When the first and the last of them were missed.
    times: Option<(Instant, Instant)>,
}

impl RemovalsInProgress {
    /// Takes the ids that are `missing` at this look, and says whether their lines should wait.
    pub(super) fn goes_on(&mut self, missing: &[&MinionId]) -> bool {
        let (now, known) = (Instant::now(), self.ids.len());
        self.ids.extend(missing.iter().copied().cloned());
        let (first, last) = self.times.get_or_insert((now, now));
        if self.ids.len() > known {
            *last = now;
        }
        let goes_on = missing.len() > 1 && now - *last < PAUSE && now - *first < MAX_WAIT;
        if !goes_on {
            *self = Self::default();
        }
        goes_on
    }
}
