//! ZMTP 3, as a REQ socket speaks it.

use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::framing::zmtp::{COMMAND, Frame, GREETING, MORE};

use super::{Codec, Step};

/// libzmq sends this much of its greeting, and the rest once it has seen as much of the peer's.
const SIGNATURE_BYTES: usize = 10;
const READY: &[u8] = b"\x05READY\x0bSocket-Type\0\0\0\x03REQ\x08Identity\0\0\0\0";

/// Named for what the server is to send next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ZeroMq {
    #[default]
    Signature,
    Greeting,
    Ready,
    Delimiter,
    Body,
}

impl Codec for ZeroMq {
    fn open(&mut self, output: &mut Vec<u8>) {
        output.extend(&GREETING[..SIGNATURE_BYTES]);
    }

    fn is_open(&self) -> bool {
        matches!(self, Self::Delimiter | Self::Body)
    }

    fn request(&mut self, envelope: &[u8], output: &mut Vec<u8>) {
        Frame::write(MORE, &[], output);
        Frame::write(0, envelope, output);
    }

    fn step(
        &mut self,
        input: &[u8],
        limit: usize,
        output: &mut Vec<u8>,
    ) -> Result<Step, Malformed> {
        const REST: usize = GREETING.len() - SIGNATURE_BYTES;
        let (next, step) = match *self {
            Self::Signature if input.first().is_some_and(|&first| first != GREETING[0]) => {
                return Err(Malformed("not a ZeroMQ greeting"));
            }
            Self::Signature if input.len() >= SIGNATURE_BYTES => {
                output.extend(&GREETING[SIGNATURE_BYTES..]);
                (Self::Greeting, Step::Used(SIGNATURE_BYTES))
            }
            Self::Greeting if input.len() >= REST => {
                if input[0] < 3 || !input[2..].starts_with(b"NULL\0") {
                    return Err(Malformed("not ZMTP 3 with the NULL mechanism"));
                }
                Frame::write(COMMAND, READY, output);
                (Self::Ready, Step::Used(REST))
            }
            Self::Signature | Self::Greeting => return Ok(Step::Incomplete),
            stage => match Frame::read(input, limit)? {
                Some(frame) => stage.after(&frame, output)?,
                None => return Ok(Step::Incomplete),
            },
        };
        *self = next;
        Ok(step)
    }
}

impl ZeroMq {
    fn after(self, frame: &Frame<'_>, output: &mut Vec<u8>) -> Result<(Self, Step), Malformed> {
        let used = Step::Used(frame.size);
        match (self, frame.flags) {
            (Self::Ready, COMMAND) if frame.body.starts_with(b"\x05READY") => {
                Ok((Self::Delimiter, used))
            }
            (Self::Delimiter, COMMAND) => {
                frame.answer_command(output);
                Ok((self, used))
            }
            (Self::Delimiter, MORE) if frame.body.is_empty() => Ok((Self::Body, used)),
            (Self::Body, 0) => Ok((Self::Delimiter, Step::Reply(frame.size, frame.body.into()))),
            _ => Err(Malformed("a ZeroMQ frame is out of place")),
        }
    }
}
