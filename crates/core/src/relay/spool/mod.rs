//! The file of job returns that wait for the master. Every call here may block.
//!
//! Changes are added at its end. It is written anew when most of it is out of date, and removed
//! when no return waits.

mod format;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::sync::Arc;

use anyhow::Context;
use rustix::fs::OFlags;

use super::backlog::{Changes, Kept, Serial};
use crate::os::files::Identity;
use crate::state::{Disk, Layout, STAGING, StoreError};

/// How much the file may hold besides twice the returns that wait.
const SLACK_BYTES: u64 = 4 << 20;

/// Gives an envelope the form that it has on disk, or `None` if no later run could use it.
pub type Seal = Box<dyn Fn(&Arc<Vec<u8>>) -> Option<Arc<Vec<u8>>> + Send>;

pub(super) struct Spool {
    disk: Disk,
    name: &'static str,
    seal: Seal,
    /// What the file should hold.
    returns: BTreeMap<Serial, Kept>,
    /// The size of their records.
    bytes: u64,
    /// The serials whose last record in the file is out of date.
    unwritten: BTreeSet<Serial>,
    /// The file's inode and the end of its last whole record, if records can be added there.
    tail: Option<(u64, u64)>,
    /// Why the file could not be read at the start. It is then never written over.
    pub unreadable: Option<StoreError>,
}

impl Spool {
    /// Reads the file, and leaves it there.
    pub(super) fn open(state: &Disk, name: &'static str, seal: Seal) -> anyhow::Result<Self> {
        let disk = Disk::open_as_it_is(state.path(), Layout::Hashed)?;
        let (returns, bytes, unwritten, tail, unreadable) = Default::default();
        let mut spool = Self { disk, name, seal, returns, bytes, unwritten, tail, unreadable };
        let _ = state.remove(&draft());
        // Its size follows from what earlier runs held in memory.
        let file = state.read(name, isize::MAX.unsigned_abs());
        spool.unreadable = file.as_ref().err().cloned();
        let Ok(Some(file)) = file else { return Ok(spool) };
        let contents = format::parse(&file.bytes)
            .with_context(|| format!("{}; move it away", state.path().join(name).display()))?;
        if contents.is_damaged {
            let copy = format!("{name}.damaged");
            let _ = state.remove(&copy);
            let kept_at = state.link(name, &copy).ok().map(|()| copy);
            tracing::error!(name, kept_at, "the spool is damaged, so job returns may be lost");
        }
        spool.tail = contents.is_sound.then_some((file.identity.inode, file.bytes.len() as u64));
        spool.bytes = contents.returns.values().map(|kept| format::size(Some(kept))).sum();
        spool.returns = contents.returns;
        Ok(spool)
    }

    /// The returns that wait, oldest first and as they are on disk.
    pub(super) fn returns(&self) -> &BTreeMap<Serial, Kept> {
        &self.returns
    }

    /// Takes note of changes, and says how many returns cannot be kept.
    pub(super) fn apply(&mut self, changes: Changes) -> usize {
        let mut unsealed = 0;
        for (serial, kept) in changes {
            let older = self.returns.remove(&serial);
            self.bytes -= older.as_ref().map_or(0, |older| format::size(Some(older)));
            if older.is_some() && self.tail.is_some() {
                self.unwritten.insert(serial);
            }
            let Some(Kept { tries, body }) = kept else { continue };
            let Some(body) = (self.seal)(&body).or(older.map(|older| older.body)) else {
                unsealed += 1;
                continue;
            };
            let kept = Kept { tries, body };
            self.bytes += format::size(Some(&kept));
            self.returns.insert(serial, kept);
            self.unwritten.extend(self.tail.map(|_| serial));
        }
        unsealed
    }

    /// Brings the file up to date. After an error, nothing is forgotten. If `prove` is set, success
    /// means that the disk has taken a write, even if no return waits.
    pub(super) fn flush(&mut self, prove: bool) -> Result<(), StoreError> {
        let found = self.disk.stat(self.name)?;
        if let (Some(error), Some(_)) = (&self.unreadable, found) {
            return Err(error.clone());
        }
        self.unreadable = None;
        if self.returns.is_empty() {
            self.forget_tail();
            found.map(|_| self.disk.remove(self.name)).transpose()?;
            return if prove { self.rewrite().and_then(|()| self.flush(false)) } else { Ok(()) };
        }
        let more: u64 = self.unwritten.iter().map(|it| format::size(self.returns.get(it))).sum();
        let is_ours = |&(inode, end): &(u64, u64)| {
            found.is_some_and(|file| file.inode == inode && file.size.unsigned_abs() >= end)
        };
        let fits = |&(_, end): &(u64, u64)| end + more <= 2 * self.bytes + SLACK_BYTES;
        let Some((inode, end)) = self.tail.filter(is_ours).filter(fits) else {
            return self.rewrite();
        };
        let appended = self.disk.as_owner(|| self.append(end));
        appended.map_err(|cause| self.disk.error(self.name, cause))?;
        self.tail = Some((inode, end + more));
        self.unwritten.clear();
        Ok(())
    }

    fn append(&self, end: u64) -> io::Result<()> {
        let mut file = self.disk.open_at(self.name, OFlags::WRONLY)?;
        // A write that failed may have left a part of a record.
        file.set_len(end)?;
        file.seek(SeekFrom::Start(end))?;
        // Returns first: one of them may take the place of a copy that is struck out here.
        let (waiting, answered): (Vec<_>, Vec<_>) =
            self.unwritten.iter().partition(|serial| self.returns.contains_key(serial));
        self.write_records(&file, waiting.iter().chain(&answered).copied())?;
        // If a power cut takes only an answer, the master gets that return twice.
        if waiting.is_empty() { Ok(()) } else { file.sync_data() }
    }

    fn rewrite(&mut self) -> Result<(), StoreError> {
        self.forget_tail();
        let draft = draft();
        let write = || {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
            let mut file = self.disk.open_at(&draft, flags)?;
            file.write_all(format::FORMAT)?;
            self.write_records(&file, self.returns.keys())?;
            file.sync_all()?;
            Ok(Identity::from(&rustix::fs::fstat(&file)?))
        };
        self.disk.make_staging()?;
        let written = self.disk.as_owner(write).map_err(|cause| self.disk.error(self.name, cause));
        let placed = written.and_then(|it| self.disk.rename_over(&draft, self.name).map(|()| it));
        let file = placed.inspect_err(|_| drop(self.disk.remove(&draft)))?;
        self.disk.sync(".")?;
        self.tail = Some((file.inode, file.size.unsigned_abs()));
        Ok(())
    }

    fn write_records<'a>(
        &self,
        file: &File,
        mut serials: impl Iterator<Item = &'a Serial>,
    ) -> io::Result<()> {
        let mut file = BufWriter::with_capacity(1 << 16, file);
        serials.try_for_each(|it| format::write(&mut file, *it, self.returns.get(it)))?;
        file.flush()
    }

    fn forget_tail(&mut self) {
        self.tail = None;
        self.unwritten.clear();
    }
}

/// Always the same name, so that kills leave one draft at most.
fn draft() -> String {
    format!("{STAGING}/{:032x}", 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_stays_within_its_bound_while_one_return_waits_and_many_pass() {
        let folder = tempfile::tempdir().unwrap();
        let state = Disk::create_state(folder.path(), None).unwrap();
        let open = || Spool::open(&state, "spool", Box::new(|body| Some(body.clone()))).unwrap();
        let (mut spool, kept) = (open(), Kept { tries: 2, body: vec![7; 1 << 19].into() });
        spool.apply([(0, Some(kept.clone()))].into());
        for serial in 2..30 {
            spool.apply([(serial - 1, None), (serial, Some(kept.clone()))].into());
            spool.flush(false).unwrap();
            assert!(state.stat("spool").unwrap().unwrap().size < 7 << 20);
        }
        let read = Vec::from_iter(open().returns().iter().map(|(serial, it)| (*serial, it.tries)));
        assert_eq!(read, [(0, 2), (29, 2)]);
    }
}
