//! Feeds events to a master's bus at a pace that leaves room for jobs.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use saltgate_core::limits::Rate;

use crate::bus::{BusEvent, BusSocket};
use crate::bus_backlog::Backlog;

/// Events that wait for a slow master: about 25 MB of them.
const BACKLOG: usize = 32_768;
/// Events a second, and their burst. The master and each listener, a waiting `salt` command among
/// them, unpack every event in Python, and a job's return queues behind those that came first.
const PACE: u32 = 200;
/// From this many on there is no pace, since a slow job is better than a lost event.
const PRESSING: usize = BACKLOG / 4 * 3;
/// How long a queue that is ending goes on writing.
const LAST_CALL: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Waiting {
    events: Backlog,
    closed: Option<Instant>,
}

#[derive(Default)]
struct Shared {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

/// A thread that writes events, so that no sign-in waits for the bus. Dropping this blocks while
/// the rest are written.
pub struct BusQueue {
    shared: Arc<Shared>,
    dropped: Counter,
    backlog: Gauge,
    thread: Option<JoinHandle<()>>,
}

impl BusQueue {
    /// Starts the thread. Events that are lost are counted in `dropped`, and those that wait in
    /// `backlog`.
    pub fn start(socket: BusSocket, dropped: Counter, backlog: Gauge) -> io::Result<Self> {
        Self::with_pace(socket, dropped, backlog, Rate::new(PACE, PACE))
    }

    fn with_pace(
        mut socket: BusSocket,
        dropped: Counter,
        backlog: Gauge,
        pace: Rate,
    ) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let (inbox, lost, gauge) = (Arc::clone(&shared), dropped.clone(), backlog.clone());
        let thread = std::thread::Builder::new().name("salt-events".into()).spawn(move || {
            while let Some(event) = inbox.next(&pace) {
                lost.inc_by(socket.send(&event).is_err().into());
                gauge.dec();
            }
            let left = inbox.waiting.lock().events.len();
            lost.inc_by(left as u64);
            gauge.dec_by(left.try_into().unwrap_or_default());
        })?;
        Ok(Self { shared, dropped, backlog, thread: Some(thread) })
    }

    pub fn send(&self, event: BusEvent) {
        let events = &mut self.shared.waiting.lock().events;
        if events.len() == BACKLOG {
            self.dropped.inc();
            if event.is_routine || !events.drop_routine() {
                return;
            }
        } else {
            self.backlog.inc();
        }
        events.push(event);
        if [1, PRESSING].contains(&events.len()) {
            self.shared.changed.notify_one();
        }
    }
}

impl Shared {
    fn next(&self, pace: &Rate) -> Option<BusEvent> {
        let mut waiting = self.waiting.lock();
        while waiting.closed.is_none() && waiting.events.len() < PRESSING {
            if waiting.events.len() == 0 {
                self.changed.wait(&mut waiting);
            } else if let Err(wait) = pace.take() {
                self.changed.wait_for(&mut waiting, wait);
            } else {
                break;
            }
        }
        let is_over = waiting.closed.is_some_and(|closed| closed.elapsed() > LAST_CALL);
        if is_over { None } else { waiting.events.pop() }
    }
}

impl Drop for BusQueue {
    fn drop(&mut self) {
        self.shared.waiting.lock().closed = Some(Instant::now());
        self.shared.changed.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;
    use crate::bus::SOCKET;
    use saltgate_core::store::Verb;
    use saltgate_proto::id::MinionId;

    /// Queues numbered events at a pace of one a second.
    fn queued(count: usize) -> (BusQueue, UnixStream) {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join(SOCKET)).unwrap();
        let socket = BusSocket::new(folder.path());
        let queue =
            BusQueue::with_pace(socket, Counter::default(), Gauge::default(), Rate::new(1, 1))
                .unwrap();
        for number in 0..count {
            let id = MinionId::offered(format!("web-{number}-").as_bytes()).unwrap();
            queue.send(BusEvent::key_change(&id, Verb::Accept, None, false));
        }
        let stream = listener.accept().unwrap().0;
        stream.set_read_timeout(Some(LAST_CALL)).unwrap();
        (queue, stream)
    }

    fn expect(stream: &mut UnixStream, numbers: std::ops::Range<usize>) {
        let began = Instant::now();
        for number in numbers {
            assert!(began.elapsed() < 6 * LAST_CALL, "event {number} is still held back");
            let mut length = [0; 4];
            stream.read_exact(&mut length).unwrap();
            let mut frame = vec![0; u32::from_be_bytes(length) as usize];
            stream.read_exact(&mut frame).unwrap();
            assert!(String::from_utf8_lossy(&frame).contains(&format!("web-{number}-")));
        }
    }

    #[test]
    fn events_wait_for_their_turn_and_none_is_lost_at_the_end() {
        let (queue, mut stream) = queued(100);
        expect(&mut stream, 0..2);
        assert!(queue.shared.waiting.lock().events.len() > 50);
        let backlog = queue.backlog.clone();
        assert!(backlog.get() > 50);
        drop(queue);
        expect(&mut stream, 2..100);
        assert_eq!(backlog.get(), 0);
    }

    #[test]
    fn a_long_backlog_is_not_paced() {
        let (queue, mut stream) = queued(PRESSING + 2000);
        expect(&mut stream, 0..2000);
        assert!((PRESSING - 50..=PRESSING).contains(&queue.shared.waiting.lock().events.len()));
    }
}
