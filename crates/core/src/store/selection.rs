//! The keys that an operator names.

use std::collections::BTreeSet;

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::glob::Glob;

use super::{KeyVersion, Store};
use crate::state::{Folder, StoreError};

/// Ids, named outright or by pattern, and perhaps only their key with one fingerprint.
#[derive(Debug, Default)]
pub struct Selection {
    ids: BTreeSet<MinionId>,
    /// Ids as a listing shows them. No id holds a backslash, so these are never ids themselves.
    escaped: BTreeSet<String>,
    globs: Vec<Glob>,
    fingerprint: Option<Fingerprint>,
}

impl Selection {
    /// A comma-separated list of ids and globs.
    pub fn patterns(list: &str) -> Self {
        let mut selection = Self::default();
        for pattern in list.split(',') {
            if pattern.contains(['*', '?', '[']) {
                selection.globs.push(Glob::new(pattern));
            } else {
                selection.add_name(pattern);
            }
        }
        selection
    }

    /// One id, whatever characters it holds.
    pub fn literal(name: &str) -> Self {
        let mut selection = Self::default();
        selection.add_name(name);
        selection
    }

    pub fn of(ids: impl IntoIterator<Item = MinionId>) -> Self {
        Self { ids: ids.into_iter().collect(), ..Self::default() }
    }

    fn add_name(&mut self, name: &str) {
        if name.contains('\\') {
            self.escaped.insert(name.to_owned());
        }
        self.ids.extend(MinionId::offered(name.as_bytes()));
    }

    pub fn with_fingerprint(self, fingerprint: Option<Fingerprint>) -> Self {
        Self { fingerprint, ..self }
    }

    /// Whether one fingerprint is asked for, and left to choose between several `ids`. Whoever has
    /// a key can offer it under any id, so that would give its holder the others.
    pub fn is_ambiguous(&self, ids: &BTreeSet<&MinionId>) -> bool {
        self.fingerprint.is_some() && ids.len() > 1 && !ids.iter().all(|id| self.names(id))
    }

    /// Whether the operator picked this id on purpose, and not with a glob.
    pub fn names(&self, id: &MinionId) -> bool {
        self.ids.contains(id)
            || (!self.escaped.is_empty() && self.escaped.contains(&id.to_string()))
    }

    /// Whether the id is named or fits a glob.
    pub fn matches(&self, id: &MinionId) -> bool {
        self.names(id) || self.globs.iter().any(|glob| glob.matches(id.as_str()))
    }

    /// Whether a file's content has the fingerprint that is asked for, if any is.
    pub fn admits(&self, text: &[u8]) -> bool {
        self.fingerprint.is_none_or(|wanted| Fingerprint::of_file(text) == Some(wanted))
    }

    /// The chosen ids in one folder, in order. Without a fingerprint, only names are read.
    pub fn ids(&self, store: &Store, folder: Folder) -> Result<Vec<MinionId>, StoreError> {
        if self.needs_scan() && self.fingerprint.is_none() {
            return self.candidates(store, folder);
        }
        Ok(self.files(store, folder)?.into_iter().map(|(id, _)| id).collect())
    }

    /// The same, with the version of each file.
    pub fn files(
        &self,
        store: &Store,
        folder: Folder,
    ) -> Result<Vec<(MinionId, KeyVersion)>, StoreError> {
        let mut found = Vec::new();
        store.each(&self.candidates(store, folder)?, |store, id| {
            let seen = match self.fingerprint {
                None => store.seen(folder, id)?,
                Some(_) => match store.read(folder, id) {
                    Err(error) if error.is_odd_file() => None,
                    file => file?.filter(|(_, text)| self.admits(text)).map(|(seen, _)| seen),
                },
            };
            found.extend(seen.map(|seen| (id.clone(), seen)));
            Ok::<_, StoreError>(())
        })?;
        Ok(found)
    }

    fn needs_scan(&self) -> bool {
        !self.globs.is_empty() || !self.escaped.is_empty()
    }

    fn candidates(&self, store: &Store, folder: Folder) -> Result<Vec<MinionId>, StoreError> {
        let ids = if self.needs_scan() { store.list(folder)? } else { self.ids.clone() };
        Ok(ids.into_iter().filter(|id| self.matches(id)).collect())
    }
}
