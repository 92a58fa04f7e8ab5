//! The link to saltgate's engine inside a running master, which holds the publish key.
//!
//! A link lasts as long as that run of the master, and never fixes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};
use saltgate_proto::crypto::KeyString;
use zeroize::Zeroizing;

use crate::release::Release;
use crate::settings::ENGINE_SOCKET;

const VERSION: u32 = 1;
/// Even in a storm the engine answers in milliseconds.
const DEADLINE: Duration = Duration::from_secs(2);
const MAX_HELLO_BYTES: u64 = 64 * 1024;
/// Sign-ins that were waiting when the key was read share that reading for this long.
const SHARED_FOR: Duration = Duration::from_millis(20);

/// What the engine says of its master.
#[derive(Debug, serde::Deserialize)]
pub struct Hello {
    version: u32,
    /// The release, such as `3008.7`.
    pub salt: String,
    pub id: String,
    /// The settings that the master is running with.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// Whether it acts on the byte `r`. An older engine does not say.
    #[serde(default)]
    pub can_hurry: bool,
}

impl Hello {
    /// Whether the release is 3008 or later, whose events differ.
    pub fn is_3008(&self) -> bool {
        self.release().is_some_and(Release::is_3008)
    }

    /// `None` for a build of Salt that does not know its release.
    pub fn release(&self) -> Option<Release> {
        Release::parse(&self.salt)
    }
}

pub struct Engine {
    /// What it said first.
    pub hello: Hello,
    path: PathBuf,
    inode: u64,
    stream: UnixStream,
    /// Held during a query.
    querying: Mutex<()>,
    /// The last key read, and when it was asked for.
    latest: Mutex<Option<(Instant, KeyString)>>,
    broken: AtomicBool,
}

impl Engine {
    /// Connects to the engine of the master that uses `sock_dir`.
    pub fn connect(sock_dir: &Path) -> io::Result<Self> {
        let path = sock_dir.join(ENGINE_SOCKET);
        let inode = inode(&path)?;
        // Not blocking, or a stopped engine with a full backlog would hold this call for ever.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(&path)?)?;
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        let mut line = String::new();
        BufReader::new((&stream).take(MAX_HELLO_BYTES)).read_line(&mut line)?;
        let hello: Hello = serde_json::from_str(&line)?;
        if hello.version != VERSION {
            return Err(io::Error::other("it is from another release of saltgate"));
        }
        let (querying, latest, broken) = Default::default();
        Ok(Self { hello, path, inode, stream, querying, latest, broken })
    }

    /// Whether this is still the running master's engine. It never waits.
    pub fn is_live(&self) -> bool {
        let peeked =
            rustix::net::recv(&self.stream, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Ok((1, _)) | Err(Errno::AGAIN))
            && !self.broken.load(Ordering::Relaxed)
            && inode(&self.path).is_ok_and(|now| now == self.inode)
    }

    /// The publish key, read after `asked`. A remembered one would leave minions deaf.
    pub fn publish_key(&self, asked: Instant) -> io::Result<KeyString> {
        let _querying = self.querying.lock();
        if self.broken.load(Ordering::Relaxed) {
            return Err(io::ErrorKind::NotConnected.into());
        }
        if let Some((read, key)) = &*self.latest.lock()
            && *read > asked
            && read.elapsed() < SHARED_FOR
        {
            return Ok(key.clone());
        }
        let started = Instant::now();
        let key = KeyString::parse(self.query(b"k")?.as_ref()).ok_or_else(|| {
            self.broken.store(true, Ordering::Relaxed);
            io::Error::other("it sent no key")
        })?;
        *self.latest.lock() = Some((started, key.clone()));
        Ok(key)
    }

    /// The key last read. Good for looking into a request, and never for handing out.
    pub fn last_key(&self) -> Option<KeyString> {
        self.latest.lock().as_ref().map(|(_, key)| key.clone())
    }

    /// Has the master act on a request for a rotation now, if one is waiting.
    pub fn hurry(&self) -> io::Result<()> {
        let _querying = self.querying.lock();
        self.query(b"r").map(drop)
    }

    /// A late answer would be taken for the next query's, so any failure is final.
    fn query(&self, question: &[u8; 1]) -> io::Result<Zeroizing<[u8; 76]>> {
        if self.broken.load(Ordering::Relaxed) {
            return Err(io::ErrorKind::NotConnected.into());
        }
        let mut text = Zeroizing::new([0; 76]);
        (&self.stream)
            .write_all(question)
            .and_then(|()| (&self.stream).read_exact(text.as_mut()))
            .map(|()| text)
            .inspect_err(|_| self.broken.store(true, Ordering::Relaxed))
    }
}

fn inode(path: &Path) -> io::Result<u64> {
    Ok(saltgate_core::os::files::Identity::from(&rustix::fs::stat(path)?).inode)
}
