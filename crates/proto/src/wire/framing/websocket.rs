//! Salt's WebSocket transport: one envelope in each binary message.
//!
//! Only tungstenite's frame headers are used. Its connections own buffers that never shrink,
//! and that the limit on buffered bytes could not see.

use std::io::Cursor;

use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::{Framing, Message, Step};
use crate::wire::{Malformed, TOO_LARGE};

/// The largest upgrade request. A minion's is about 250 bytes.
const MAX_UPGRADE_BYTES: usize = 8 * 1024;
const MAX_HEADERS: usize = 64;
const MAX_CONTROL_BYTES: usize = 125;

/// One end of a WebSocket connection.
#[derive(Debug)]
pub struct WebSocket {
    is_client: bool,
    open: bool,
    /// How much of the upgrade request is known not to hold its end.
    searched: usize,
    /// The start of a message that comes in several frames.
    fragments: Option<Vec<u8>>,
    limit: usize,
}

impl WebSocket {
    /// For messages of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { is_client: false, open: false, searched: 0, fragments: None, limit }
    }

    /// The client's end, for a master on this host. Key and mask are fixed: their randomness is
    /// there to protect proxies from browsers.
    pub fn dial(limit: usize, output: &mut Vec<u8>) -> Self {
        output.extend(
            b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n",
        );
        output.extend(
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
        );
        Self { is_client: true, ..Self::new(limit) }
    }

    fn write_frame(&self, opcode: OpCode, payload: &[u8], output: &mut Vec<u8>) {
        self.write_header(opcode, payload.len(), output);
        output.extend_from_slice(payload);
    }

    fn write_header(&self, opcode: OpCode, length: usize, output: &mut Vec<u8>) {
        let mask = self.is_client.then_some([0; 4]);
        let header = FrameHeader { opcode, mask, ..FrameHeader::default() };
        // Writing to a vector cannot fail.
        let _ = header.format(length as u64, output);
    }

    fn upgrade(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Step, Malformed> {
        let input = &input[..input.len().min(MAX_UPGRADE_BYTES)];
        let unsearched = input.get(self.searched..).unwrap_or_default();
        let Some(end) = unsearched.windows(4).position(|bytes| bytes == b"\r\n\r\n") else {
            self.searched = input.len().saturating_sub(3);
            let has_room = input.len() < MAX_UPGRADE_BYTES;
            return if has_room { Ok(Step::Incomplete) } else { Err(TOO_LARGE) };
        };
        let length = self.searched + end + 4;
        if self.is_client {
            self.open = input.starts_with(b"HTTP/1.1 101");
            let refused = Malformed("the upgrade was refused");
            return if self.open { Ok(Step::Used(length)) } else { Err(refused) };
        }
        let Some(accept) = accept_key(&input[..length]) else {
            output.extend(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
            return Err(Malformed("not a WebSocket upgrade"));
        };
        output.extend(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n");
        output.extend(
            format!("Connection: Upgrade\r\nSec-WebSocket-Accept: {accept}\r\n\r\n").bytes(),
        );
        self.open = true;
        Ok(Step::Used(length))
    }
}

impl Framing for WebSocket {
    fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Step, Malformed> {
        const BAD_FRAME: Malformed = Malformed("a WebSocket frame breaks the protocol");
        if !self.open {
            return self.upgrade(input, output);
        }
        let mut cursor = Cursor::new(input);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| BAD_FRAME)? else {
            return Ok(Step::Incomplete);
        };
        let limit = match header.opcode {
            OpCode::Control(_) => MAX_CONTROL_BYTES,
            OpCode::Data(_) => self.limit - self.held(),
        };
        let length = usize::try_from(length).ok().filter(|&n| n <= limit).ok_or(TOO_LARGE)?;
        let extended = header.rsv1 || header.rsv2 || header.rsv3;
        let mask = header.mask.or(self.is_client.then_some([0; 4]));
        let mask = mask.filter(|_| !extended).ok_or(BAD_FRAME)?;
        let start = usize::try_from(cursor.position()).map_err(|_| BAD_FRAME)?;
        let size = start + length;
        let Some(masked) = input.get(start..size) else {
            return Ok(Step::Incomplete);
        };
        let payload = masked.iter().enumerate().map(|(at, byte)| byte ^ mask[at % 4]);

        match (header.opcode, self.fragments.is_some()) {
            (OpCode::Data(Data::Binary), false) | (OpCode::Data(Data::Continue), true) => {
                self.fragments.get_or_insert_default().extend(payload);
                if let Some(body) = self.fragments.take_if(|_| header.is_final) {
                    return Ok(Step::Message(size, Message { route: Vec::new(), body }));
                }
            }
            (OpCode::Control(Control::Ping), _) => {
                self.write_frame(OpCode::Control(Control::Pong), &Vec::from_iter(payload), output);
            }
            (OpCode::Control(Control::Pong), _) => {}
            (OpCode::Control(Control::Close), _) => {
                self.write_frame(header.opcode, &payload.take(2).collect::<Vec<_>>(), output);
                return Ok(Step::Closed);
            }
            _ => return Err(BAD_FRAME),
        }
        Ok(Step::Used(size))
    }

    fn preface(&self, _route: &[u8], length: usize, output: &mut Vec<u8>) {
        self.write_header(OpCode::Data(Data::Binary), length, output);
    }

    fn is_open(&self) -> bool {
        self.open
    }

    fn held(&self) -> usize {
        self.fragments.as_ref().map_or(0, Vec::len)
    }
}

/// The `Sec-WebSocket-Accept` value for a whole upgrade request. Any path will do, as in Salt.
fn accept_key(bytes: &[u8]) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let complete = request.parse(bytes).ok()?.is_complete();
    let header = |name: &str| {
        let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| header.value)
    };
    let upgrades = header("Upgrade")?.eq_ignore_ascii_case(b"websocket");
    let key = header("Sec-WebSocket-Key")?;
    (complete && upgrades && request.method == Some("GET")).then(|| derive_accept_key(key))
}
