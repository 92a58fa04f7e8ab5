//! Hears on a stock master's event bus which keys Salt's own tools have changed.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use saltgate_core::mirror::Announcement;
use saltgate_core::os::thread::OwnedThread;
use saltgate_core::store::Verb;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::value::Value;

const SOCKET: &str = "master_event_pub.ipc";
/// How often a master that is not there is looked for, and how soon a stop is noticed.
const PAUSE: Duration = Duration::from_millis(200);
/// An event about a key is far smaller. A larger one, such as a job's return, is passed over.
const MAX_EVENT_BYTES: u32 = 32 * 1024;
/// What Salt writes in front of each event: a map of an empty `head` and of the `body`.
const FRAME_START: &[u8] = b"\x82\xa4head\x80\xa4body";

/// A handle on the thread. Dropping it stops the thread.
pub(crate) struct BusListener {
    _thread: OwnedThread,
}

/// The bus's socket, which ends when the listener stops.
struct Bus<'a>(UnixStream, &'a AtomicBool);

impl BusListener {
    /// Follows the master that uses `sock_dir` through its restarts.
    pub(crate) fn start(
        sock_dir: &Path,
        tell: impl Fn(MinionId, Announcement) + Send + 'static,
    ) -> io::Result<Self> {
        let (path, stops) = (sock_dir.join(SOCKET), Arc::new(AtomicBool::new(false)));
        let stop = Arc::clone(&stops);
        let listen = move || {
            while !stops.load(Ordering::Relaxed) {
                // Without events, a removal still spreads, unless it is one of many.
                if let Ok(socket) = connect(&path) {
                    let (mut bus, mut body) = (BufReader::new(Bus(socket, &stops)), Vec::new());
                    while read_event(&mut bus, &mut body).is_ok() {
                        announcement(&body).into_iter().for_each(|(id, what)| tell(id, what));
                    }
                }
                std::thread::sleep(PAUSE);
            }
        };
        let stop = move || stop.store(true, Ordering::Relaxed);
        Ok(Self { _thread: OwnedThread::start("bus-listener", stop, listen)? })
    }
}

/// Not blocking, or a stopped master with a full backlog would hold this call for ever.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(PAUSE))?;
    Ok(socket)
}

impl Read for Bus<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.1.load(Ordering::Relaxed) {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
        }
        Ok(0)
    }
}

/// Leaves `body` empty for an event that is too large.
fn read_event(bus: &mut impl BufRead, body: &mut Vec<u8>) -> io::Result<()> {
    // Some releases put four bytes of length first. No length starts as a frame does.
    if bus.fill_buf()?.first() != FRAME_START.first() {
        bus.read_exact(&mut [0; 4])?;
    }
    let mut start = [0; FRAME_START.len()];
    bus.read_exact(&mut start)?;
    // The TCP transport's publisher, which later releases use here, writes bytes as text.
    let is_binary = matches!(bus.fill_buf()?.first(), Some(0xc4..=0xc6));
    let length =
        if is_binary { rmp::decode::read_bin_len(bus) } else { rmp::decode::read_str_len(bus) };
    let length = length.ok().filter(|_| start == FRAME_START).ok_or(io::ErrorKind::InvalidData)?;
    body.clear();
    let mut event = bus.take(length.into());
    match length <= MAX_EVENT_BYTES {
        true => event.read_to_end(body).map(drop),
        false => io::copy(&mut event, &mut io::sink()).map(drop),
    }
}

fn announcement(event: &[u8]) -> Option<(MinionId, Announcement)> {
    let end = event.windows(2).position(|pair| pair == b"\n\n")?;
    let (tag, data) = (&event[..end], &event[end + 2..]);
    if let Some(name) = tag.strip_prefix(b"salt/cloud/") {
        let id = MinionId::offered(name.strip_suffix(b"/destroyed")?).ok()?;
        return Some((id, Announcement::Destroyed));
    }
    let data = (tag == b"salt/key").then(|| Value::parse(data).ok()?.map().ok()?)??;
    let verb = match data.bytes("act")? {
        b"accept" | b"accepted" => Verb::Accept,
        b"reject" | b"rejected" => Verb::Reject,
        b"delete" => Verb::Delete,
        _ => return None,
    };
    Some((MinionId::offered(data.bytes("id")?).ok()?, Announcement::Key(verb)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_read_in_each_framing_and_a_large_one_is_passed_over() {
        let frame = |body: &[u8], has_length: bool| {
            let mut frame = Vec::from(FRAME_START);
            rmp::encode::write_bin(&mut frame, body).unwrap();
            let length = u32::try_from(frame.len()).unwrap().to_be_bytes();
            [if has_length { &length[..] } else { &[] }, &frame].concat()
        };
        let deletion = b"salt/key\n\n\x82\xa3act\xa6delete\xa2id\xa4web1";
        let large = [&deletion[..], &[0; 70_000]].concat();
        let events: [&[u8]; 5] = [
            deletion,
            &large,
            b"salt/auth\n\n\x80",
            b"salt/key\n\n\xc1",
            b"salt/cloud/db1/destroyed\n\n\x80",
        ];
        for has_length in [false, true] {
            let stream = events.map(|body| frame(body, has_length)).concat();
            let (mut bus, mut body, mut heard) = (&stream[..], Vec::new(), Vec::new());
            while read_event(&mut bus, &mut body).is_ok() {
                heard.extend(announcement(&body).map(|(id, what)| (id.to_string(), what)));
            }
            let deleted = ("web1".into(), Announcement::Key(Verb::Delete));
            assert_eq!(heard, [deleted, ("db1".into(), Announcement::Destroyed)]);
        }
    }
}
