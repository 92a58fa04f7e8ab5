//! The three framings, on streams that we make and on those that real minions sent.

use rand::RngExt;
use rand::rngs::StdRng;
use rmpv::Value;
use saltgate_proto::wire::TOO_LARGE;

use super::checks::framing::{LIMIT, check, check_replies};
use super::checks::request::{Reading, second_opinion};
use super::generate::{assert_mixed, bytes, captured_streams, damaged, for_seeds, pick, value};
use crate::support::pack;

/// Wraps bodies in a whole stream, with the optional frames that the transport allows.
type Encoder = fn(&mut StdRng, &[Vec<u8>]) -> Vec<u8>;
const ENCODERS: [Encoder; 3] = [zeromq, tcp, websocket];

fn zeromq(rng: &mut StdRng, bodies: &[Vec<u8>]) -> Vec<u8> {
    let frame = |rng: &mut StdRng, flags: u8, body: &[u8]| match u8::try_from(body.len()) {
        Ok(short) if rng.random() => [&[flags, short], body].concat(),
        _ => [&[flags | 2][..], &(body.len() as u64).to_be_bytes(), body].concat(),
    };
    let mut stream = b"\xff\0\0\0\0\0\0\0\x2a\x7f\x03\x00NULL".to_vec();
    stream.resize(64, 0);
    stream.extend(frame(rng, 4, b"\x05READY\x0bSocket-Type\0\0\0\x03REQ"));
    for body in bodies {
        for _ in 0..rng.random_range(0..4) {
            let (flags, start) = pick(rng, &[(4, &b"\x04PING"[..]), (1, b"")]);
            let content = [start, &bytes(rng, 20)].concat();
            stream.extend(frame(rng, flags, &content));
        }
        stream.extend(frame(rng, 0, body));
    }
    stream
}

fn tcp(rng: &mut StdRng, bodies: &[Vec<u8>]) -> Vec<u8> {
    let frame = |body: &Vec<u8>| {
        let mut entries = [[b"\xa4head", &pack(&value(rng, 0))[..]], [b"\xa4body", body]]
            .map(|entry| entry.concat());
        entries.rotate_left(rng.random_range(0..2));
        [vec![0x82], entries.concat()].concat()
    };
    bodies.iter().flat_map(frame).collect()
}

fn websocket(rng: &mut StdRng, bodies: &[Vec<u8>]) -> Vec<u8> {
    let frame = |rng: &mut StdRng, first: u8, payload: &[u8]| {
        let length = match u16::try_from(payload.len()).unwrap().to_be_bytes() {
            [0, short @ ..126] => vec![0x80 | short],
            [high, low] => vec![0xfe, high, low],
        };
        let mask: [u8; 4] = rng.random();
        let masked = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
        [vec![first], length, mask.into(), masked.collect()].concat()
    };
    let mut stream =
        b"GET /ws HTTP/1.1\r\nupgrade: WebSocket\r\nSec-WebSocket-Key: a2V5\r\n\r\n".to_vec();
    for body in bodies {
        let (mut rest, mut opcode) = (&body[..], 2);
        while rng.random() {
            let fragment = rest.split_off(..rng.random_range(0..=rest.len())).unwrap();
            stream.extend(frame(rng, std::mem::take(&mut opcode), fragment));
            let (ping_or_pong, payload) = (pick(rng, &[0x89, 0x8a]), bytes(rng, 125));
            stream.extend(frame(rng, ping_or_pong, &payload));
        }
        stream.extend(frame(rng, 0x80 | opcode, rest));
    }
    stream
}

#[test]
fn every_request_comes_out_as_it_went_in() {
    for_seeds(300, |rng| {
        let bodies: Vec<_> = (0..3).map(|_| pack(&bytes(rng, 400).into())).collect();
        let transcript = check(&pick(rng, &ENCODERS)(rng, &bodies));
        assert_eq!(transcript.ending, None);
        assert_eq!(transcript.messages.into_iter().map(|m| m.body).collect::<Vec<_>>(), bodies);
    });
}

#[test]
fn every_reply_comes_out_at_the_relays_end_and_damage_is_met_the_same_way() {
    assert_mixed(&for_seeds(600, |rng| {
        let bodies: Vec<_> = (0..2).map(|_| pack(&bytes(rng, 30).into())).collect();
        let served = check(&pick(rng, &ENCODERS)(rng, &bodies));
        let heard = check_replies(&served.output);
        assert_eq!((heard.messages, heard.ending), (served.messages, None));
        check_replies(&damaged(rng, &served.output)).ending.is_some()
    }));
}

#[test]
fn a_message_past_the_limit_is_refused_before_its_end() {
    for_seeds(30, |rng| {
        let body = pack(&Value::Binary(vec![0; LIMIT + 100]));
        let transcript = check(&pick(rng, &ENCODERS)(rng, &[body]));
        assert_eq!((transcript.messages, transcript.ending), (vec![], Some(Err(TOO_LARGE))));
    });
}

#[test]
fn each_captured_stream_holds_one_sign_in_however_it_is_cut() {
    for (name, stream) in captured_streams() {
        let transcript = check(&stream);
        assert_eq!((transcript.messages.len(), transcript.ending), (1, None), "{name}");
        let reading = second_opinion(&transcript.messages[0].body);
        assert!(matches!(reading, Some(Reading::SignIn(fields)) if fields.id == b"web1"), "{name}");
    }
}

#[test]
fn a_damaged_stream_ends_the_same_way_however_it_is_cut() {
    let captured = captured_streams();
    assert_mixed(&for_seeds(1500, |rng| {
        let stream = match rng.random_ratio(1, 4) {
            true => pick(rng, &captured).1,
            false => pick(rng, &ENCODERS)(rng, &[vec![0xc0], vec![0xa1, b'a']]),
        };
        check(&damaged(rng, &stream)).ending.is_some()
    }));
}
