//! A sign-in's RSA operations on each back end, in full batches, against AWS-LC.

mod support;

use std::hint::black_box;

use saltgate_proto::crypto::{Backend, Hash, Plaintext, PrivateJob, PrivateKey};

use support::{in_turns, microseconds};

/// It fills every back end's vectors.
const BATCH: usize = 8;
/// Enough for each back end to replace its blinding factors several times.
const ROUNDS: usize = 64;

fn main() -> anyhow::Result<()> {
    println!(
        "µs for a private operation, blinded and checked, and for a minion's three public ones"
    );
    println!("bits  back end      private  AWS-LC ÷  of bound    public  AWS-LC ÷");
    let backends = Backend::ALL.into_iter().filter(|each| each.is_available());
    for bits in [2048, 3072, 4096] {
        let pem = PrivateKey::generate_pem(bits, None)?;
        let peer = PrivateKey::from_pem(&pem, None, Backend::AwsLc)?;
        for backend in backends.clone().filter(|&each| each != Backend::AwsLc) {
            let key = PrivateKey::from_pem(&pem, None, backend)?;
            let rounds =
                if backend == Backend::Portable { 4 } else { ROUNDS * (4096 / bits).pow(2) };
            let private = in_turns(rounds, [&key, &peer].map(|key| move || sign(key)));
            let public = in_turns(rounds, [&key, &peer].map(|key| move || encrypt(key)));
            let each = |total: f64| total / BATCH as f64;
            let bound = fewest_cycles(backend, bits).map(|cycles| cycles / megahertz());
            let share = bound
                .map_or("".into(), |bound| format!("{:.0}%", 100.0 * bound / each(private[0])));
            println!(
                "{bits}  {:<11}{:>10.0}{:>10.2}{share:>10}{:>10.0}{:>10.2}",
                backend.name(),
                each(private[0]),
                private[1] / private[0],
                each(public[0]),
                public[1] / public[0],
            );
            anyhow::ensure!(key.backend() == backend, "{} gave a wrong result", backend.name());
        }
    }
    Ok(())
}

fn sign(key: &PrivateKey) {
    black_box(key.do_all(&[PrivateJob::Sign(Hash::Sha1.into(), &[1; 76]); BATCH]));
}

fn encrypt(key: &PrivateKey) {
    let letter = |()| Plaintext { to: key.public(), hash: Hash::Sha1, messages: vec![&[1; 76]; 3] };
    black_box(Plaintext::encrypt_all(&[(); BATCH].map(letter), key.backend(), &mut rand::rng()));
}

/// The schoolbook products of the two exponentiations alone, at two vector multiplications a cycle.
fn fewest_cycles(backend: Backend, bits: usize) -> Option<f64> {
    let (limb_bits, digit_bits, instructions) = match backend {
        Backend::Avx512Ifma => (52, 4.0, 2.0),
        Backend::Avx512 | Backend::Avx2 => (29, 5.0, 1.0),
        _ => return None,
    };
    let limbs = (bits / 2).div_ceil(limb_bits) as f64;
    let (square, product) = (limbs * (limbs + 1.0) / 2.0 + limbs * limbs, 2.0 * limbs * limbs);
    let for_each_prime = (bits / 2) as f64 * (square + product / digit_bits) * instructions;
    Some(2.0 * for_each_prime / backend.batch_size() as f64 / 2.0)
}

/// The clock, from a chain of multiplications: each takes three cycles on any x86-64 with AVX2.
fn megahertz() -> f64 {
    const LINKS: u32 = 100_000;
    let chain = || (0..black_box(LINKS)).fold(black_box(3_u64), |x, _| x.wrapping_mul(x));
    f64::from(3 * LINKS) / microseconds(chain)
}
