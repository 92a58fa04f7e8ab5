//! What a power cut could leave on disk, worked out from the steps taken so far.
//!
//! It promises only what POSIX does. Until a file is synced its content may be torn. Until a
//! folder is synced, each name in it may hold anything that it has held since the last sync,
//! whatever happens to the other names: even a rename may survive by half.

use std::collections::{BTreeMap, BTreeSet};

use saltgate_core::state::Step;

/// One thing that a path may turn out to be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remains {
    Nothing,
    Folder,
    Torn,
    Text(String),
}

#[derive(Clone, Copy)]
enum Entry {
    Nothing,
    Folder,
    /// A place in `Model::files`.
    File(usize),
}

pub struct Model {
    /// What each path has held since its folder was synced. The last is what it holds now.
    names: BTreeMap<String, Vec<Entry>>,
    /// Each file's content, and whether it is synced.
    files: Vec<(String, bool)>,
}

impl Model {
    /// A state folder that has just been made.
    pub fn new() -> Self {
        let mut model = Self { names: BTreeMap::new(), files: Vec::new() };
        model.set(".", Entry::Folder);
        model
    }

    pub fn take(&mut self, step: Step<'_>) {
        match step {
            Step::Read(_) | Step::Append(_) | Step::SyncAppended(_) => {}
            Step::Create(path, bytes) => {
                self.files.push((String::from_utf8_lossy(bytes).trim().into(), false));
                self.set(path, Entry::File(self.files.len() - 1));
            }
            Step::Rename(from, to) if from == to => {}
            Step::Rename(from, to) => {
                self.set(to, self.now(from));
                self.set(from, Entry::Nothing);
            }
            Step::Link(from, to) => self.set(to, self.now(from)),
            Step::Remove(path) => self.set(path, Entry::Nothing),
            Step::MakeFolder(path) => self.set(path, Entry::Folder),
            Step::Sync(path) => match self.now(path) {
                Entry::File(file) => self.files[file].1 = true,
                _ => self.settle(|name| parent(name) == path),
            },
            Step::SyncAll => {
                self.files.iter_mut().for_each(|(_, synced)| *synced = true);
                self.settle(|_| true);
            }
        }
    }

    /// Everything that `path` could be after a power cut now.
    pub fn remains(&self, path: &str) -> BTreeSet<Remains> {
        let held = self.names.get(path).map_or(&[Entry::Nothing][..], Vec::as_slice);
        let mut remains: BTreeSet<_> = (held.iter())
            .map(|entry| match *entry {
                Entry::Nothing => Remains::Nothing,
                Entry::Folder => Remains::Folder,
                Entry::File(file) if self.files[file].1 => {
                    Remains::Text(self.files[file].0.clone())
                }
                Entry::File(_) => Remains::Torn,
            })
            .collect();
        if path != "." && self.remains(parent(path)).contains(&Remains::Nothing) {
            remains.insert(Remains::Nothing);
        }
        remains
    }

    /// Whether `path` is sure to be there, as it is now.
    pub fn is_durable(&self, path: &str) -> bool {
        matches!(Vec::from_iter(self.remains(path))[..], [Remains::Text(_) | Remains::Folder])
    }

    /// A file in use that a power cut could tear. Staged files are never read.
    pub fn tearable(&self) -> Option<&String> {
        let unsynced = |entry: &Entry| matches!(entry, Entry::File(file) if !self.files[*file].1);
        let mut in_use = self.names.iter().filter(|(path, _)| !path.starts_with("staging/"));
        in_use.find(|(_, held)| held.iter().any(unsynced)).map(|(path, _)| path)
    }

    /// Whether a power cut could keep `mark` and lose its neighbour `needed`.
    pub fn may_outlive(&self, mark: &str, needed: &str) -> bool {
        self.names.contains_key(mark) && self.names.get(needed).is_none_or(|held| held.len() > 1)
    }

    fn now(&self, path: &str) -> Entry {
        self.names.get(path).and_then(|held| held.last().copied()).unwrap_or(Entry::Nothing)
    }

    fn set(&mut self, path: &str, entry: Entry) {
        self.names.entry(path.into()).or_insert_with(|| vec![Entry::Nothing]).push(entry);
    }

    fn settle(&mut self, covers: impl Fn(&str) -> bool) {
        for (_, held) in self.names.iter_mut().filter(|(name, _)| covers(name)) {
            held.drain(..held.len() - 1);
        }
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or(if path == "." { ".." } else { "." }, |(parent, _)| parent)
}
