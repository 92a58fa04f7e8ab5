//! One connection to the master, with one request in flight at most.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use saltgate_proto::wire::framing::{Framing, Message, Step, Transport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// Room for each read. A file comes in replies of 1 MiB.
const READ_BYTES: usize = 256 * 1024;
/// A dying master, or a proxy with no master behind it, closes a connection within this time.
const PROBATION: Duration = Duration::from_millis(200);

pub struct Target {
    pub address: SocketAddr,
    pub transport: Transport,
    pub tls: Option<TlsConnector>,
}

impl Target {
    /// Whether a listener at one of these addresses would get what is sent to `address`.
    pub fn loops_back(address: SocketAddr, listeners: &[SocketAddr]) -> bool {
        listeners.iter().any(|ours| {
            ours.port() == address.port()
                && (ours.ip().is_unspecified() || ours.ip() == address.ip())
        })
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

pub(super) struct Upstream {
    pub target: Arc<Target>,
    stream: Box<dyn Stream>,
    framing: Box<dyn Framing>,
    input: Vec<u8>,
    output: Vec<u8>,
    serial: u64,
}

impl Upstream {
    /// Connects, and does the transport's opening exchange.
    pub(super) async fn dial(target: Arc<Target>, message_bytes: usize) -> io::Result<Self> {
        let socket = TcpStream::connect(target.address).await?;
        socket.set_nodelay(true)?;
        let stream: Box<dyn Stream> = match &target.tls {
            Some(tls) => Box::new(tls.connect(target.address.ip().into(), socket).await?),
            None => Box::new(socket),
        };
        let mut output = Vec::new();
        let framing = target.transport.dial(message_bytes, &mut output);
        let mut upstream = Self { target, stream, framing, input: Vec::new(), output, serial: 0 };
        while !upstream.framing.is_open() {
            upstream.advance().await?;
        }
        Ok(upstream)
    }

    /// Sends a request and gives its reply. After an error, the master may or may not have it.
    pub(super) async fn exchange(&mut self, body: Arc<Vec<u8>>) -> io::Result<Vec<u8>> {
        self.serial += 1;
        let route = self.target.transport.request_route(self.serial);
        if body.len() > READ_BYTES {
            // A large return is sent from where it lies.
            self.framing.preface(&route, body.len(), &mut self.output);
            self.send().await?;
            self.stream.write_all(&body).await?;
        } else {
            self.framing.reply(&route, &body, &mut self.output);
        }
        // The queue counts its bytes, and may be done with it before this trip is.
        drop(body);
        loop {
            match self.advance().await? {
                Some(reply) if reply.route == route => return Ok(reply.body),
                Some(_) => return Err(io::Error::other("the reply is for another request")),
                None => {}
            }
        }
    }

    /// Answers heartbeats, and returns when the connection is of no more use. Can be cancelled.
    pub(super) async fn idle(&mut self) {
        while let Ok(None) = self.advance().await {}
    }

    /// The connection, unless the other side soon closes it unasked.
    pub(super) async fn if_it_lasts(mut self) -> io::Result<Self> {
        match tokio::time::timeout(PROBATION, self.idle()).await {
            Ok(()) => Err(io::Error::other("it closes each connection at once")),
            Err(_) => Ok(self),
        }
    }

    /// Sends what is owed, and then takes one frame or waits for more bytes. Can be cancelled.
    async fn advance(&mut self) -> io::Result<Option<Message>> {
        self.send().await?;
        let step = self.framing.step(&self.input, &mut self.output).map_err(io::Error::other)?;
        let (used, message) = match step {
            Step::Used(used) => (used, None),
            Step::Message(used, message) => (used, Some(message)),
            Step::Closed => return Err(io::ErrorKind::UnexpectedEof.into()),
            Step::Incomplete => {
                self.input.reserve(READ_BYTES);
                let read = self.stream.read_buf(&mut self.input).await?;
                return if read > 0 { Ok(None) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
            }
        };
        self.input.drain(..used);
        // Enough is kept for the next piece of a file, but not all that a huge pillar needed.
        self.input.shrink_to(8 * READ_BYTES);
        Ok(message)
    }

    async fn send(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                sent => drop(self.output.drain(..sent)),
            }
        }
        self.stream.flush().await
    }
}
