//! A minion's end of one connection, on any transport.

pub mod dialer;
mod tcp;
pub mod tls;
mod websocket;
mod zeromq;

use std::io;
use std::pin::Pin;
use std::task::{Context, Waker};

use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::framing::Transport;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::failure::{Failure, Kind};

/// Room for a usual reply in one read, and no more: every open connection holds this much.
const READ_BYTES: usize = 2560;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Where streams come from: the network, or memory in tests that own the clock.
pub trait Dial: Send + Sync + 'static {
    fn dial(&self) -> impl Future<Output = Result<Box<dyn Stream>, Failure>> + Send;
}

/// What a codec made of the start of its input.
#[derive(Debug, PartialEq, Eq)]
enum Step {
    Incomplete,
    Used(usize),
    Reply(usize, Vec<u8>),
    Closed,
}

/// One transport's framing, with no I/O. Bytes for the server are appended to `output`.
trait Codec: Send {
    /// Starts the opening exchange, if there is one.
    fn open(&mut self, _output: &mut Vec<u8>) {}

    fn is_open(&self) -> bool;

    fn request(&mut self, envelope: &[u8], output: &mut Vec<u8>);

    /// A reply of more than `limit` bytes is malformed.
    fn step(&mut self, input: &[u8], limit: usize, output: &mut Vec<u8>)
    -> Result<Step, Malformed>;

    fn goodbye(&mut self, _output: &mut Vec<u8>) {}
}

pub struct Connection {
    stream: Box<dyn Stream>,
    codec: Box<dyn Codec>,
    input: Vec<u8>,
    output: Vec<u8>,
    is_answered: bool,
}

impl Connection {
    /// `host` is for WebSocket's upgrade request.
    pub fn new(stream: Box<dyn Stream>, transport: Transport, host: &str) -> Self {
        let mut codec: Box<dyn Codec> = match transport {
            Transport::ZeroMq => Box::<zeromq::ZeroMq>::default(),
            Transport::Tcp => Box::<tcp::Tcp>::default(),
            Transport::WebSocket => Box::new(websocket::WebSocket::new(host)),
        };
        let mut output = Vec::new();
        codec.open(&mut output);
        Self { stream, codec, input: Vec::new(), output, is_answered: false }
    }

    /// Sends a request and waits for its reply. Dropping the future loses no bytes, so the
    /// connection can carry a resend after a timeout.
    pub async fn exchange(&mut self, envelope: &[u8], limit: usize) -> Result<Vec<u8>, Failure> {
        self.is_answered = false;
        let mut unsent = Some(envelope);
        loop {
            if let Some(envelope) = unsent.take_if(|_| self.codec.is_open()) {
                self.codec.request(envelope, &mut self.output);
            }
            match self.codec.step(&self.input, limit, &mut self.output)? {
                Step::Incomplete => self.transfer().await?,
                Step::Used(size) => drop(self.input.drain(..size)),
                Step::Reply(size, reply) => {
                    self.input.drain(..size);
                    self.is_answered = true;
                    return Ok(reply);
                }
                Step::Closed => return Err(Kind::Closed.into()),
            }
        }
    }

    /// Writes all that is owed, then reads once.
    async fn transfer(&mut self) -> Result<(), Failure> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output).await.map_err(broken)? {
                0 => return Err(Kind::Closed.into()),
                written => drop(self.output.drain(..written)),
            }
        }
        self.stream.flush().await.map_err(broken)?;
        self.input.reserve(READ_BYTES);
        match self.stream.read_buf(&mut self.input).await.map_err(broken)? {
            0 => Err(Kind::Closed.into()),
            _ => Ok(()),
        }
    }
}

impl Drop for Connection {
    /// Takes leave as far as that needs no waiting.
    fn drop(&mut self) {
        let context = &mut Context::from_waker(Waker::noop());
        self.codec.goodbye(&mut self.output);
        if !self.output.is_empty() {
            let _ = Pin::new(&mut self.stream).poll_write(context, &self.output);
        }
        // Whether a server notices a real minion's FIN decides a storm. After a reply it decides
        // nothing, and a quick FIN in return would leave the port in TIME_WAIT.
        if !self.is_answered {
            let _ = Pin::new(&mut self.stream).poll_shutdown(context);
        }
    }
}

/// TLS 1.3 tells a client that its certificate was refused only at the first read.
fn broken(error: io::Error) -> Failure {
    let from_tls = error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
    if from_tls { Kind::Tls } else { Kind::Closed }.because(error)
}
