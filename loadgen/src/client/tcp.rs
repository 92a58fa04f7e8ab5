//! Salt's TCP transport: `{head, body}` maps, matched up by the `mid` in the head.

use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::scan::Scanner;
use saltgate_proto::wire::value::Value;

use super::{Codec, Step};

#[derive(Default)]
pub struct Tcp {
    scanner: Scanner,
    /// Of the latest request. Replies to earlier ones are dropped.
    mid: String,
}

impl Codec for Tcp {
    fn is_open(&self) -> bool {
        true
    }

    fn request(&mut self, envelope: &[u8], output: &mut Vec<u8>) {
        let hex = format!("{:032x}", rand::random::<u128>());
        self.mid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        let mut frame = Packer::new(Dialect::Typed);
        frame.map(2).text("head").map(1).text("mid").text(&self.mid);
        output.extend(frame.text("body").raw(envelope).finish());
    }

    fn step(
        &mut self,
        input: &[u8],
        limit: usize,
        _output: &mut Vec<u8>,
    ) -> Result<Step, Malformed> {
        const NOT_A_FRAME: Malformed = Malformed("not a map of head and body");
        let Some(size) = self.scanner.scan(input, limit)? else {
            return Ok(Step::Incomplete);
        };
        let frame = Value::parse(&input[..size])?.map()?.ok_or(NOT_A_FRAME)?;
        let (head, body) = frame.get("head").zip(frame.get("body")).ok_or(NOT_A_FRAME)?;
        let awaited = head.map()?.ok_or(NOT_A_FRAME)?.bytes("mid") == Some(self.mid.as_bytes());
        Ok(if awaited { Step::Reply(size, body.raw().into()) } else { Step::Used(size) })
    }
}
