//! The file that a stream is being written to. Any number of processes append to it at once.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::{AUDIT, Stream};
use crate::files;
use crate::store::Disk;

/// A file this large is set aside before the next group of changes.
pub const MAX_FILE_BYTES: u64 = 16 << 20;
/// How many files a stream has at most.
pub const GENERATIONS: u32 = 8;

/// Opens the newest file for appending, after making or rotating it if need be.
pub(super) fn open(disk: &Disk, stream: Stream) -> io::Result<File> {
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
