//! The log in files. Any number of processes append to them at once.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::{AuditLog, Line, Reader, Stream};
use crate::os::files;
use crate::state::{AUDIT, Disk, Step, StoreError};

/// A file this large is set aside before the next group of changes.
pub const MAX_FILE_BYTES: u64 = 16 << 20;
pub const GENERATIONS: u32 = 8;

/// The log in a state folder.
pub(super) struct LogFiles(pub Arc<Disk>);

/// Appends lines that share a sync.
pub(super) struct Appender<'a> {
    disk: &'a Disk,
    /// Each stream's file, and whether its last write failed.
    open: [Option<(File, bool)>; Stream::ALL.len()],
}

impl AuditLog for LogFiles {
    fn append(&self, line: &Line) -> Result<(), StoreError> {
        let mut files = Appender::new(&self.0);
        files.write(line).and_then(|()| files.sync())
    }

    fn read(
        &self,
        place: &mut Reader,
        wanted: &dyn Fn(&Line) -> bool,
    ) -> Result<Vec<Line>, StoreError> {
        place.read(&self.0, wanted)
    }
}

impl<'a> Appender<'a> {
    pub(super) fn new(disk: &'a Disk) -> Self {
        Self { disk, open: Default::default() }
    }

    pub(super) fn write(&mut self, line: &Line) -> Result<(), StoreError> {
        let (disk, stream) = (self.disk, line.stream());
        let path = stream.path(0);
        let mut append = || {
            let text = line.text()? + "\n";
            disk.watch(Step::Append(&path))?;
            let (file, is_torn) = match &mut self.open[stream as usize] {
                Some(open) => open,
                none => none.insert((open(disk, stream)?, false)),
            };
            let text = if *is_torn { format!("\n{text}") } else { text };
            let written = file.write_all(text.as_bytes());
            *is_torn = written.is_err();
            written
        };
        append().map_err(|cause| disk.error(&path, cause))
    }

    pub(super) fn sync(&mut self) -> Result<(), StoreError> {
        let open = Stream::ALL.into_iter().zip(std::mem::take(&mut self.open));
        open.filter_map(|(stream, open)| Some((stream, open?.0))).try_for_each(|(stream, file)| {
            let path = stream.path(0);
            let synced = self.disk.watch(Step::SyncAppended(&path)).and_then(|()| file.sync_data());
            synced.map_err(|cause| self.disk.error(&path, cause))
        })
    }
}

/// Opens the newest file for appending, after making or rotating it if need be.
fn open(disk: &Disk, stream: Stream) -> io::Result<File> {
    disk.as_owner(|| {
        let mut file = open_or_make(disk, stream)?;
        if file.metadata()?.len() >= MAX_FILE_BYTES {
            rotate(disk, stream)?;
            file = open_or_make(disk, stream)?;
        }
        let mut last = [b'\n'];
        match file.metadata()?.len().checked_sub(1) {
            Some(end) => file.read_exact_at(&mut last, end)?,
            // The names of a new file and its folder must last as long as its first line.
            None => [AUDIT, "."]
                .iter()
                .try_for_each(|f| disk.open_at(f, OFlags::DIRECTORY)?.sync_all())?,
        }
        // A full disk or a power cut may have torn the last line. It must not spoil the next.
        if last != *b"\n" {
            file.write_all(b"\n")?;
        }
        Ok(file)
    })
}

fn open_or_make(disk: &Disk, stream: Stream) -> io::Result<File> {
    let open = || disk.open_at(&stream.path(0), OFlags::RDWR | OFlags::APPEND | OFlags::CREATE);
    if let Some(file) = files::optional(open())? {
        return Ok(file);
    }
    match fs::mkdir(disk.short_path(AUDIT), Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => open(),
        Err(error) => Err(error.into()),
    }
}

/// Nobody waits for a rotation: a line that goes to the old file meanwhile is kept with it.
fn rotate(disk: &Disk, stream: Stream) -> io::Result<()> {
    let folder = disk.open_at(AUDIT, OFlags::DIRECTORY)?;
    let path = |generation| disk.short_path(&stream.path(generation));
    let is_full = || path(0).metadata().is_ok_and(|file| file.len() >= MAX_FILE_BYTES);
    if folder.try_lock().is_ok() && is_full() {
        for older in (1..GENERATIONS).rev() {
            files::optional(std::fs::rename(path(older - 1), path(older)))?;
        }
    }
    Ok(())
}
