//! Every id's state and key, read while others change them.

use std::collections::BTreeSet;
use std::time::Duration;

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;

use super::FileStore;
use crate::state::{Folder, Layout, Shard, StoreError};
use crate::store::{Backend, KeyText, PRECEDENCE, Surveyed, Visit};

/// Salt's tools take no lock, and 3008's leave an id with no file for a moment. So a master's
/// folders are listed this many times, each time with a pause in which temporary files go.
const FLAT_ROUNDS: (usize, Duration) = (3, Duration::from_millis(100));
const HIDDEN_KEY: &str = "a key whose file name starts with a dot; it is left out, since the \
    master would accept it and not list it";

impl FileStore {
    pub(super) fn survey_shards(&self, visit: &mut Visit<'_>) -> anyhow::Result<()> {
        let layout = self.disk.layout();
        let (rounds, pause) =
            if layout == Layout::Flat { FLAT_ROUNDS } else { (1, Duration::ZERO) };
        for shard in layout.shards() {
            if self.disk.stat(&shard.path())?.is_none() {
                continue;
            }
            let mut done = BTreeSet::new();
            for round in 0..rounds {
                let (ids, strays) = self.names_in(shard)?;
                for stray in strays.into_iter().filter(|_| round == 0) {
                    visit(Surveyed::Flaw(stray))?;
                }
                std::thread::sleep(pause);
                for id in ids {
                    if !done.contains(&id) && self.survey_id(shard, &id, visit)? {
                        done.insert(id);
                    }
                }
            }
        }
        Ok(())
    }

    /// Under the lock, or a key could move from a folder not yet listed to one that was.
    fn names_in(&self, shard: Shard) -> Result<(BTreeSet<MinionId>, Vec<String>), StoreError> {
        let (mut ids, mut strays, _lock) =
            (BTreeSet::new(), Vec::new(), self.disk.lock_shard(shard)?);
        let is_flat = self.disk.layout() == Layout::Flat;
        for folder in Folder::ALL {
            let path = shard.folder(folder);
            let shown = |name: &[u8]| format!("{}/{}", self.shown(&path), Escaped(name));
            self.disk.list(&path, |name| match MinionId::stored(name) {
                Ok(id) if name.starts_with(b".") => {
                    let is_key = || {
                        let file = self.read(folder, &id).ok().flatten();
                        file.is_some_and(|(_, text)| Fingerprint::of_file(&text).is_some())
                    };
                    if is_flat && folder == Folder::Accepted && is_key() {
                        strays.push(format!("{}: {HIDDEN_KEY}", shown(name)));
                    }
                }
                // Other tools keep folders among a master's keys. Among saltgate's, one is damage.
                Ok(id) if is_flat && matches!(self.seen(folder, &id), Ok(None)) => {}
                Ok(id) if self.shard(&id) == shard => _ = ids.insert(id),
                _ => strays.push(format!("{}: no lookup finds it, so it is left out", shown(name))),
            })?;
        }
        Ok((ids, strays))
    }

    /// Says whether the id has any file.
    fn survey_id(
        &self,
        shard: Shard,
        id: &MinionId,
        visit: &mut Visit<'_>,
    ) -> anyhow::Result<bool> {
        let mut states = self.states(id)?;
        if states.len() != 1 {
            // It may have moved under that look. Under the lock it does not.
            let _lock = self.disk.lock_shard(shard)?;
            states = self.states(id)?;
        }
        let denied = self.text(Folder::Denied, id)?.map(|text| (Folder::Denied, text));
        let (counts, is_found) =
            (states.first().map(|(folder, _)| *folder), !states.is_empty() || denied.is_some());
        for (folder, text) in states.into_iter().chain(denied) {
            let place = || self.shown(&shard.file(folder, id));
            match counts.filter(|&counts| ![counts, Folder::Denied].contains(&folder)) {
                Some(other) => {
                    let flaw =
                        format!("{}: left out, since the id is also {}", place(), other.name());
                    visit(Surveyed::Flaw(flaw))?;
                }
                None => text.pass_on(folder, id, place, visit)?,
            }
        }
        Ok(is_found)
    }

    /// The id's files, the one that counts first.
    fn states(&self, id: &MinionId) -> Result<Vec<(Folder, KeyText)>, StoreError> {
        let file = |folder| Some(self.text(folder, id).transpose()?.map(|text| (folder, text)));
        PRECEDENCE.into_iter().filter_map(file).collect()
    }

    fn text(&self, folder: Folder, id: &MinionId) -> Result<Option<KeyText>, StoreError> {
        match self.read(folder, id) {
            Err(error) if error.is_odd_file() => {
                Ok(Some(KeyText::not_a_key("not a regular file of a key's size")))
            }
            file => Ok(file?.map(|(_, text)| KeyText::of(text))),
        }
    }

    fn shown(&self, path: &str) -> String {
        Escaped::path(&self.disk.path().join(path)).to_string()
    }
}
