//! What has happened since a backup was taken, as far as the folder that it replaces can tell.

use std::collections::BTreeMap;

use serde::Serialize;

use super::take::token_files;
use crate::crypto::Fingerprint;
use crate::enrolment::{TOKENS, TokenName};
use crate::id::MinionId;
use crate::salt::key_folder;
use crate::store::{AUTOSIGN_STUBS, Disk, Folder, Store, Surveyed};

/// Each id's state, and its key unless it is reserved.
pub(super) type States = BTreeMap<MinionId, (Folder, Option<Fingerprint>)>;

/// The decisions that a restore takes back.
#[derive(Serialize)]
pub struct Reversals {
    /// Their keys are accepted in the backup, and not now.
    pub accepted_again: Vec<MinionId>,
    /// Their keys are accepted now, and not in the backup.
    pub no_longer_accepted: Vec<MinionId>,
    /// They are rejected now, and not in the backup.
    pub no_longer_rejected: Vec<MinionId>,
}

/// Reads every id's state, and tells `also` of all that it meets.
pub(super) fn states(
    store: &Store,
    mut also: impl FnMut(Surveyed<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<States> {
    let mut states = States::new();
    store.survey(&mut |found| {
        if let Surveyed::Key(folder, id, text) = found
            && folder != Folder::Denied
        {
            states.insert(id.clone(), (folder, Fingerprint::of_file(text)));
        }
        also(found)
    })?;
    Ok(states)
}

impl Reversals {
    pub(super) fn between(now: &States, backup: &States) -> Self {
        let only_in = |one: &States, other: &States, wanted| {
            let differs = |(id, state): &(&MinionId, &_)| other.get(*id) != Some(*state);
            let ids = one.iter().filter(|(_, (folder, key))| *folder == wanted && key.is_some());
            ids.filter(differs).map(|(id, _)| id.clone()).collect()
        };
        Self {
            accepted_again: only_in(backup, now, Folder::Accepted),
            no_longer_accepted: only_in(now, backup, Folder::Accepted),
            no_longer_rejected: only_in(now, backup, Folder::Rejected),
        }
    }
}

/// Gives the new tokens every use that has been taken since, and removes those that are gone.
/// Says how many it removed, or `None` if the current folder has never had a token.
pub(super) fn tokens(current: &Disk, new: &Disk) -> anyhow::Result<Option<usize>> {
    if current.stat(TOKENS)?.is_none() {
        return Ok(None);
    }
    // Even if it stays empty, it tells the next restore that tokens are known here.
    new.make_folder(TOKENS)?;
    let (mut names, mut removed) = (Vec::new(), 0);
    new.list(TOKENS, |name| names.extend(TokenName::parse(name)))?;
    for name in names {
        // One whose uses cannot be read may have none left.
        let files = token_files(current, name).unwrap_or_default();
        if files.is_empty() {
            new.remove_tree(&format!("{TOKENS}/{name}"))?;
            removed += 1;
        }
        for (path, bytes) in files {
            if new.stat(&path)?.is_none() {
                new.create(&path, &bytes)?;
            }
        }
    }
    Ok(Some(removed))
}

/// A stub admits its id once, so one that has gone since stays gone.
pub(super) fn stubs(current: &Disk, new: &Disk) -> anyhow::Result<()> {
    if current.stat(AUTOSIGN_STUBS)?.is_some() {
        for (path, _) in key_folder::stubs(new)? {
            if !matches!(current.stat(&path), Ok(Some(_))) {
                new.remove(&path)?;
            }
        }
    }
    Ok(())
}
