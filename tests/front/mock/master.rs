//! The master's request port. It answers nothing by itself: a test takes each request in turn.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use rmpv::Value;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::{PATIENCE, Wire, pack, zmtp_frame};

pub struct Master {
    pub address: SocketAddr,
    /// For the next start.
    pub tls: Option<Arc<ServerConfig>>,
    wire: Wire,
    /// Bound and never listening, so that nothing else takes the port while the master is away.
    _reservation: OwnedFd,
    running: Option<(TcpListener, JoinHandle<()>)>,
    requests: (SyncSender<Taken>, Receiver<Taken>),
}

/// A request at the master. Dropping it closes its connection with no reply.
pub struct Taken {
    pub body: Vec<u8>,
    reply: SyncSender<Vec<u8>>,
}

impl Taken {
    #[track_caller]
    pub fn expect(self, body: &[u8]) -> Self {
        let start = |bytes: &[u8]| bytes[..bytes.len().min(99)].escape_ascii().to_string();
        assert!(self.body == body, "the master got {}, not {}", start(&self.body), start(body));
        self
    }

    pub fn answer(self, reply: impl Into<Value>) {
        self.answer_with_bytes(pack(&reply.into()));
    }

    pub fn answer_with_bytes(self, reply: Vec<u8>) {
        self.reply.send(reply).unwrap();
    }
}

fn bound(address: SocketAddr, shared_at_once: bool) -> OwnedFd {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let socket = socket.unwrap();
    net::sockopt::set_socket_reuseport(&socket, shared_at_once).unwrap();
    net::bind(&socket, &address).unwrap();
    net::sockopt::set_socket_reuseport(&socket, true).unwrap();
    socket
}

impl Master {
    pub fn reserve(wire: Wire) -> Self {
        // Shared only once it is bound, or two tests could be given one port.
        let reservation = bound(([127, 0, 0, 1], 0).into(), false);
        let address = net::getsockname(&reservation).unwrap().try_into().unwrap();
        let requests = sync_channel(1024);
        Self { address, tls: None, wire, _reservation: reservation, running: None, requests }
    }

    pub fn start(&mut self) {
        let listener = TcpListener::from(bound(self.address, true));
        net::listen(&listener, 128).unwrap();
        let (accepting, requests) = (listener.try_clone().unwrap(), self.requests.0.clone());
        let (wire, tls) = (self.wire, self.tls.clone());
        let thread = thread::spawn(move || {
            let mut open = Vec::new();
            while let Ok((stream, _)) = accepting.accept() {
                stream.set_nodelay(true).unwrap();
                let (stream, requests, tls) = (Arc::new(stream), requests.clone(), tls.clone());
                open.push(Arc::downgrade(&stream));
                thread::spawn(move || serve_socket(&stream, tls, wire, &requests));
            }
            let open = open.iter().filter_map(std::sync::Weak::upgrade);
            open.for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        });
        self.running = Some((listener, thread));
    }

    /// Closes the port and every connection.
    pub fn stop(&mut self) {
        if let Some((listener, thread)) = self.running.take() {
            net::shutdown(&listener, net::Shutdown::Read).unwrap();
            thread.join().unwrap();
        }
    }

    #[track_caller]
    pub fn next(&self) -> Taken {
        self.requests.1.recv_timeout(PATIENCE).expect("a request at the master")
    }

    pub fn try_next(&self) -> Option<Taken> {
        self.requests.1.try_recv().ok()
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.stop();
    }
}

fn serve_socket(
    socket: &TcpStream,
    tls: Option<Arc<ServerConfig>>,
    wire: Wire,
    requests: &SyncSender<Taken>,
) -> io::Result<()> {
    let ask = |body| {
        let (reply, answer) = sync_channel(1);
        requests.send(Taken { body, reply }).map_err(io::Error::other)?;
        answer.recv().map_err(io::Error::other)
    };
    match tls {
        Some(tls) => {
            serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), socket), wire, ask)
        }
        None => serve(socket, wire, ask),
    }
}

fn serve(
    mut stream: impl Read + Write,
    wire: Wire,
    ask: impl Fn(Vec<u8>) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    match wire {
        Wire::ZeroMq => {
            stream.write_all(&[&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL"[..], &[0; 48]].concat())?;
            stream.read_exact(&mut [0; 64])?;
            assert!(zmtp_frame(&mut stream)?.1.ends_with(b"REQ\x08Identity\0\0\0\0"));
            stream.write_all(b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06ROUTER")?;
            loop {
                assert_eq!(zmtp_frame(&mut stream)?, (1, Vec::new()), "3008 takes no other route");
                let reply = ask(zmtp_frame(&mut stream)?.1)?;
                // Like 3008, it wants its heartbeats answered.
                stream.write_all(b"\x04\x07\x04PING\0\0")?;
                assert_eq!(zmtp_frame(&mut stream)?, (4, b"\x04PONG".into()));
                let length = (reply.len() as u64).to_be_bytes();
                stream.write_all(&[&b"\x01\0\x02"[..], &length, &reply].concat())?;
            }
        }
        Wire::Tcp => loop {
            let mut start = [0; 6];
            stream.read_exact(&mut start)?;
            let (head, name) = (raw_value(&mut stream)?, raw_value(&mut stream)?);
            assert_eq!((&start, &name[..]), (b"\x82\xa4head", &b"\xa4body"[..]));
            let reply = ask(raw_value(&mut stream)?)?;
            stream.write_all(&[&start[..], &head, &name, &reply].concat())?;
        },
        Wire::WebSocket => {
            let fault = |error: &dyn ToString| io::Error::other(error.to_string());
            let mut socket = tungstenite::accept(stream).map_err(|error| fault(&error))?;
            loop {
                let reply = ask(socket.read().map_err(|error| fault(&error))?.into_data().into())?;
                socket.send(reply.into()).map_err(|error| fault(&error))?;
            }
        }
    }
}

/// One msgpack value, as it was on the wire.
fn raw_value(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    struct Copying<R>(R, Vec<u8>);
    impl<R: Read> Read for Copying<R> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer).inspect(|&count| self.1.extend_from_slice(&buffer[..count]))
        }
    }
    let mut copying = Copying(stream, Vec::new());
    rmpv::decode::read_value(&mut copying)?;
    Ok(copying.1)
}
