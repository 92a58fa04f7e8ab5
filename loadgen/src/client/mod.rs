//! A minion's end of one connection, on any transport.

mod codec;
pub mod dialer;

use std::io;
use std::pin::Pin;
use std::task::{Context, Waker};

use saltgate_proto::wire::framing::{Step, Transport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::OwnedSemaphorePermit;

use self::codec::Codec;
use crate::failure::{Failure, Kind};

/// Room for a usual reply in one read, and no more: every open connection holds this much.
const READ_BYTES: usize = 2560;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A stream to the server.
pub struct Socket {
    pub stream: Box<dyn Stream>,
    /// Counts its local port as taken, until the stream has closed.
    pub _even_port: Option<OwnedSemaphorePermit>,
}

/// Where sockets come from: the network, or memory in tests that own the clock.
pub trait Dial: Send + Sync + 'static {
    fn dial(&self) -> impl Future<Output = Result<Socket, Failure>> + Send;
}

pub struct Connection {
    socket: Socket,
    codec: Box<Codec>,
    input: Vec<u8>,
    output: Vec<u8>,
    is_answered: bool,
}

impl Connection {
    /// A reply of more than `limit` bytes is malformed. `host` is for WebSocket's upgrade request.
    pub fn new(socket: Socket, transport: Transport, host: &str, limit: usize) -> Self {
        let mut output = Vec::new();
        let codec = Box::new(Codec::open(transport, host, limit, &mut output));
        Self { socket, codec, input: Vec::new(), output, is_answered: false }
    }

    /// Sends a request and waits for its reply. Dropping the future loses no bytes, so the
    /// connection can carry a resend after a timeout.
    pub async fn exchange(&mut self, envelope: &[u8]) -> Result<Vec<u8>, Failure> {
        self.is_answered = false;
        let mut unsent = Some(envelope);
        loop {
            if let Some(envelope) = unsent.take_if(|_| self.codec.is_open()) {
                self.codec.request(envelope, &mut self.output);
            }
            match self.codec.step(&self.input, &mut self.output)? {
                Step::Incomplete => self.transfer().await?,
                Step::Used(size) => drop(self.input.drain(..size)),
                Step::Message(size, reply) => {
                    self.input.drain(..size);
                    self.is_answered = true;
                    return Ok(reply.body);
                }
                Step::Closed => return Err(Kind::Closed.into()),
            }
        }
    }

    /// Writes all the output, then reads once.
    async fn transfer(&mut self) -> Result<(), Failure> {
        while !self.output.is_empty() {
            match self.socket.stream.write(&self.output).await.map_err(broken)? {
                0 => return Err(Kind::Closed.into()),
                written => drop(self.output.drain(..written)),
            }
        }
        self.socket.stream.flush().await.map_err(broken)?;
        self.input.reserve(READ_BYTES);
        match self.socket.stream.read_buf(&mut self.input).await.map_err(broken)? {
            0 => Err(Kind::Closed.into()),
            _ => Ok(()),
        }
    }
}

impl Drop for Connection {
    /// Closes politely, as far as that is possible without waiting.
    fn drop(&mut self) {
        let context = &mut Context::from_waker(Waker::noop());
        self.codec.close(&mut self.output);
        if !self.output.is_empty() {
            let _ = Pin::new(&mut self.socket.stream).poll_write(context, &self.output);
        }
        // A real minion that gives up sends a FIN, which lets a server drop its request. After a
        // reply none is sent: a quick FIN in return would leave the port in TIME_WAIT.
        if !self.is_answered {
            let _ = Pin::new(&mut self.socket.stream).poll_shutdown(context);
        }
    }
}

/// TLS 1.3 tells a client that its certificate was refused only at the first read.
fn broken(error: io::Error) -> Failure {
    let from_tls = error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
    if from_tls { Kind::Tls } else { Kind::Closed }.because(error)
}
