//! The audit log: a JSON line for each change to a key, a token or the publish key.

mod actor;
mod file;
mod line;
mod reader;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use actor::{Actor, By, FILE_IS_DAMAGED, FOLDER_IS_GONE};
use file::{Appender, LogFiles};
pub use file::{GENERATIONS, MAX_FILE_BYTES};
pub use line::{AuditEvent, KeyEvent, Line, Stream, timestamp};
pub use reader::{Origins, Reader, read_file};

use crate::limits::FixedTable;
use crate::os::clock::Time;
use crate::state::{Disk, StoreError};

/// The keys that the log had accounted for when saltgate last looked.
pub const AUDITED_KEYS: &str = "audited-keys.json";
/// A change that a minion can repeat gets this many lines for its id in this time.
const REPEATS: (u32, Duration) = (3, Duration::from_secs(3600));
const REPEAT_SLOTS: usize = 16_384;

pub trait AuditLog: Send + Sync {
    /// Writes one line, and waits until it is durable.
    fn append(&self, line: &Line) -> Result<(), StoreError>;

    /// The `wanted` lines from `place` on, in order of time. It moves `place` on, but a later
    /// reading may repeat lines.
    fn read(
        &self,
        place: &mut Reader,
        wanted: &dyn Fn(&Line) -> bool,
    ) -> Result<Vec<Line>, StoreError>;
}

/// The audit log of one state folder, or of all nodes on a database.
pub struct Audit {
    disk: Arc<Disk>,
    log: Box<dyn AuditLog>,
    master: Option<String>,
    repeats: OnceLock<FixedTable<Repeats>>,
    /// What was left undone of a change that stands, and why.
    unfinished: Mutex<Option<String>>,
    /// The lines that were too repetitive to write, once someone has asked for them.
    left_out: Mutex<Option<Vec<Line>>>,
}

struct Repeats {
    since: Instant,
    written: u32,
    left_out: u64,
}

/// Writes to the files the lines of a group of changes, which share a sync.
pub struct AuditBatch<'a> {
    audit: &'a Audit,
    files: Appender<'a>,
}

impl Audit {
    /// The log in the state folder `disk`. Nothing is made before its first line.
    pub fn new(disk: impl Into<Arc<Disk>>) -> Arc<Self> {
        let disk = disk.into();
        Self::with(Arc::clone(&disk), LogFiles(disk), None)
    }

    /// Another `log`, for the node or the command whose state folder is `disk`. Each line names
    /// the `master`, if it is in front of one.
    pub fn with(
        disk: Arc<Disk>,
        log: impl AuditLog + 'static,
        master: Option<String>,
    ) -> Arc<Self> {
        let (repeats, unfinished, left_out) = Default::default();
        Arc::new(Self { disk, log: Box::new(log), master, repeats, unfinished, left_out })
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Writes one line, and waits until it is on disk.
    pub fn record(&self, actor: &Actor, event: AuditEvent) -> Result<(), StoreError> {
        self.line(actor, event).map_or(Ok(()), |line| self.log.append(&line))
    }

    /// The `wanted` lines that were written at `since` or later, in order of time.
    pub fn read(
        &self,
        since: Time,
        wanted: impl Fn(&Line) -> bool,
    ) -> Result<Vec<Line>, StoreError> {
        self.log.read(&mut Reader::since(since), &wanted)
    }

    /// Starts a group of lines in the files. A database takes its groups in a transaction.
    pub fn batch(&self) -> AuditBatch<'_> {
        AuditBatch { audit: self, files: Appender::new(&self.disk) }
    }

    /// Notes that a change stands without its line, as a revocation does on a full disk.
    pub fn note_unrecorded(&self, error: StoreError) {
        if self.note_unfinished("the audit log does not say so", error.clone()) {
            tracing::error!(%error, "a change is missing from the audit log");
        }
    }

    /// Notes `what` is missing from a change that stands, and says whether that is news.
    pub fn note_unfinished(&self, what: &str, error: StoreError) -> bool {
        self.unfinished.lock().replace(format!("{what}: {error}")).is_none()
    }

    /// What has been missing from a change since the last call, and why.
    pub fn take_unrecorded(&self) -> Option<String> {
        self.unfinished.lock().take()
    }

    /// The lines that this process has left out as repeats since the last call.
    pub fn take_left_out(&self) -> Vec<Line> {
        self.left_out.lock().replace(Vec::new()).unwrap_or_default()
    }

    /// The line for an event, unless there have been too many like it.
    pub fn line(&self, actor: &Actor, event: AuditEvent) -> Option<Line> {
        let mut line = Line { master: self.master.clone(), ..Line::now(actor, event) };
        if self.admits(&mut line) {
            return Some(line);
        }
        if let Some(lines) = self.left_out.lock().as_mut().filter(|it| it.len() < REPEAT_SLOTS) {
            lines.push(line);
        }
        None
    }

    /// Whether the line is to be written. If so, it learns how many like it were not.
    fn admits(&self, line: &mut Line) -> bool {
        let Some(id) = line.repeatable().cloned() else {
            return true;
        };
        self.repeats.get_or_init(|| FixedTable::new(REPEAT_SLOTS)).with(id, |repeats| {
            let fresh = || Repeats { since: Instant::now(), written: 0, left_out: 0 };
            let ended = repeats.take_if(|repeats| repeats.since.elapsed() >= REPEATS.1);
            line.repeats = ended.map(|ended| ended.left_out).filter(|&count| count > 0);
            let repeats = repeats.get_or_insert_with(fresh);
            let admitted = repeats.written < REPEATS.0;
            repeats.written += u32::from(admitted);
            repeats.left_out += u64::from(!admitted);
            admitted
        })
    }
}

impl AuditBatch<'_> {
    /// Appends a line, which outlives this process but not yet a power cut.
    pub fn write(&mut self, actor: &Actor, event: AuditEvent) -> Result<(), StoreError> {
        self.audit.line(actor, event).map_or(Ok(()), |line| self.files.write(&line))
    }

    /// Makes the lines so far survive a power cut.
    pub fn sync(&mut self) -> Result<(), StoreError> {
        self.files.sync()
    }
}
