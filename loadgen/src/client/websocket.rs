//! Salt's WebSocket transport: one envelope in each binary message.

use std::io::Cursor;

use saltgate_proto::wire::{Malformed, TOO_LARGE};
use tungstenite::handshake::client::generate_key;
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::{Codec, Step};

const MAX_UPGRADE_BYTES: usize = 64 * 1024;
const NORMAL_CLOSURE: u16 = 1000;

pub struct WebSocket {
    /// Until the server has agreed to the upgrade.
    upgrade: Option<Upgrade>,
    message: Vec<u8>,
}

struct Upgrade {
    host: String,
    key: String,
}

impl WebSocket {
    pub fn new(host: &str) -> Self {
        let upgrade = Upgrade { host: host.into(), key: generate_key() };
        Self { upgrade: Some(upgrade), message: Vec::new() }
    }

    fn frame(
        &mut self,
        input: &[u8],
        limit: usize,
        output: &mut Vec<u8>,
    ) -> Result<Step, Malformed> {
        const BAD_FRAME: Malformed = Malformed("a WebSocket frame breaks the protocol");
        let mut cursor = Cursor::new(input);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| BAD_FRAME)? else {
            return Ok(Step::Incomplete);
        };
        let room = limit - self.message.len();
        let length = usize::try_from(length).ok().filter(|&n| n <= room).ok_or(TOO_LARGE)?;
        let start = usize::try_from(cursor.position()).map_err(|_| BAD_FRAME)?;
        let size = start + length;
        let Some(payload) = input.get(start..size) else {
            return Ok(Step::Incomplete);
        };
        match header.opcode {
            _ if header.mask.is_some() => return Err(BAD_FRAME),
            OpCode::Data(Data::Binary | Data::Continue) => {
                self.message.extend_from_slice(payload);
                if header.is_final {
                    return Ok(Step::Reply(size, std::mem::take(&mut self.message)));
                }
            }
            OpCode::Control(Control::Ping) => {
                write(OpCode::Control(Control::Pong), payload, output)
            }
            OpCode::Control(Control::Pong) => {}
            OpCode::Control(Control::Close) => return Ok(Step::Closed),
            _ => return Err(BAD_FRAME),
        }
        Ok(Step::Used(size))
    }
}

impl Upgrade {
    /// The length of the server's agreement, once all of it is there.
    fn agreed(&self, input: &[u8]) -> Result<Option<usize>, Malformed> {
        const REFUSED: Malformed = Malformed("the WebSocket upgrade was not agreed");
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(size) = response.parse(input).map_err(|_| REFUSED)? else {
            return if input.len() > MAX_UPGRADE_BYTES { Err(TOO_LARGE) } else { Ok(None) };
        };
        let accept = derive_accept_key(self.key.as_bytes());
        let proves = |header: &httparse::Header<'_>| {
            header.name.eq_ignore_ascii_case("Sec-WebSocket-Accept")
                && header.value == accept.as_bytes()
        };
        let agreed = response.code == Some(101) && response.headers.iter().any(proves);
        if agreed { Ok(Some(size)) } else { Err(REFUSED) }
    }
}

impl Codec for WebSocket {
    fn open(&mut self, output: &mut Vec<u8>) {
        if let Some(Upgrade { host, key }) = &self.upgrade {
            let request = format!(
                "GET / HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
                 Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n"
            );
            output.extend(request.as_bytes());
        }
    }

    fn is_open(&self) -> bool {
        self.upgrade.is_none()
    }

    fn request(&mut self, envelope: &[u8], output: &mut Vec<u8>) {
        write(OpCode::Data(Data::Binary), envelope, output);
    }

    fn step(
        &mut self,
        input: &[u8],
        limit: usize,
        output: &mut Vec<u8>,
    ) -> Result<Step, Malformed> {
        let Some(upgrade) = &self.upgrade else {
            return self.frame(input, limit, output);
        };
        let Some(size) = upgrade.agreed(input)? else {
            return Ok(Step::Incomplete);
        };
        self.upgrade = None;
        Ok(Step::Used(size))
    }

    fn goodbye(&mut self, output: &mut Vec<u8>) {
        if self.is_open() {
            write(OpCode::Control(Control::Close), &NORMAL_CLOSURE.to_be_bytes(), output);
        }
    }
}

fn write(opcode: OpCode, payload: &[u8], output: &mut Vec<u8>) {
    let mask: [u8; 4] = rand::random();
    let header = FrameHeader { opcode, mask: Some(mask), ..FrameHeader::default() };
    // A vector takes every write.
    let _ = header.format(payload.len() as u64, output);
    output.extend(payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask));
}
