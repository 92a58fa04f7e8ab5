//! Every id's state and key, read while others change them.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Folder, Layout, PRECEDENCE, Placeholder, Shard, Store, StoreError};
use crate::crypto::PublicKey;
use crate::id::MinionId;
use crate::text::Escaped;

/// Salt's tools take no lock, and 3008's leave an id with no file for a moment. So a master's
/// folders are listed this many times, each time with a pause in which temporary files go.
const FLAT_ROUNDS: (usize, Duration) = (3, Duration::from_millis(100));
const HIDDEN_KEY: &str =
    "a key in a dot file, which the master accepts and does not list; left out";

/// What a survey meets.
pub enum Surveyed<'a> {
    /// An id's one state, or its denied record. The text is a sound key or a placeholder.
    Key(Folder, &'a MinionId, &'a [u8]),
    /// A file that is not passed on as it is: its path, why, and what stands for it.
    Flaw(String),
}

type Visit<'a> = dyn FnMut(Surveyed<'_>) -> anyhow::Result<()> + 'a;
/// A file's content, or why it is no key.
type Text = Result<Vec<u8>, String>;

impl Store {
    /// Visits each id once, in a state that it had meanwhile. None that stays is missed.
    pub fn survey(&self, visit: &mut Visit<'_>) -> anyhow::Result<()> {
        #[cfg(feature = "postgres")]
        if let Some(database) = self.database() {
            return survey_rows(database, visit);
        }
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
        let (mut ids, mut strays, _lock) = (BTreeSet::new(), Vec::new(), self.lock_shard(shard)?);
        let is_flat = self.disk.layout() == Layout::Flat;
        for folder in Folder::ALL {
            let path = shard.folder(folder);
            let shown = |name: &[u8]| format!("{}/{}", self.shown(&path), Escaped(name));
            self.disk.list(&path, |name| match MinionId::stored(name) {
                Ok(id) if name.starts_with(b".") => {
                    let is_key = || self.fingerprint(folder, &id).is_some();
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
            let _lock = self.lock_shard(shard)?;
            states = self.states(id)?;
        }
        let denied = self.text(Folder::Denied, id)?.map(|text| (Folder::Denied, text));
        let (counts, is_found) =
            (states.first().map(|(folder, _)| *folder), !states.is_empty() || denied.is_some());
        for (folder, text) in states.into_iter().chain(denied) {
            let place = || self.shown(&shard.file(folder, id));
            match counts.filter(|&counts| ![counts, Folder::Denied].contains(&folder)) {
                Some(other) => {
                    let (place, other) = (place(), other.name());
                    visit(Surveyed::Flaw(format!(
                        "{place}: left out, since the id is also {other}"
                    )))?;
                }
                None => pass_on(folder, id, text, place, visit)?,
            }
        }
        Ok(is_found)
    }

    /// The id's files, the one that counts first.
    fn states(&self, id: &MinionId) -> Result<Vec<(Folder, Text)>, StoreError> {
        let file = |folder| Some(self.text(folder, id).transpose()?.map(|text| (folder, text)));
        PRECEDENCE.into_iter().filter_map(file).collect()
    }

    fn text(&self, folder: Folder, id: &MinionId) -> Result<Option<Text>, StoreError> {
        match self.read(folder, id) {
            Err(error) if error.is_odd_file() => {
                Ok(Some(Err("not a regular file of a key's size".into())))
            }
            file => Ok(file?.map(|(_, text)| checked(text))),
        }
    }

    fn shown(&self, path: &str) -> String {
        Escaped::path(&self.disk.path().join(path)).to_string()
    }
}

#[cfg(feature = "postgres")]
fn survey_rows(database: &crate::database::Database, visit: &mut Visit<'_>) -> anyhow::Result<()> {
    Ok(database.run_slow(async |client| {
        super::postgres::each_row(&client.transaction().await?, |id, row| {
            let (folder, text) = (row.seen.folder, checked(row.text));
            pass_on(folder, &id, text, || format!("the {} key of {id}", folder.name()), visit)
        })
        .await
    })?)
}

fn checked(text: Vec<u8>) -> Text {
    match PublicKey::from_pem(&text) {
        Err(error) if Placeholder::of(&text).is_none() => Err(error.to_string()),
        _ => Ok(text),
    }
}

fn pass_on(
    folder: Folder,
    id: &MinionId,
    text: Text,
    place: impl Fn() -> String,
    visit: &mut Visit<'_>,
) -> anyhow::Result<()> {
    let flaw = |what| Surveyed::Flaw(format!("{}: {what}", place()));
    match text {
        Ok(text) => visit(Surveyed::Key(folder, id, &text)),
        Err(cause) if folder == Folder::Denied => visit(flaw(format!("{cause}; left out"))),
        Err(cause) => {
            visit(flaw(format!("{cause}; the id counts as reserved")))?;
            visit(Surveyed::Key(folder, id, Placeholder::Repair.text()))
        }
    }
}
