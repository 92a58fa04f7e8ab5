//! The three framings, however their input is cut up.

use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::framing::{Framing, Message, Step, Transport};

/// Small, so that short inputs reach it. A real sign-in still fits.
pub const LIMIT: usize = 2000;
/// What a connection may hold besides one message: routing frames and a frame's header.
const OVERHEAD: usize = 1024 + 14;
/// What it may hold before it is open: a WebSocket upgrade.
const OPENING: usize = 8 * 1024;

/// All that came of a stream.
#[derive(Debug, Default, PartialEq)]
pub struct Transcript {
    pub messages: Vec<Message>,
    pub output: Vec<u8>,
    /// A goodbye or a fault, unless the connection is still open.
    pub ending: Option<Result<(), Malformed>>,
}

/// Cutting the stream up changes nothing, and no limit is passed. Gives what came of it.
pub fn check(stream: &[u8]) -> Transcript {
    let transport = stream.first().copied().and_then(Transport::detect);
    transport.map(|transport| compare(stream, || transport.framing(LIMIT))).unwrap_or_default()
}

/// The same for what a server sends, at the relay's end.
pub fn check_replies(stream: &[u8]) -> Transcript {
    let transport = match stream.first() {
        Some(b'H') => Transport::WebSocket,
        Some(0xff) => Transport::ZeroMq,
        _ => Transport::Tcp,
    };
    compare(stream, || transport.dial(LIMIT, &mut Vec::new()))
}

fn compare(stream: &[u8], end: impl Fn() -> Box<dyn Framing>) -> Transcript {
    let whole = follow(end(), stream, || stream.len());
    assert_eq!(follow(end(), stream, || 1), whole, "byte by byte");
    let mut sizes = stream.iter().rev().cycle().map(|&byte| 1 + usize::from(byte % 32));
    assert_eq!(follow(end(), stream, || sizes.next().unwrap()), whole, "in uneven pieces");
    whole
}

/// Feeds a framing as a connection does, and sends each request back as its reply.
fn follow(
    mut framing: Box<dyn Framing>,
    mut stream: &[u8],
    mut piece_size: impl FnMut() -> usize,
) -> Transcript {
    let (mut transcript, mut arrived) = (Transcript::default(), 0);
    while arrived < stream.len() {
        arrived = stream.len().min(arrived + piece_size());
        while arrived > 0 {
            let used = match framing.step(&stream[..arrived], &mut transcript.output) {
                Ok(Step::Incomplete) => break,
                Ok(Step::Used(used)) => used,
                Ok(Step::Message(used, message)) => {
                    assert!(framing.is_open(), "a request ahead of the opening exchange");
                    assert!(message.body.len() <= LIMIT && message.route.len() <= OVERHEAD);
                    framing.reply(&message.route, &message.body, &mut transcript.output);
                    transcript.messages.push(message);
                    used
                }
                end => return Transcript { ending: Some(end.map(drop)), ..transcript },
            };
            assert!((1..=arrived).contains(&used), "a step must use some of what it was given");
            (stream, arrived) = (&stream[used..], arrived - used);
        }
        let bound = if framing.is_open() { LIMIT + OVERHEAD } else { OPENING };
        assert!(arrived + framing.held() <= bound, "it waits for more than its limit");
    }
    transcript
}
