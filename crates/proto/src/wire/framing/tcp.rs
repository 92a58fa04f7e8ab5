//! Salt's TCP transport: a stream of `{head, body}` maps with no length prefix.

use super::{Framing, Message, Step};
use crate::wire::Malformed;
use crate::wire::scan::Scanner;
use crate::wire::value::Value;

/// The largest `head`, which is kept until the reply. A minion's is 43 bytes.
const MAX_HEAD_BYTES: usize = 1024;

/// The server's end of a TCP connection.
#[derive(Debug)]
pub struct Tcp {
    scanner: Scanner,
    limit: usize,
}

impl Tcp {
    /// For messages of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { scanner: Scanner::for_envelope(), limit }
    }
}

impl Framing for Tcp {
    fn step(&mut self, input: &[u8], _output: &mut Vec<u8>) -> Result<Step, Malformed> {
        const NOT_A_FRAME: Malformed = Malformed("not a map of head and body");
        let Some(length) = self.scanner.scan(input, self.limit)? else {
            return Ok(Step::Incomplete);
        };
        self.scanner = Scanner::for_envelope();
        let frame = Value::parse(&input[..length])?.map()?.ok_or(NOT_A_FRAME)?;
        let (head, body) = frame.get("head").zip(frame.get("body")).ok_or(NOT_A_FRAME)?;
        if head.raw().len() > MAX_HEAD_BYTES {
            return Err(Malformed("the head is larger than 1 KiB"));
        }
        Ok(Step::Message(length, Message { route: head.raw().into(), body: body.raw().into() }))
    }

    fn preface(&self, head: &[u8], _length: usize, output: &mut Vec<u8>) {
        for part in [b"\x82\xa4head", head, b"\xa4body"] {
            output.extend_from_slice(part);
        }
    }

    fn is_open(&self) -> bool {
        true
    }
}
