//! Seeded inputs, and a loop that names the seed of the one that fails.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rmpv::Value;

/// Runs `case` once for each seed.
pub fn for_seeds<T>(count: u64, mut case: impl FnMut(&mut StdRng) -> T) -> Vec<T> {
    let run = |seed| {
        let result = catch_unwind(AssertUnwindSafe(|| case(&mut StdRng::seed_from_u64(seed))));
        result.unwrap_or_else(|_| panic!("seed {seed} fails"))
    };
    (0..count).map(run).collect()
}

/// Inputs that all fail, or all pass, would show little.
#[track_caller]
pub fn assert_mixed(results: &[bool]) {
    let (passed, all) = (results.iter().filter(|&&passed| passed).count(), results.len());
    assert!(passed.min(all - passed) >= all / 20, "{passed} of {all} is too one-sided");
}

pub fn pick<T: Clone>(rng: &mut StdRng, choices: &[T]) -> T {
    choices.choose(rng).unwrap().clone()
}

pub fn bytes(rng: &mut StdRng, longest: usize) -> Vec<u8> {
    (0..rng.random_range(0..=longest)).map(|_| rng.random()).collect()
}

/// Up to `most` of the pieces, joined.
pub fn text(rng: &mut StdRng, pieces: &[&str], most: usize) -> String {
    (0..rng.random_range(0..=most)).map(|_| pick(rng, pieces)).collect()
}

/// `input` after up to three slips: a bit, a byte, a gap, an insertion, a repeat or an early end.
pub fn damaged(rng: &mut StdRng, input: &[u8]) -> Vec<u8> {
    let mut output = input.to_vec();
    for _ in 0..rng.random_range(0..=3) {
        if output.is_empty() {
            break;
        }
        let at = rng.random_range(0..output.len());
        let end = output.len().min(at + rng.random_range(1..8));
        match rng.random_range(0..8) {
            0..3 => output[at] ^= 1 << rng.random_range(0..8),
            3 => output[at] = pick(rng, &[0, 1, b'\n', 0x7f, 0x80, 0xc1, 0xdf, 0xff]),
            4 => drop(output.drain(at..end)),
            5 => drop(output.splice(at..at, bytes(rng, 4))),
            6 => drop(output.splice(at..at, output[at..end].to_vec())),
            _ => output.truncate(at),
        }
    }
    output
}

/// A msgpack value of any type and width. Map keys often repeat.
pub fn value(rng: &mut StdRng, depth: u32) -> Value {
    let size = pick(rng, &[0, 1, 2, 4, 8, 16, 31, 32, 255, 256]);
    let count = if depth == 1 { pick(rng, &[0, 1, 3, 15, 16]) } else { rng.random_range(0..4) };
    let key = |rng: &mut StdRng| match rng.random_range(0..6) {
        0 => value(rng, 0),
        1 => text(rng, &["a", "b"], 2).into_bytes().into(),
        _ => text(rng, &["a", "b"], 6).into(),
    };
    match rng.random_range(0..if depth == 0 { 9 } else { 18 }) {
        0 => Value::Nil,
        1 => rng.random::<bool>().into(),
        2 => (rng.random::<u64>() >> rng.random_range(0..64)).into(),
        3 => (rng.random::<i64>() >> rng.random_range(0..64)).into(),
        4 => rng.random::<f32>().into(),
        5 => rng.random::<f64>().into(),
        6 => "x".repeat(size).into(),
        7 => bytes(rng, size).into(),
        8 => Value::Ext(rng.random(), vec![rng.random(); size]),
        9..12 => Value::Array((0..count).map(|_| value(rng, depth - 1)).collect()),
        _ => Value::Map((0..count).map(|_| (key(rng), value(rng, depth - 1))).collect()),
    }
}

/// What real minions sent, under each file's name.
pub fn captured_streams() -> Vec<(String, Vec<u8>)> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/wire"));
    let mut streams: Vec<_> = (folder.unwrap().map(Result::unwrap))
        .map(|file| (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap()))
        .filter(|(name, _)| name.ends_with(".bin"))
        .collect();
    assert!(!streams.is_empty());
    streams.sort();
    streams
}
