//! Cold starts, and the scripted master's side of them.

use std::time::Duration;

use saltgate_proto::crypto::{Backend, Hash, KeyString};
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::value::Value;

use super::master::{Act, Flaw, MASTER, Seen};
use super::{ONE_MINION, cached_master, run_pass};
use crate::failure::Kind;
use crate::fleet::tests::FLEET;
use crate::minion::pillar::PillarReply;
use crate::plan::Plan;
use crate::tally::Tally;

const COLD: Plan = Plan { fetches_pillar: true, ..ONE_MINION };
const DAY: u64 = 86_400;

pub fn session() -> KeyString {
    KeyString::new(&[8; 56])
}

/// The nonce of the first minion's request for pillar, or nothing for a sign-in.
pub fn nonce_in(envelope: &[u8]) -> Option<Vec<u8>> {
    let envelope = Value::parse(envelope).unwrap().map().unwrap().unwrap();
    let load = session().open(envelope.bytes("load")?).unwrap();
    let load = Value::parse(&load).unwrap().map().unwrap().unwrap();
    assert_eq!(load.bytes("cmd").unwrap(), b"_pillar");
    let minion = FLEET.private_key(0).unwrap().public().clone().ready(Backend::default()).unwrap();
    assert!(minion.verifies_x931(b"salt", load.bytes("tok").unwrap()));
    let grains = load.get("grains").unwrap().map().unwrap().unwrap();
    assert_eq!(grains.bytes("id"), envelope.bytes("id"));
    load.bytes("nonce").map(Vec::from)
}

/// Larger than any sign-in reply may be.
pub fn reply(nonce: &[u8], flaw: Option<Flaw>) -> Vec<u8> {
    let minion = FLEET.private_key(0).unwrap().public().clone().ready(Backend::default()).unwrap();
    let secret = KeyString::new(&[9; 56]);
    let key = minion.encrypt(Hash::Sha1, secret.expose(), &mut rand::rng()).unwrap();
    let unless_wrong =
        |name, right| if flaw == Some(Flaw::Wrong(name)) { &b"x"[..] } else { right };
    let mut data = Packer::new(Dialect::Raw);
    data.map(3).text("key").binary(unless_wrong("key", &key));
    data.text("nonce").text(unless_wrong("nonce", nonce));
    let data = data.text("pillar").map(1).text("motd").text([b'a'; 70_000]).finish();
    let mut signature = MASTER.sign(Hash::Sha1, &data).unwrap();
    signature[9] ^= u8::from(flaw == Some(Flaw::Signature));
    let mut signed = Packer::new(Dialect::Raw);
    signed.map(2).text("data").binary(&data).text("sig").binary(&signature);
    let mut sealed = secret.seal(&signed.finish()).unwrap();
    sealed[20] ^= u8::from(flaw == Some(Flaw::Garbled("pillar")));
    Packer::new(Dialect::Raw)
        .map(2)
        .text("key")
        .binary(&key)
        .text("pillar")
        .binary(&sealed)
        .finish()
}

/// Gives the tallies of sign-ins and of pillars, and the requests.
async fn cold_start(plan: Plan, script: &[Act]) -> (Tally, Tally, Vec<Seen>) {
    // A paused clock jumps to the next timer while a thread does RSA. This keeps that one near.
    let ticker = tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            std::thread::sleep(Duration::from_micros(200));
        }
    });
    let pass = run_pass(plan, script, DAY).await;
    ticker.abort();
    let (sign_ins, pillars) = (pass.tally.lock().clone(), pass.pillars.lock().clone());
    (sign_ins, pillars, pass.stage.dialer.seen())
}

/// The seconds from the request before.
fn gap(seen: &[Seen], request: usize) -> u64 {
    (seen[request].at - seen[request - 1].at).as_secs()
}

#[test]
fn each_flaw_in_a_pillar_is_named() {
    let (own, master) = (FLEET.private_key(0).unwrap(), cached_master());
    for (flaw, expected) in [
        (None, None),
        (Some(Flaw::Garbled("pillar")), Some(Kind::BadSecret)),
        (Some(Flaw::Signature), Some(Kind::BadSignature)),
        (Some(Flaw::Wrong("key")), Some(Kind::BadSignature)),
        (Some(Flaw::Wrong("nonce")), Some(Kind::BadNonce)),
    ] {
        let bytes = reply(b"n", flaw);
        let read = PillarReply::read(&bytes).unwrap();
        let key = own.decrypt(Hash::Sha1, read.key).unwrap();
        let verdict = read.verify(Some(&key), &master, "n", Hash::Sha1);
        assert_eq!(verdict.err().map(|failure| failure.kind), expected, "{flaw:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn pillar_is_sent_three_times_a_minute_apart_and_then_the_minion_starts_over() {
    let script = [Act::Accept, Act::Silence, Act::Silence, Act::Silence];
    let (sign_ins, pillars, seen) = cold_start(COLD, &script).await;
    assert_eq!(seen.iter().map(|it| it.connection).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
    assert_eq!([2, 3, 4].map(|request| gap(&seen, request)), [60, 60, 70]);
    assert!(seen[1].nonce == seen[3].nonce && seen[1].nonce != seen[5].nonce);
    assert_eq!((sign_ins.successes.len(), sign_ins.requests, sign_ins.failures.len()), (1, 2, 0));
    assert_eq!((pillars.successes.len(), pillars.requests, pillars.retries), (1, 4, 3));
}

#[tokio::test(start_paused = true)]
async fn bad_load_brings_one_sign_in_at_once_and_the_next_after_a_pause() {
    let script = [Act::Accept, Act::BadLoad, Act::Accept, Act::BadLoad];
    let (_, pillars, seen) = cold_start(COLD, &script).await;
    assert_eq!([2, 4].map(|request| gap(&seen, request)), [0, 10]);
    assert!(!seen[2].token.is_empty());
    assert_eq!((pillars.successes.len(), pillars.failures_of(Kind::Declined)), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_minion_in_the_sample_does_not_count_a_forged_pillar() {
    let script = [Act::Accept, Act::Spoil(Flaw::Signature)];
    let (_, pillars, _) = cold_start(Plan { verify: 1.0, ..COLD }, &script).await;
    assert_eq!((pillars.requests, pillars.failures_of(Kind::BadSignature)), (2, 1));
    assert_eq!((pillars.successes.len(), pillars.verified), (1, 1));
}
