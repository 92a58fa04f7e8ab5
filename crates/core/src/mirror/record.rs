//! What the files and the database last agreed on, kept from one run to the next. A side that
//! differs from it is the side that has changed.
//!
//! The file is a line that names the format, and then JSON lines. A later line outranks an earlier.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::ensure;
use parking_lot::RwLock;
use rustix::fs::OFlags;
use saltgate_proto::crypto::KeyMark;
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

use super::{Marks, Placed};
use crate::os::clock::{self, Time};
use crate::state::{Disk, Folder, MIRROR_RECORD, StoreError};

const NAME: &str = "saltgate mirror ";
const FORMAT: &str = "saltgate mirror 1";
/// Room for a million keys with long ids, and as many changes.
const MAX_BYTES: usize = 1 << 30;
/// The file is written anew once it has this many lines more than two for each id.
const SPARE_LINES: usize = 4096;

/// Why an id's file is not the one on record, while the database still has that one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Loss {
    /// Someone meant it, at about this time, so it spreads.
    Revoked(Time),
    /// Someone accepted this key here and deleted it again, with no word to the database between.
    Withdrawn(KeyMark),
    /// It went with many others, so an operator must choose.
    Held,
    /// It went with its folder.
    FolderGone,
    /// The database's key is to take its place, whatever is there.
    Overruled,
}

impl Loss {
    pub(super) fn revoked_now() -> Self {
        Self::Revoked(clock::now())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Entry {
    pub marks: Marks,
    /// Of the rows, or 0 if they have to be read again.
    pub stamp: i64,
    /// When the key's row was placed, by the database's clock, or 0 if that is not known yet.
    pub placed: Time,
    pub loss: Option<Loss>,
}

impl Entry {
    pub(super) fn is_revoked(&self) -> bool {
        matches!(self.loss, Some(Loss::Revoked(_)))
    }
}

/// A folder's inode and, since an inode is soon used again, the microsecond of its making.
pub(super) type Birth = (u64, Option<Time>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Header {
    /// In the order of `Folder::ALL`.
    pub births: [Option<Birth>; 4],
    /// When the mirror first saw the folder of accepted keys that is there now.
    pub accepted_since: Time,
    /// The revocations up to about this number have reached the files.
    pub revocations: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Header(Header),
    Id(MinionId, [Option<(Folder, String)>; 2], i64, Time, Option<Loss>),
}

/// Sign-ins read these too.
pub(super) type Entries = Arc<RwLock<HashMap<MinionId, Entry>>>;

pub struct MirrorRecord {
    pub(super) entries: Entries,
    header: Header,
    held: usize,
    lines: usize,
    /// The lines to append, or `None` if the file must be written anew.
    unsaved: Option<Vec<u8>>,
}

pub(super) fn birth(keys: &Disk, folder: Folder) -> io::Result<Birth> {
    let found = keys.path().join(folder.salt_name()).metadata()?;
    let made = found.created().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    Ok((found.ino(), made.map(clock::micros)))
}

impl MirrorRecord {
    /// An empty one, for the key folders that are in `keys` now.
    pub fn new(keys: &Disk) -> Self {
        let births = Folder::ALL.map(|folder| birth(keys, folder).ok());
        Self::with(Header { births, accepted_since: clock::now(), revocations: 0 })
    }

    fn with(header: Header) -> Self {
        Self { entries: Entries::default(), header, held: 0, lines: 0, unsaved: None }
    }

    /// What the last run left, unless that is lost. A torn line is passed over.
    pub(super) fn load(state: &Disk) -> anyhow::Result<Option<Self>> {
        let Ok(Some(file)) = state.read(MIRROR_RECORD, MAX_BYTES) else { return Ok(None) };
        let mut lines = file.bytes.split(|&byte| byte == b'\n');
        let first = lines.next().unwrap_or_default();
        if !first.starts_with(NAME.as_bytes()) {
            return Ok(None);
        }
        let path = state.path().join(MIRROR_RECORD);
        ensure!(first == FORMAT.as_bytes(), "{} is from a newer saltgate", path.display());
        let mut this = Self::with(Header::default());
        for line in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
            this.lines += 1;
            match line {
                Line::Header(header) => this.header = header,
                Line::Id(id, marks, stamp, placed, loss) => {
                    let parse = |(folder, mark): (Folder, String)| -> Option<Placed> {
                        Some((folder, hex::FromHex::from_hex(mark).ok()?))
                    };
                    this.set(&id, Entry { marks: marks.map(|it| parse(it?)), stamp, placed, loss });
                }
            }
        }
        this.unsaved = Some(Vec::new());
        Ok(Some(this))
    }

    /// Notes that the files of `id` hold nothing that the database has yet to hear of.
    pub fn take_as_given(&mut self, id: &MinionId, marks: Marks) {
        self.set(id, Entry { marks, ..Entry::default() });
    }

    pub(super) fn get(&self, id: &MinionId) -> Entry {
        self.entries.read().get(id).copied().unwrap_or_default()
    }

    pub(super) fn ids(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<MinionId> {
        let entries = self.entries.read();
        entries.iter().filter(|(_, entry)| wanted(entry)).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn set(&mut self, id: &MinionId, entry: Entry) {
        let old = self.get(id);
        if old == entry {
            return;
        }
        match entry == Entry::default() {
            true => self.entries.write().remove(id),
            false => self.entries.write().insert(id.clone(), entry),
        };
        let is_held = |entry: Entry| usize::from(entry.loss == Some(Loss::Held));
        self.held = self.held + is_held(entry) - is_held(old);
        self.append(|| line_of(id, entry));
    }

    pub(super) fn set_loss(&mut self, id: &MinionId, loss: Option<Loss>) {
        self.set(id, Entry { loss, ..self.get(id) });
    }

    pub(super) fn held(&self) -> usize {
        self.held
    }

    pub(super) fn header(&self) -> Header {
        self.header
    }

    pub(super) fn set_header(&mut self, header: Header) {
        if std::mem::replace(&mut self.header, header) != header {
            self.append(|| Line::Header(header));
        }
    }

    fn append(&mut self, line: impl FnOnce() -> Line) {
        if let Some(text) = &mut self.unsaved {
            push(text, &line());
            self.lines += 1;
        }
    }

    /// Makes all changes so far durable.
    pub fn save(&mut self, state: &Disk) -> Result<(), StoreError> {
        let entries = self.entries.read();
        let is_tidy = self.lines <= 2 * entries.len() + SPARE_LINES;
        match self.unsaved.take().filter(|_| is_tidy) {
            Some(text) if text.is_empty() => {}
            Some(text) => {
                let file = state.open_at(MIRROR_RECORD, OFlags::WRONLY | OFlags::APPEND);
                file.and_then(|mut file| file.write_all(&text).and_then(|()| file.sync_data()))
                    .map_err(|cause| state.error(MIRROR_RECORD, cause))?;
            }
            None => {
                let mut text = Vec::from(FORMAT);
                push(&mut text, &Line::Header(self.header));
                entries.iter().for_each(|(id, &entry)| push(&mut text, &line_of(id, entry)));
                state.replace_file(MIRROR_RECORD, &text)?;
                self.lines = entries.len();
            }
        }
        self.unsaved = Some(Vec::new());
        Ok(())
    }
}

fn line_of(id: &MinionId, Entry { marks, stamp, placed, loss }: Entry) -> Line {
    let marks = marks.map(|placed| placed.map(|(folder, mark)| (folder, hex::encode(mark))));
    Line::Id(id.clone(), marks, stamp, placed, loss)
}

/// The line end comes first, so that a torn line spoils no other.
fn push(text: &mut Vec<u8>, line: &Line) {
    text.push(b'\n');
    // Neither these types nor a vector can fail.
    let _ = serde_json::to_writer(text, line);
}
