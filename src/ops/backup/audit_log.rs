//! The audit logs that a restore can read: the backup's, the store's own, and the operator's copy.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::OFlags;
use saltgate_core::audit::{Line, Stream};
use saltgate_core::state::{AUDIT, Disk};
use saltgate_proto::text;
use sha2::{Digest, Sha256};

use super::members::audit_paths;

/// Of one file. All files of a state folder's log together have under 400 MiB.
const MAX_BYTES: usize = 1 << 30;

/// A hash of a line. It does not depend on the encoding or the spacing of the line's file.
pub(super) type Mark = [u8; 16];

pub(super) fn mark(line: &Line) -> Mark {
    let digest = Sha256::digest(serde_json::to_vec(line).unwrap_or_default());
    std::array::from_fn(|place| digest[place])
}

/// The lines of a log.
#[derive(Default)]
pub(super) struct Log {
    pub lines: Vec<Line>,
    /// The first part that could not be read. It may have told of a revocation.
    pub flaw: Option<String>,
}

impl Log {
    /// A state folder's log. Damage to it is no error, since a restore is there to fix damage.
    pub(super) fn of_folder(state: &Disk) -> anyhow::Result<Self> {
        let mut log = Self::default();
        for path in audit_paths() {
            match state.as_owner(|| Ok(state.read(&path, MAX_BYTES)))? {
                // A full disk may have torn a line long ago.
                Ok(file) => _ = file.map(|file| log.add(&text::decode(&file.bytes))),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error)?,
                Err(error) => _ = log.flaw.get_or_insert(error.to_string()),
            }
        }
        Ok(log)
    }

    /// The operator's: files of JSON lines, and copies of the folder `audit`.
    pub(super) fn of_paths(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut log = Self::default();
        for path in paths {
            let names = audit_paths().map(|name| path.join(&name[AUDIT.len() + 1..]));
            let files: Vec<_> = match path.is_dir() {
                true => names.filter(|file| file.exists()).collect(),
                false => vec![path.clone()],
            };
            let before = log.lines.len();
            for file in files {
                log.add_file(&file).with_context(|| format!("cannot read {}", file.display()))?;
            }
            ensure!(
                log.lines.len() > before,
                "{} holds no line of an audit log; give a copy of the state folder's `audit` \
                 folder, or what `saltgate audit --json` prints",
                path.display()
            );
        }
        Ok(log)
    }

    fn add_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_BYTES, "it has over {MAX_BYTES} bytes");
        if let Some(number) = self.add(&text::decode_strictly(&bytes)?) {
            self.flaw
                .get_or_insert(format!("line {number} of {} is no audit line", path.display()));
        }
        Ok(())
    }

    /// Gives the number of the first line that it could not read.
    fn add(&mut self, text: &str) -> Option<usize> {
        let mut unread = None;
        for (number, text) in (1..).zip(text.lines().map(str::trim)) {
            match serde_json::from_str::<Line>(text) {
                Ok(line) if humantime::parse_rfc3339(&line.time).is_ok() => self.lines.push(line),
                _ if text.is_empty() || text.starts_with('#') => {}
                _ => unread = unread.or(Some(number)),
            }
        }
        unread
    }
}

/// What is needed of the backup's own log.
#[derive(Default)]
pub(super) struct SavedLog {
    marks: HashSet<Mark>,
    /// When each stream starts.
    starts: [Option<String>; Stream::ALL.len()],
    /// The last line of each stream that strangers cannot flood. A log that has these goes on from
    /// the backup without a gap.
    ends: [Option<Mark>; Stream::ALL.len()],
    /// When the backup was begun, in the form of a line's time.
    taken: String,
    /// The lines that were written while it was being taken.
    pub meanwhile: Vec<Line>,
    /// The lines of the streams that strangers cannot flood.
    decisions: Vec<Line>,
}

impl SavedLog {
    pub(super) fn new(log: Log, taken: &str) -> anyhow::Result<Self> {
        let taken = humantime::format_rfc3339_micros(humantime::parse_rfc3339(taken)?).to_string();
        let mut saved = Self { taken, ..Self::default() };
        for line in log.lines {
            let (mark, stream) = (mark(&line), line.stream());
            saved.marks.insert(mark);
            saved.starts[stream as usize].get_or_insert_with(|| line.time.clone());
            saved.ends[stream as usize] = (stream != Stream::Attempts).then_some(mark);
            saved.meanwhile.extend((line.time >= saved.taken).then(|| line.clone()));
            saved.decisions.extend((stream != Stream::Attempts).then_some(line));
        }
        Ok(saved)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    pub(super) fn has(&self, line: &Line) -> bool {
        self.marks.contains(&mark(line))
    }

    /// Its decisions that `log` lacks.
    pub(super) fn missing_from(&self, log: &Log) -> Vec<&Line> {
        let known: HashSet<_> = log.lines.iter().map(mark).collect();
        self.decisions.iter().filter(|line| !known.contains(&mark(line))).collect()
    }

    /// Whether `log` reaches back to the backup.
    pub(super) fn is_continued_by(&self, log: &Log) -> bool {
        let mut wanted: HashSet<_> = self.ends.iter().flatten().collect();
        // From the end, where they are likely to be.
        for line in log.lines.iter().rev() {
            if wanted.is_empty() {
                break;
            }
            wanted.remove(&mark(line));
        }
        wanted.is_empty() && !log.lines.is_empty()
    }

    /// Whether a line that the backup lacks was written after the backup. The clock may have been
    /// set back, so a line counts as earlier only if it is older than the backup's whole log.
    pub(super) fn precedes(&self, line: &Line) -> bool {
        let start = self.starts[line.stream() as usize].as_ref();
        line.time >= self.taken || start.is_none_or(|start| line.time >= *start)
    }
}

/// Adds `lines` as they are to the log in `state`. Nothing is synced.
pub(super) fn append(state: &Disk, lines: &[Line]) -> anyhow::Result<()> {
    for stream in Stream::ALL {
        let mut text = String::new();
        for line in lines.iter().filter(|line| line.stream() == stream) {
            text.extend([&line.text()?, "\n"]);
        }
        if !text.is_empty() {
            let path = stream.path(0);
            state.make_folder(AUDIT)?;
            let old = state.read(&path, MAX_BYTES)?;
            let is_torn = old.is_some_and(|it| it.bytes.last().is_some_and(|end| *end != b'\n'));
            text.insert_str(0, if is_torn { "\n" } else { "" });
            let open = || state.open_at(&path, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE);
            let written = state.as_owner(open).and_then(|mut file| file.write_all(text.as_bytes()));
            written.map_err(|cause| state.error(&path, cause))?;
        }
    }
    Ok(())
}
