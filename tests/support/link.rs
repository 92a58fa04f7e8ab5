//! The network between a node and its database, in a test's hands.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

/// A TCP relay on loopback.
pub struct Link {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    line: Mutex<Line>,
    changed: Condvar,
}

#[derive(Default)]
struct Line {
    mode: Mode,
    /// Both sockets of each connection so far, until it ends.
    connections: Vec<Option<[TcpStream; 2]>>,
    /// This many of the first connections stay silent.
    stranded: usize,
    queries: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Whole,
    Frozen,
    Cut,
    Dropped,
}

impl Link {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = Arc::clone(&link.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut line = shared.line.lock().unwrap();
                match line.mode {
                    Mode::Dropped => return,
                    Mode::Cut => continue,
                    Mode::Whole | Mode::Frozen => {}
                }
                let Ok(server) = TcpStream::connect(server) else { continue };
                let (index, ends) = (line.connections.len(), [client, server]);
                for (from, queries) in [(0, Some(Queries::default())), (1, None)] {
                    let [from, to] = [from, 1 - from].map(|end| ends[end].try_clone().unwrap());
                    let shared = Arc::clone(&shared);
                    thread::spawn(move || shared.relay(index, from, to, queries));
                }
                line.connections.push(Some(ends));
            }
        });
        link
    }

    /// Closes every connection, and new ones as they come. What a freeze held back is lost.
    pub fn cut(&self) {
        self.change(|line| line.close_all(Mode::Cut));
    }

    /// Lets nothing through, not even a close. As with TCP, it all arrives late on mending.
    pub fn freeze(&self) {
        self.change(|line| line.mode = Mode::Frozen);
    }

    /// Silences the open connections for good, as a firewall does that has forgotten them.
    pub fn strand(&self) {
        self.change(|line| line.stranded = line.connections.len());
    }

    pub fn mend(&self) {
        self.change(|line| line.mode = Mode::Whole);
    }

    /// How many statements clients have had run so far. It cannot see into TLS.
    pub fn queries(&self) -> usize {
        self.shared.line.lock().unwrap().queries
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.shared.line.lock().unwrap().connections.iter().flatten().count()
    }

    fn change(&self, change: impl FnOnce(&mut Line)) {
        change(&mut self.shared.line.lock().unwrap());
        self.shared.changed.notify_all();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.change(|line| line.close_all(Mode::Dropped));
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Line {
    fn close_all(&mut self, mode: Mode) {
        self.mode = mode;
        (0..self.connections.len()).for_each(|index| self.close(index));
    }

    fn close(&mut self, index: usize) {
        for end in self.connections[index].take().into_iter().flatten() {
            let _ = end.shutdown(Shutdown::Both);
        }
    }

    fn holds_back(&self, index: usize) -> bool {
        self.connections[index].is_some() && (self.mode == Mode::Frozen || index < self.stranded)
    }
}

impl Shared {
    fn relay(
        &self,
        index: usize,
        mut from: TcpStream,
        mut to: TcpStream,
        mut queries: Option<Queries>,
    ) {
        let mut buffer = vec![0; 1 << 16];
        let _ = to.set_nodelay(true);
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            let line = self.line.lock().unwrap();
            let mut line = self.changed.wait_while(line, |line| line.holds_back(index)).unwrap();
            line.queries += queries.as_mut().map_or(0, |queries| queries.count(&buffer[..length]));
            drop(line);
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return self.line.lock().unwrap().close(index);
            }
        }
    }
}

/// Finds the Query and Execute messages in what a client sends.
#[derive(Default)]
struct Queries {
    unread: Vec<u8>,
    started: bool,
}

impl Queries {
    fn count(&mut self, bytes: &[u8]) -> usize {
        self.unread.extend(bytes);
        let mut count = 0;
        loop {
            // The start-up message and the requests before it have no type byte.
            let typed = usize::from(self.started);
            let Some(length) = self.unread.get(typed..typed + 4) else { return count };
            let end = typed + u32::from_be_bytes(length.try_into().unwrap()).max(4) as usize;
            if self.unread.len() < end {
                return count;
            }
            count += usize::from(self.started && b"QE".contains(&self.unread[0]));
            self.started |= end > 8;
            self.unread.drain(..end);
        }
    }
}
