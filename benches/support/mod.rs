//! Timing and sample data for the benchmarks.

#![allow(dead_code, reason = "each benchmark uses a part of this")]

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use saltgate_proto::crypto::{Backend, Hash, PrivateKey, PublicKey};
use saltgate_proto::wire::pack::{Dialect, Packer};

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(100);

/// Microseconds for one call: the median of several rounds, which shrugs off a noisy neighbour.
pub fn microseconds<T>(mut call: impl FnMut() -> T) -> f64 {
    median((0..ROUNDS).map(|_| {
        let (start, mut calls) = (Instant::now(), 0);
        // Calls come in growing groups, so that reading the clock costs next to nothing.
        while start.elapsed() < ROUND {
            let group = calls / 8 + 1;
            (0..group).for_each(|_| drop(black_box(call())));
            calls += group;
        }
        start.elapsed().as_secs_f64() * 1e6 / f64::from(calls)
    }))
}

/// The mean microseconds of each call. They take turns, so that a noisy neighbour slows all alike.
pub fn in_turns<const N: usize>(rounds: usize, calls: [impl Fn(); N]) -> [f64; N] {
    let mut totals = [Duration::ZERO; N];
    for _ in 0..rounds {
        for (call, total) in calls.iter().zip(&mut totals) {
            let start = Instant::now();
            call();
            *total += start.elapsed();
        }
    }
    totals.map(|total| total.as_secs_f64() * 1e6 / rounds as f64)
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn row(name: &str, microseconds: f64) {
    println!("{name:<48}{microseconds:>10.2} µs");
}

pub fn new_key(bits: usize) -> Result<PrivateKey> {
    Ok(PrivateKey::from_pem(&PrivateKey::generate_pem(bits, None)?, None, Backend::default())?)
}

/// A current minion's sign-in, with a token for `master`.
pub fn request(id: &str, minion: &PublicKey, master: &PublicKey) -> Result<Vec<u8>> {
    let token =
        master.ready(Backend::default())?.encrypt(Hash::Sha1, &[b't'; 76], &mut rand::rng())?;
    let mut out = Packer::new(Dialect::Raw);
    out.map(3).text("enc").text("clear").text("version").uint(3).text("load").map(7);
    out.text("cmd").text("_auth").text("id").text(id);
    out.text("nonce").text(format!("{:032x}", rand::random::<u128>()));
    out.text("enc_algo").text("OAEP-SHA1").text("sig_algo").text("PKCS1v15-SHA1");
    out.text("token").binary(&token).text("pub").text(minion.to_pem()?.trim_end());
    Ok(out.finish())
}
