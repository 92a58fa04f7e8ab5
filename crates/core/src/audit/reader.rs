//! Reading the log back, through its rotations.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;
use saltgate_proto::id::MinionId;

use super::{Audit, AuditEvent, GENERATIONS, KeyEvent, Line, Stream};
use crate::os::clock::{self, Time};
use crate::os::files;
use crate::state::{Disk, Folder, StoreError};

/// No line that saltgate writes is nearly so long.
const MAX_LINE_BYTES: u64 = 64 * 1024;

/// A place in the log. The default is its start.
#[derive(Clone, Default)]
pub struct Reader {
    /// Lines before this time are left out.
    pub since: Time,
    /// The inode of each stream's file, and how much of it has been read.
    places: [Option<(u64, u64)>; Stream::ALL.len()],
}

impl Reader {
    pub fn since(since: Time) -> Self {
        Self { since, places: Default::default() }
    }

    /// The `wanted` lines since the last call, in order of time. Torn lines are passed over.
    pub fn read(
        &mut self,
        state: &Disk,
        wanted: impl Fn(&Line) -> bool,
    ) -> Result<Vec<Line>, StoreError> {
        let (mut lines, mut next, since) =
            (Vec::new(), self.clone(), super::line::timestamp(self.since));
        for stream in Stream::ALL {
            let mut keep = |line: Line, _: &[u8]| {
                lines.extend((line.time >= since && wanted(&line)).then_some(line))
            };
            next.read_stream(state, stream, &mut keep)
                .map_err(|cause| state.error(&stream.path(0), cause))?;
        }
        lines.sort_by(|one: &Line, other| one.time.cmp(&other.time));
        *self = next;
        Ok(lines)
    }

    fn read_stream(
        &mut self,
        state: &Disk,
        stream: Stream,
        visit: &mut impl FnMut(Line, &[u8]),
    ) -> io::Result<()> {
        let (place, mut unread) = (&mut self.places[stream as usize], Vec::new());
        for path in (0..GENERATIONS).map(|generation| stream.path(generation)) {
            let Some(file) = files::optional(state.open_at(&path, OFlags::RDONLY))? else {
                continue;
            };
            let facts = file.metadata()?;
            let offset = place.filter(|(inode, _)| *inode == facts.ino()).map(|(_, offset)| offset);
            // A second's grace, because the kernel's stamps are coarse.
            let is_old = facts.mtime() + 1 < self.since / 1_000_000;
            let start = if is_old { facts.len() } else { offset.unwrap_or(0) };
            // A file that was cut short starts over.
            unread.push((file, facts.ino(), if start > facts.len() { 0 } else { start }));
            if is_old || offset.is_some() {
                break;
            }
        }
        for (file, inode, start) in unread.into_iter().rev() {
            *place = Some((inode, read_file(file, start, visit)?));
        }
        Ok(())
    }
}

/// Visits each line with its text, and gives the end of the last whole one.
pub fn read_file(
    mut file: File,
    mut offset: u64,
    visit: &mut impl FnMut(Line, &[u8]),
) -> io::Result<u64> {
    file.seek(SeekFrom::Start(offset))?;
    let (mut file, mut line) = (BufReader::new(file), Vec::new());
    loop {
        line.clear();
        let length = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
        if !line.ends_with(b"\n") && length < MAX_LINE_BYTES {
            return Ok(offset);
        }
        offset += length;
        serde_json::from_slice(&line).into_iter().for_each(|parsed| visit(parsed, &line));
    }
}

/// A line is written a little before its key shows, and nodes' clocks differ. In microseconds.
const SLACK: Time = 60_000_000;

/// Where each pending key was first offered from. The first reading goes through the whole log,
/// and later ones through what is new.
#[derive(Default)]
pub struct Origins {
    place: Reader,
    /// When each was stored, and for whom.
    by_id: HashMap<MinionId, (Time, Option<IpAddr>)>,
}

impl Origins {
    /// Each of the `pending` ids whose address is known, with the time of its key. It blocks.
    pub fn of(
        &mut self,
        audit: &Audit,
        pending: &BTreeSet<MinionId>,
    ) -> Result<Vec<(IpAddr, Time, MinionId)>, StoreError> {
        let (by_id, now) = (RefCell::new(&mut self.by_id), clock::now());
        // It keeps no line, since a flood leaves very many.
        let note = |line: &Line| {
            if let AuditEvent::Key(KeyEvent { id, to: Some(Folder::Pending), .. }) = &line.event
                && (pending.contains(id) || line.micros() > now - SLACK)
            {
                let (origin, mut by_id) = ((line.micros(), line.actor.address), by_id.borrow_mut());
                let latest = by_id.entry(id.clone()).or_insert(origin);
                *latest = origin.max(*latest);
            }
            false
        };
        audit.log.read(&mut self.place, &note)?;
        self.by_id.retain(|id, (time, _)| pending.contains(id) || *time > now - SLACK);
        let known = self.by_id.iter().filter(|(id, _)| pending.contains(id));
        Ok(known
            .filter_map(|(id, (time, address))| Some(((*address)?, *time, id.clone())))
            .collect())
    }
}
