//! The machines that have joined on a proof, so that each does so once.
//!
//! In a state folder they are the lines of one file, which only grows until it is at its limit.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::OFlags;
use saltgate_proto::crypto::{KeyMark, PublicKey};
use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};

use crate::audit::Audit;
use crate::os::files::{self, FileLock};
use crate::state::{Disk, INSTANCES, Lookup, StoreError};

/// Past this many, the oldest tenth is forgotten.
pub const MAX_INSTANCES: usize = 1_000_000;
/// What each line starts with: the version of its format.
const FORMAT: &str = "1";

/// The start of a hash. No text from a minion is kept.
pub type Name = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Joined {
    /// Of the join that admitted it. Only the same join may replace its key.
    pub scope: Name,
    pub instance: Name,
    /// Of the id and the key.
    pub holder: Name,
    /// When its proof was made, in seconds since 1970.
    pub issued: i64,
}

pub struct Question {
    pub instance: Name,
    /// The holder that the id has now.
    pub rival: Option<Name>,
    pub marks: [KeyMark; 2],
}

pub struct Found {
    /// What the instance has joined as.
    pub holder: Option<Name>,
    /// The latest join of the rival.
    pub rival: Option<Joined>,
    /// Whether the key was ever revoked.
    pub is_revoked: bool,
}

pub trait InstanceStore: Send + Sync {
    fn look_up(&self, question: Question) -> Lookup<'_, Found>;

    /// Ties an instance to its holder ahead of the key's acceptance, unless it has another.
    /// The `marks` are the key's, which may have been revoked since it was looked up.
    fn take(&self, joined: Joined, marks: [KeyMark; 2]) -> Lookup<'_, bool>;
}

pub fn name_of(parts: &[&str]) -> Name {
    let hash = Sha256::digest(serde_json::json!(parts).to_string());
    std::array::from_fn(|at| hash[at])
}

pub fn holder_of(id: &MinionId, key: &PublicKey) -> Name {
    name_of(&[id.as_str(), &hex::encode(key.digest())])
}

impl Joined {
    fn line(&self) -> String {
        let [scope, instance, holder] = [self.scope, self.instance, self.holder].map(hex::encode);
        // It also starts with a line ending, in case a crash has cut the last line short.
        format!("\n{FORMAT} {scope} {instance} {holder} {} .", self.issued)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let name = |text| <Name as hex::FromHex>::from_hex(text).ok();
        let words = Vec::from_iter(str::from_utf8(line).ok()?.split_ascii_whitespace());
        let [FORMAT, scope, instance, holder, issued, "."] = words[..] else { return None };
        let (scope, instance, holder) = (name(scope)?, name(instance)?, name(holder)?);
        Some(Self { scope, instance, holder, issued: issued.parse().ok()? })
    }

    /// All in a state folder, the oldest first.
    pub fn all_in(state: &Disk) -> Result<Vec<Self>, StoreError> {
        let file = files::optional(state.open_at(INSTANCES, OFlags::RDONLY));
        let all = file.and_then(|file| file.map_or(Ok(Vec::new()), |file| read_from(&file, 0)));
        all.map_err(|cause| state.error(INSTANCES, cause))
    }

    /// Writes them durably, in place of any others.
    pub fn put_all(state: &Disk, all: &[Self]) -> Result<(), StoreError> {
        state.replace_file(INSTANCES, &Self::file_of(all))
    }

    pub fn file_of(all: &[Self]) -> Vec<u8> {
        all.iter().map(Self::line).collect::<String>().into()
    }
}

fn read_from(mut file: &File, start: u64) -> io::Result<Vec<Joined>> {
    file.seek(SeekFrom::Start(start))?;
    let lines = BufReader::new(file).split(b'\n');
    lines.filter_map(|line| line.map(|line| Joined::parse(&line)).transpose()).collect()
}

/// Two runs of a master may each have one for a moment, so it locks the file and reads what is new.
pub struct InstanceFile {
    audit: Arc<Audit>,
    known: Mutex<Known>,
    /// How many of this one's writes are durable. One sync serves all that wait for it.
    synced: tokio::sync::Mutex<u64>,
}

#[derive(Default)]
struct Known {
    /// The file's inode, and how much of it has been read.
    read: (u64, u64),
    holders: HashMap<Name, Name>,
    joins: HashMap<Name, Joined>,
    writes: u64,
}

impl Known {
    fn add(&mut self, joined: Joined) {
        self.holders.entry(joined.instance).or_insert(joined.holder);
        self.joins.insert(joined.holder, joined);
    }
}

impl InstanceFile {
    pub fn new(audit: Arc<Audit>) -> Self {
        Self { audit, known: Mutex::default(), synced: 0.into() }
    }

    fn is_revoked(&self, marks: [KeyMark; 2]) -> Result<bool, StoreError> {
        let [by_key, by_text] = marks.map(|mark| self.audit.disk().revoked_at(mark));
        Ok(by_key?.or(by_text?).is_some())
    }

    /// Runs `work` under the file's lock, once all of it is known. It blocks.
    fn locked<T>(
        &self,
        work: impl FnOnce(&mut Known, &File) -> io::Result<T>,
    ) -> Result<T, StoreError> {
        let (state, mut known) = (self.audit.disk(), self.known.lock());
        let fault = |cause| state.error(INSTANCES, cause);
        let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CREATE;
        let file = state.as_owner(|| state.open_at(INSTANCES, flags)).map_err(fault)?;
        let FileLock(file) = &FileLock(state.lock(file, INSTANCES, File::try_lock)?);
        let found = file.metadata().map_err(fault)?;
        if found.nlink() == 0 {
            return Err(StoreError::passing(
                state.path().join(INSTANCES),
                "it has just been replaced",
            ));
        }
        if known.read.0 != found.ino() || known.read.1 > found.len() {
            *known = Known { writes: known.writes, ..Known::default() };
        }
        if known.read.1 < found.len() {
            read_from(file, known.read.1).map_err(fault)?.into_iter().for_each(|it| known.add(it));
        }
        known.read = (found.ino(), found.len());
        if known.holders.len() > MAX_INSTANCES {
            let all = Joined::all_in(state)?;
            Joined::put_all(state, &all[all.len() / 10..])?;
            return Err(StoreError::passing(
                state.path().join(INSTANCES),
                "it has just been trimmed",
            ));
        }
        work(&mut known, file).map_err(fault)
    }
}

impl InstanceStore for InstanceFile {
    fn look_up(&self, Question { instance, rival, marks }: Question) -> Lookup<'_, Found> {
        Box::pin(async move {
            let is_revoked = self.is_revoked(marks)?;
            let Some(file) = self.audit.disk().stat(INSTANCES)? else {
                return Ok(Found { holder: None, rival: None, is_revoked });
            };
            let find = |known: &Known| Found {
                holder: known.holders.get(&instance).copied(),
                rival: rival.and_then(|holder| known.joins.get(&holder)).copied(),
                is_revoked,
            };
            // The file needs no lock if it has nothing new.
            let whole = (file.inode, file.size.cast_unsigned());
            let found = Some(self.known.lock()).filter(|it| it.read == whole).map(|it| find(&it));
            found.map_or_else(|| self.locked(|known, _| Ok(find(known))), Ok)
        })
    }

    fn take(&self, joined: Joined, marks: [KeyMark; 2]) -> Lookup<'_, bool> {
        Box::pin(async move {
            let written = self.locked(|known, mut file| {
                match known.holders.get(&joined.instance) {
                    Some(holder) if *holder != joined.holder => return Ok(None),
                    // Its writer may have been stopped ahead of its sync.
                    Some(_) => {}
                    None => {
                        let line = joined.line();
                        file.write_all(line.as_bytes())?;
                        known.add(joined);
                        known.read.1 += line.len() as u64;
                    }
                }
                known.writes += 1;
                Ok(Some(known.writes))
            })?;
            let Some(written) = written else { return Ok(false) };
            let mut synced = self.synced.lock().await;
            if *synced < written {
                let (writes, is_first) = (self.known.lock().writes, *synced == 0);
                self.audit.disk().sync(INSTANCES)?;
                is_first.then(|| self.audit.disk().sync(".")).transpose()?;
                *synced = writes;
            }
            Ok(!self.is_revoked(marks)?)
        })
    }
}
