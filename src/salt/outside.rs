//! Puts in the audit log what `salt-key`, the master or anything else does to a master's keys.
//!
//! The log says what the key folders should hold. Whatever they hold besides came from outside.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::key_watch::{KeyWatch, Touch};
use crate::audit::{AUDITED_KEYS, Actor, Audit, By, Deed, KeyDeed, Line, Pen, Reader};
use crate::crypto::Fingerprint;
use crate::id::MinionId;
use crate::sightings::{self, Time};
use crate::store::{Disk, Folder, Store, StoreError};

const FORMAT: u32 = 1;
/// Room for a million keys with long ids.
const MAX_RECORD_BYTES: usize = 512 << 20;
/// The record is written this often at most. After a crash, the log brings it up to date.
const RECORD_INTERVAL: Duration = Duration::from_secs(300);
/// So many ids are compared under one hold of the lock that sign-ins need too.
const GROUP: usize = 256;

/// An id's files, in the order of `Folder::ALL`, each with its fingerprint if it is a key.
type Files = [Option<Option<Fingerprint>>; 4];

/// What the log has accounted for up to `time`, kept from one run to the next.
#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    time: Time,
    pki_dir: PathBuf,
    keys: Vec<(MinionId, Folder, Option<Fingerprint>)>,
}

/// Follows all four key folders.
pub struct OutsideChanges {
    watch: KeyWatch,
    audit: Arc<Audit>,
    log: Reader,
    /// Just before the log was last read.
    read_at: Time,
    expected: HashMap<MinionId, Files>,
    /// Ids to look at. They stay after an error.
    touched: BTreeSet<MinionId>,
    /// With no record of an earlier run, the keys that are there first are taken as given.
    has_baseline: bool,
    is_recorded: bool,
    next_record: Instant,
}

impl OutsideChanges {
    /// Goes on from where the last run left off.
    pub fn watch(pki_dir: &Path, audit: Arc<Audit>) -> anyhow::Result<Self> {
        let watch = KeyWatch::new(pki_dir, &Folder::ALL)?;
        let record = load(audit.disk()).filter(|record| record.pki_dir == pki_dir);
        let read_at = record.as_ref().map_or_else(sightings::now, |record| record.time);
        let mut this = Self {
            watch,
            audit,
            log: Reader::since(read_at),
            read_at,
            expected: HashMap::new(),
            touched: BTreeSet::new(),
            has_baseline: record.is_some(),
            is_recorded: false,
            next_record: Instant::now(),
        };
        for (id, folder, fingerprint) in record.into_iter().flat_map(|record| record.keys) {
            this.expected.entry(id).or_default()[folder as usize] = Some(fingerprint);
        }
        this.read_log(|_| true)?.iter().for_each(|line| this.replay(line));
        Ok(this)
    }

    /// Logs what has changed. The record for the next run is written if due, or `at_once`.
    pub fn poll(&mut self, at_once: bool) -> anyhow::Result<()> {
        self.watch.drain(|touch| {
            if let Touch::Key(id) = touch {
                self.touched.insert(id);
            }
        });
        let store = Store::new(Disk::open_shared(&self.watch.pki_dir)?);
        for folder in Folder::ALL {
            if self.watch.has_lost(folder) {
                let was_there =
                    self.expected.iter().filter(|(_, files)| files[folder as usize].is_some());
                self.touched.extend(was_there.map(|(id, _)| id.clone()));
                // The master makes each folder when it first needs it.
                if store.disk().stat(folder.salt_name())?.is_some() {
                    self.touched.extend(self.watch.find_again(folder)?);
                }
            }
        }
        // Salt's temporary files have such names, and no minion can.
        self.touched.retain(|id| !id.as_str().starts_with('.'));
        if !self.touched.is_empty() {
            self.is_recorded = false;
            self.compare(&store)?;
        }
        self.has_baseline = true;
        if !self.is_recorded && (at_once || Instant::now() >= self.next_record) {
            self.next_record = Instant::now() + RECORD_INTERVAL;
            self.save()?;
        }
        Ok(())
    }

    fn compare(&mut self, store: &Store) -> anyhow::Result<()> {
        let audit = Arc::clone(&self.audit);
        let (mut pen, mut suspects) = (audit.pen(), Vec::new());
        self.catch_up(&mut pen)?;
        for id in self.touched.clone() {
            let found = files_of(store, &id)?;
            if !self.has_baseline {
                self.expect(&id, found);
            } else if found != self.expected(&id) {
                suspects.push(id);
            }
        }
        for group in suspects.chunks(GROUP) {
            // saltgate logs and makes each change under this lock, so none is half-way now.
            let lock = store.lock_shard(store.disk().layout().shard(&group[0]))?;
            self.catch_up(&mut pen)?;
            for id in group {
                let found = files_of(store, id)?;
                for deed in deeds(id, self.expected(id), found) {
                    pen.write(&Actor::new(By::Outside), Deed::Key(deed))?;
                }
                self.expect(id, found);
            }
            drop(lock);
            // Long enough for a writer that waits for the lock to take it.
            std::thread::sleep(Duration::from_millis(2));
        }
        self.touched.clear();
        Ok(pen.sync()?)
    }

    /// Takes in saltgate's own changes, from this process and any other.
    fn catch_up(&mut self, pen: &mut Pen<'_>) -> Result<(), StoreError> {
        for line in self.read_log(|line| line.actor.by != By::Outside)? {
            // It found the id free, so whatever was there had been deleted a moment before.
            if let Deed::Key(KeyDeed { id, from: None, to: Some(to), .. }) = &line.deed
                && to.state().is_some()
            {
                let (before, mut freed) = (self.expected(id), Files::default());
                freed[Folder::Denied as usize] = before[Folder::Denied as usize];
                for deed in deeds(id, before, freed) {
                    pen.write(&Actor::new(By::Outside), Deed::Key(deed))?;
                }
                self.expect(id, freed);
            }
            self.replay(&line);
        }
        Ok(())
    }

    fn read_log(&mut self, wanted: fn(&Line) -> bool) -> Result<Vec<Line>, StoreError> {
        let now = sightings::now();
        self.log.read(self.audit.disk(), wanted).inspect(|_| self.read_at = now)
    }

    fn replay(&mut self, line: &Line) {
        let (key, gone, there, fingerprint) = match &line.deed {
            Deed::Key(key) => (key, key.from, key.to, key.fingerprint),
            Deed::KeyUndone(key) => (key, key.to, key.from, key.replaced.or(key.fingerprint)),
            _ => return,
        };
        let mut files = self.expected(&key.id);
        gone.inspect(|&folder| files[folder as usize] = None);
        there.inspect(|&folder| files[folder as usize] = Some(fingerprint));
        self.expect(&key.id, files);
    }

    fn expected(&self, id: &MinionId) -> Files {
        self.expected.get(id).copied().unwrap_or_default()
    }

    fn expect(&mut self, id: &MinionId, files: Files) {
        match files == Files::default() {
            true => self.expected.remove(id),
            false => self.expected.insert(id.clone(), files),
        };
    }

    fn save(&mut self) -> anyhow::Result<()> {
        let keys = self.expected.iter().flat_map(|(id, files)| {
            Folder::ALL
                .into_iter()
                .zip(files)
                .filter_map(|(folder, file)| Some((id.clone(), folder, (*file)?)))
        });
        let pki_dir = self.watch.pki_dir.clone();
        let record = Record { format: FORMAT, time: self.read_at, pki_dir, keys: keys.collect() };
        self.audit.disk().replace_file(AUDITED_KEYS, &serde_json::to_vec(&record)?)?;
        self.is_recorded = true;
        Ok(())
    }
}

fn load(state: &Disk) -> Option<Record> {
    let file = state.read(AUDITED_KEYS, MAX_RECORD_BYTES).transpose()?;
    let record = file.ok().and_then(|file| serde_json::from_slice::<Record>(&file.bytes).ok());
    record.filter(|record| record.format == FORMAT).or_else(|| {
        tracing::warn!(
            "{AUDITED_KEYS} cannot be read, so the audit log misses what changed since the last run"
        );
        None
    })
}

fn files_of(store: &Store, id: &MinionId) -> Result<Files, StoreError> {
    let mut files = Files::default();
    for folder in Folder::ALL {
        files[folder as usize] = match store.read(folder, id) {
            Err(error) if error.is_odd_file() => Some(None),
            file => file?.map(|(_, text)| Fingerprint::of_file(&text)),
        };
    }
    Ok(files)
}

/// The fewest changes that lead from `before` to `after`.
fn deeds(id: &MinionId, before: Files, after: Files) -> Vec<KeyDeed> {
    let only_in = |one: Files, other: Files| {
        let differing = Folder::ALL
            .into_iter()
            .filter(|&folder| one[folder as usize] != other[folder as usize]);
        Vec::from_iter(differing.filter_map(|folder| Some((folder, one[folder as usize]?))))
    };
    let deed = |from, to, fingerprint, replaced| KeyDeed {
        id: id.clone(),
        from,
        to,
        fingerprint,
        replaced,
    };
    let (mut gone, mut deeds) = (only_in(before, after), Vec::new());
    for (to, fingerprint) in only_in(after, before) {
        let moved =
            gone.iter().position(|&(_, old)| old == fingerprint).map(|place| gone.remove(place).0);
        let replaced =
            gone.iter().position(|&(from, _)| from == to).map(|place| gone.remove(place));
        let from = moved.or(replaced.map(|(from, _)| from));
        deeds.push(deed(from, Some(to), fingerprint, replaced.and_then(|(_, old)| old)));
    }
    deeds.extend(gone.into_iter().map(|(from, old)| deed(Some(from), None, old, None)));
    deeds
}
