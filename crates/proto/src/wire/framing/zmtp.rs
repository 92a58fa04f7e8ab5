//! ZMTP 3 with the NULL mechanism, as a ROUTER speaks it to REQ and DEALER peers.

use super::{Framing, Message, Step};
use crate::wire::scan::big_endian;
use crate::wire::{Malformed, TOO_LARGE};

/// Frame flag: another frame of this message follows.
pub const MORE: u8 = 1;
const LONG: u8 = 2;
/// Frame flag: this is a command, not part of a message.
pub const COMMAND: u8 = 4;

/// Version 3.1 with the NULL mechanism; the same in both directions.
pub const GREETING: [u8; 64] = {
    let mut greeting = [0; 64];
    greeting.split_at_mut(16).0.copy_from_slice(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL");
    greeting
};
const MECHANISM: std::ops::Range<usize> = 12..32;
const READY: &[u8] = b"\x05READY";
const SERVER_READY: &[u8] = b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER\x08Identity\0\0\0\0";
const CLIENT_READY: &[u8] = b"\x05READY\x0bSocket-Type\0\0\0\x03REQ\x08Identity\0\0\0\0";
const PING: &[u8] = b"\x04PING";

/// The largest command. READY with the longest identity is under 400 bytes.
const MAX_COMMAND_BYTES: usize = 1024;
/// The most bytes of frames ahead of a body. A minion sends one empty frame.
const MAX_ROUTE_BYTES: usize = 1024;

/// One frame at the start of a buffer.
#[derive(Debug)]
pub struct Frame<'a> {
    /// [`MORE`] and [`COMMAND`].
    pub flags: u8,
    pub body: &'a [u8],
    /// Bytes on the wire, header included.
    pub size: usize,
}

impl<'a> Frame<'a> {
    /// Reads a frame once all of it is there. One over its limit is refused from its header.
    pub fn read(input: &'a [u8], limit: usize) -> Result<Option<Self>, Malformed> {
        let Some(&flags) = input.first() else {
            return Ok(None);
        };
        if flags & !(MORE | LONG | COMMAND) != 0 {
            return Err(Malformed("unknown ZeroMQ frame flags"));
        }
        let start = if flags & LONG == 0 { 2 } else { 9 };
        let Some(length) = input.get(1..start).map(big_endian) else {
            return Ok(None);
        };
        let limit = if flags & COMMAND == 0 { limit } else { MAX_COMMAND_BYTES };
        let length = usize::try_from(length).ok().filter(|&n| n <= limit).ok_or(TOO_LARGE)?;
        let size = start + length;
        Ok(input.get(start..size).map(|body| Self { flags: flags & !LONG, body, size }))
    }

    pub fn write(flags: u8, body: &[u8], output: &mut Vec<u8>) {
        Self::write_header(flags, body.len(), output);
        output.extend_from_slice(body);
    }

    fn write_header(flags: u8, length: usize, output: &mut Vec<u8>) {
        if let Ok(length) = u8::try_from(length) {
            output.extend([flags, length]);
        } else {
            output.push(flags | LONG);
            output.extend((length as u64).to_be_bytes());
        }
    }

    /// Appends the PONG that a PING is owed. Other commands need no answer.
    pub fn answer_command(&self, output: &mut Vec<u8>) {
        if let Some(ping) = self.body.strip_prefix(PING) {
            // Two bytes of time-to-live, then up to 16 bytes to echo.
            let context = ping.get(2..ping.len().min(18)).unwrap_or_default();
            Frame::write(COMMAND, &[b"\x04PONG", context].concat(), output);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Start,
    Greeting,
    Ready,
    Open,
}

/// One end of a ZeroMQ connection.
#[derive(Debug)]
pub struct Zmtp {
    stage: Stage,
    ready: &'static [u8],
    /// The frames ahead of the next body.
    route: Vec<u8>,
    limit: usize,
}

impl Zmtp {
    /// For messages of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { stage: Stage::Start, ready: SERVER_READY, route: Vec::new(), limit }
    }

    /// The client's end, which greets first.
    pub fn dial(limit: usize, output: &mut Vec<u8>) -> Self {
        output.extend(GREETING);
        Self { stage: Stage::Greeting, ready: CLIENT_READY, ..Self::new(limit) }
    }

    fn greet(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Step, Malformed> {
        if self.stage == Stage::Start {
            // The client stalls after ten bytes until it has ours.
            output.extend(GREETING);
            self.stage = Stage::Greeting;
        }
        if input.get(9).is_some_and(|end| end & 1 == 0) || input.get(10).is_some_and(|&v| v < 3) {
            return Err(Malformed("the peer does not speak ZMTP 3"));
        }
        let Some(greeting) = input.get(..GREETING.len()) else {
            return Ok(Step::Incomplete);
        };
        if greeting[MECHANISM] != GREETING[MECHANISM] {
            return Err(Malformed("the ZeroMQ mechanism is not NULL"));
        }
        // Not sooner: libzmq would read it before it has queued its own READY, and skip that.
        Frame::write(COMMAND, self.ready, output);
        self.stage = Stage::Ready;
        Ok(Step::Used(GREETING.len()))
    }
}

impl Framing for Zmtp {
    fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Step, Malformed> {
        if matches!(self.stage, Stage::Start | Stage::Greeting) {
            return self.greet(input, output);
        }
        let Some(frame) = Frame::read(input, self.limit)? else {
            return Ok(Step::Incomplete);
        };
        if self.stage == Stage::Ready {
            if frame.flags != COMMAND || !frame.body.starts_with(READY) {
                return Err(Malformed("the ZeroMQ peer sent no READY"));
            }
            self.stage = Stage::Open;
        } else if frame.flags & COMMAND != 0 {
            frame.answer_command(output);
        } else if frame.flags & MORE != 0 {
            if self.route.len() + frame.size > MAX_ROUTE_BYTES {
                return Err(Malformed("the ZeroMQ routing frames are larger than 1 KiB"));
            }
            // In the short form if it fits, so that routes can be compared.
            Frame::write(frame.flags, frame.body, &mut self.route);
        } else {
            let route = std::mem::take(&mut self.route);
            return Ok(Step::Message(frame.size, Message { route, body: frame.body.into() }));
        }
        Ok(Step::Used(frame.size))
    }

    fn preface(&self, route: &[u8], length: usize, output: &mut Vec<u8>) {
        output.extend_from_slice(route);
        Frame::write_header(0, length, output);
    }

    fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    fn held(&self) -> usize {
        self.route.len()
    }
}
