//! How each transport cuts a byte stream into requests, and wraps replies.

pub mod tcp;
#[cfg_attr(not(feature = "websocket"), path = "no_websocket.rs")]
pub mod websocket;
pub mod zmtp;

use super::Malformed;
use super::pack::{Dialect, Packer};

/// The first byte of a TLS handshake.
pub const TLS_FIRST_BYTE: u8 = 0x16;

/// One of Salt's request transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    /// ZMTP 3 with the NULL mechanism.
    ZeroMq,
    /// Back-to-back msgpack maps.
    Tcp,
    /// RFC 6455 binary messages.
    #[strum(serialize = "ws")]
    WebSocket,
}

impl Transport {
    /// The client always speaks first, and its first byte gives the transport away.
    pub fn detect(first_byte: u8) -> Option<Self> {
        match first_byte {
            0xff => Some(Self::ZeroMq),
            0x80..=0x8f => Some(Self::Tcp),
            b'G' => Some(Self::WebSocket),
            _ => None,
        }
    }

    /// Salt's name for it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The msgpack types that its replies use.
    pub fn dialect(self) -> Dialect {
        match self {
            Self::Tcp => Dialect::Typed,
            Self::ZeroMq | Self::WebSocket => Dialect::Raw,
        }
    }

    /// The client's end of a new connection. What it says first is appended to `output`.
    pub fn dial(self, limit: usize, output: &mut Vec<u8>) -> Box<dyn Framing> {
        match self {
            Self::ZeroMq => Box::new(zmtp::Zmtp::dial(limit, output)),
            Self::Tcp => Box::new(tcp::Tcp::new(limit)),
            Self::WebSocket => Box::new(websocket::WebSocket::dial(limit, output)),
        }
    }

    /// The route for a client's request number `serial`. The reply comes back with the same.
    pub fn request_route(self, serial: u64) -> Vec<u8> {
        match self {
            Self::ZeroMq => vec![zmtp::MORE, 0],
            Self::Tcp => Packer::new(Dialect::Typed).map(1).text("mid").uint(serial).finish(),
            Self::WebSocket => Vec::new(),
        }
    }

    /// The server's end of a new connection, for messages of up to `limit` bytes.
    pub fn framing(self, limit: usize) -> Box<dyn Framing> {
        match self {
            Self::ZeroMq => Box::new(zmtp::Zmtp::new(limit)),
            Self::Tcp => Box::new(tcp::Tcp::new(limit)),
            Self::WebSocket => Box::new(websocket::WebSocket::new(limit)),
        }
    }
}

/// A request, and what its reply must carry to find the way back.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Opaque to all but the framing that made it.
    pub route: Vec<u8>,
    /// The envelope.
    pub body: Vec<u8>,
}

/// What a framing made of the start of its input.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// It needs more bytes.
    Incomplete,
    /// It used this many bytes, which completed no request.
    Used(usize),
    /// It used this many bytes, which completed a request.
    Message(usize, Message),
    /// The peer said goodbye.
    Closed,
}

/// One end of one connection.
pub trait Framing: Send {
    /// Reads from the start of `input`, and appends to `output` whatever the protocol owes the
    /// peer. The caller drops the bytes used. After an error the stream cannot be followed.
    fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Step, Malformed>;

    /// Appends what goes before a body of `length` bytes. Nothing goes after it.
    fn preface(&self, route: &[u8], length: usize, output: &mut Vec<u8>);

    /// Appends a message to `output`: a reply, or at the client's end a request.
    fn reply(&self, route: &[u8], body: &[u8], output: &mut Vec<u8>) {
        self.preface(route, body.len(), output);
        output.extend_from_slice(body);
    }

    /// Whether the opening exchange is over.
    fn is_open(&self) -> bool;

    /// Bytes taken from the input and kept for a message that is not complete.
    fn held(&self) -> usize {
        0
    }
}
