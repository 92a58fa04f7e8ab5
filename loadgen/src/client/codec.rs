//! saltgate's own client framing, with the habits in which a real minion differs from it.

use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::framing::{Framing, Step, Transport};
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::value::Value;
use tungstenite::handshake::client::generate_key;
use tungstenite::handshake::derive_accept_key;

/// libzmq sends this much of its greeting, and the rest once it has seen as much of the peer's.
const SIGNATURE_BYTES: usize = 10;
/// A WebSocket close frame with a mask of zeros, and the status 1000: a normal end.
const CLOSE_FRAME: [u8; 8] = [0x88, 0x82, 0, 0, 0, 0, 0x03, 0xe8];

/// It does no I/O. Bytes for the server are appended to `output`.
pub struct Codec {
    transport: Transport,
    framing: Box<dyn Framing>,
    /// On ZeroMQ, the part of the greeting that is not sent yet.
    rest_of_greeting: Vec<u8>,
    /// On WebSocket, what the server's answer to the upgrade request must hold.
    accept_key: Option<String>,
    /// On TCP, the id of the latest request. Replies to earlier ones are dropped.
    mid: String,
}

impl Codec {
    /// A reply of more than `limit` bytes is malformed. `host` is for WebSocket's upgrade request.
    pub fn open(transport: Transport, host: &str, limit: usize, output: &mut Vec<u8>) -> Self {
        let mut opening = Vec::new();
        let framing = transport.dial(limit, &mut opening);
        let (mut rest_of_greeting, mut accept_key) = (Vec::new(), None);
        match transport {
            Transport::ZeroMq => rest_of_greeting = opening.split_off(SIGNATURE_BYTES),
            Transport::Tcp => {}
            Transport::WebSocket => {
                // The framing's own request names localhost, and has a fixed key.
                let key = generate_key();
                accept_key = Some(derive_accept_key(key.as_bytes()));
                opening = Vec::from(format!(
                    "GET / HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
                     Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n"
                ));
            }
        }
        output.extend(opening);
        Self { transport, framing, rest_of_greeting, accept_key, mid: String::new() }
    }

    pub fn is_open(&self) -> bool {
        self.framing.is_open()
    }

    pub fn request(&mut self, envelope: &[u8], output: &mut Vec<u8>) {
        let route = if self.transport == Transport::Tcp {
            // Salt's `mid` has the form of a UUID.
            let hex = format!("{:032x}", rand::random::<u128>());
            self.mid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
            Packer::new(Dialect::Typed).map(1).text("mid").text(&self.mid).finish()
        } else {
            self.transport.request_route(0)
        };
        self.framing.reply(&route, envelope, output);
    }

    /// As [`Framing::step`]. A message is the reply to the latest request.
    pub fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Step, Malformed> {
        if !self.rest_of_greeting.is_empty() {
            if input.first().is_some_and(|&it| Transport::detect(it) != Some(Transport::ZeroMq)) {
                return Err(Malformed("not a ZeroMQ greeting"));
            }
            if input.len() >= SIGNATURE_BYTES {
                output.extend(std::mem::take(&mut self.rest_of_greeting));
            }
        }
        let step = self.framing.step(input, output)?;
        if let Some(key) = self.accept_key.take_if(|_| self.framing.is_open())
            && !input.windows(key.len()).any(|bytes| bytes == key.as_bytes())
        {
            return Err(Malformed("the WebSocket upgrade was not agreed"));
        }
        match step {
            Step::Message(size, reply) if !self.is_awaited(&reply.route)? => Ok(Step::Used(size)),
            step => Ok(step),
        }
    }

    fn is_awaited(&self, route: &[u8]) -> Result<bool, Malformed> {
        if self.transport != Transport::Tcp {
            let is_right = route == self.transport.request_route(0);
            return is_right.then_some(true).ok_or(Malformed("a ZeroMQ frame is out of place"));
        }
        let head = Value::parse(route)?.map()?.ok_or(Malformed("the head is not a map"))?;
        Ok(head.bytes("mid") == Some(self.mid.as_bytes()))
    }

    /// What a minion sends when it hangs up. If the server did so first, `output` has it already.
    pub fn close(&self, output: &mut Vec<u8>) {
        if self.transport == Transport::WebSocket && self.is_open() && output.is_empty() {
            output.extend(CLOSE_FRAME);
        }
    }
}
