//! The queue in front of the daemon's log. A reader that stalls costs lines, and nothing else.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::daemon::admin::LOG_LINES_DROPPED;

/// The most bytes that wait.
const MAX_BYTES: usize = 1 << 20;
/// At exit, a reader that takes no line for this long is given up.
const STALL: Duration = Duration::from_secs(1);
/// So is a slow one, after this long in all.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// How often a full pipe is tried, if it does not block.
const RETRY: Duration = Duration::from_millis(20);

/// Each write to it is one line.
#[derive(Default)]
pub(super) struct LogQueue {
    waiting: Mutex<Waiting>,
    filled: Condvar,
    written: Condvar,
}

#[derive(Default)]
struct Waiting {
    lines: VecDeque<Vec<u8>>,
    /// With the line that is being written.
    bytes: usize,
    /// Lines that were dropped, which the log has not told of yet.
    dropped: u64,
    has_writer: bool,
}

impl Waiting {
    fn count_dropped(&mut self) {
        self.dropped += 1;
        LOG_LINES_DROPPED.fetch_add(1, Relaxed);
    }
}

impl LogQueue {
    /// Starts the thread, unless it runs. Until then, lines only wait.
    pub(super) fn start_writer(&'static self) -> io::Result<()> {
        let mut waiting = self.waiting.lock();
        if !waiting.has_writer {
            std::thread::Builder::new().name("log".into()).spawn(|| self.keep_writing())?;
            waiting.has_writer = true;
        }
        Ok(())
    }

    /// Writes what waits and then `last`, for as long as the reader keeps taking lines.
    pub(super) fn finish(&'static self, last: Option<String>) {
        last.into_iter().for_each(|line| self.push(line.into(), usize::MAX));
        if self.start_writer().is_err() {
            // Nothing is being served any more, so this thread may as well block.
            self.waiting.lock().lines.iter().for_each(|line| _ = write_out(line));
            return;
        }
        let (mut waiting, deadline) = (self.waiting.lock(), Instant::now() + EXIT_PATIENCE);
        while waiting.bytes > 0 {
            let next = deadline.min(Instant::now() + STALL);
            if self.written.wait_until(&mut waiting, next).timed_out() {
                return;
            }
        }
    }

    fn push(&self, line: Vec<u8>, limit: usize) {
        let mut waiting = self.waiting.lock();
        if waiting.bytes + line.len() > limit {
            return waiting.count_dropped();
        }
        waiting.bytes += line.len();
        waiting.lines.push_back(line);
        self.filled.notify_one();
    }

    fn keep_writing(&self) {
        loop {
            let line = self.next();
            let is_written = write_out(&line).is_ok();
            // Only once there is room, or the notice might be dropped too.
            let dropped = match &mut *self.waiting.lock() {
                waiting if !is_written => {
                    waiting.count_dropped();
                    0
                }
                waiting if waiting.lines.is_empty() || waiting.bytes < MAX_BYTES / 2 => {
                    std::mem::take(&mut waiting.dropped)
                }
                _ => 0,
            };
            if dropped > 0 {
                tracing::error!(count = dropped, "log lines were dropped, since nothing read them");
            }
            self.waiting.lock().bytes -= line.len();
            self.written.notify_all();
        }
    }

    fn next(&self) -> Vec<u8> {
        let mut waiting = self.waiting.lock();
        loop {
            match waiting.lines.pop_front() {
                Some(line) => return line,
                None => self.filled.wait(&mut waiting),
            }
        }
    }
}

impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into(), MAX_BYTES);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Takes no lock on standard error, which would stay held while the reader stalls.
fn write_out(mut line: &[u8]) -> rustix::io::Result<()> {
    use rustix::io::Errno;
    while !line.is_empty() {
        match rustix::io::write(io::stderr(), line) {
            Ok(0) => return Err(Errno::IO),
            Ok(count) => line = &line[count..],
            Err(Errno::AGAIN | Errno::INTR) => std::thread::sleep(RETRY),
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
