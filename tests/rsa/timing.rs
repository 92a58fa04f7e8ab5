//! Timing leaks, sought as dudect does: two classes of input in random order, and Welch's t.
//!
//! Each test also runs a variant that leaks on purpose, which must be caught.

use std::hint::black_box;
use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use rsa::BoxedUint;
use rsa::traits::PrivateKeyParts;
use saltgate_lanes::Kernel;
use saltgate_proto::crypto::{Hash, oaep};

use crate::keys::{Filling, Key, native_backends};

const THRESHOLD: f64 = 4.5;
const RSA_SAMPLES: usize = 20_000;
const OAEP_SAMPLES: usize = 400_000;

/// The largest |t| over all samples and over the faster ones, which interrupts have spared.
fn largest_t<Input>(
    samples: usize,
    mut input: impl FnMut(bool, &mut StdRng) -> Input,
    mut time: impl FnMut(&Input) -> f64,
) -> f64 {
    let rng = &mut StdRng::seed_from_u64(1);
    // Made beforehand, so that making them leaves no trace in the caches and predictors.
    let classes: Vec<bool> = (0..samples).map(|_| rng.random()).collect();
    let inputs: Vec<_> = classes.iter().map(|&class| input(class, rng)).collect();
    let mut times: Vec<_> = inputs.iter().map(&mut time).zip(classes).collect();
    times.sort_by(|a, b| a.0.total_cmp(&b.0));
    let t = |percent: usize| {
        let [(mean_a, error_a), (mean_b, error_b)] = [false, true].map(|class| {
            let kept = times[..samples * percent / 100].iter().filter(|time| time.1 == class);
            let kept: Vec<_> = kept.map(|time| time.0).collect();
            let count = kept.len() as f64;
            let mean = kept.iter().sum::<f64>() / count;
            (mean, kept.iter().map(|time| (time - mean).powi(2)).sum::<f64>() / count / count)
        });
        (mean_a - mean_b).abs() / (error_a + error_b).sqrt()
    };
    [10, 25, 50, 75, 90, 99, 100].map(t).into_iter().fold(0.0, f64::max)
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    let _result = black_box(work());
    start.elapsed().as_secs_f64()
}

#[track_caller]
fn judge(what: &str, t: impl Fn(bool) -> f64) {
    let (real, leaky) = (t(false), t(true));
    println!("{what}: |t| = {real:.1}, and {leaky:.1} with a leak");
    assert!(leaky > THRESHOLD, "{what}: the machine is too noisy to show a leak");
    assert!(real < THRESHOLD, "{what} leaks");
}

fn judge_each_backend(what: &str, t: impl Fn(Kernel, bool) -> f64) {
    assert!(native_backends().next().is_some(), "this processor has no vector back end to time");
    for backend in native_backends() {
        let kernel = backend.kernel().unwrap();
        judge(&format!("{} {what}", backend.name()), |leaks| t(kernel, leaks));
    }
}

/// What skipping zeros would give away: a multiplication of prime size for each other byte.
fn leak(secret: &[u8], factor: &BoxedUint) {
    for _ in secret.iter().filter(|&&byte| byte != 0) {
        black_box(factor.wrapping_mul(black_box(factor)));
    }
}

#[test]
#[ignore = "slow"]
fn the_private_operation_takes_as_long_whatever_its_input() {
    let key = Key::new([128, 128], Filling::Random);
    // Zero is the one input that blinding cannot change.
    let input = |is_zero: bool, rng: &mut StdRng| {
        let mut input = key.random_input(rng);
        input.iter_mut().for_each(|byte| *byte *= u8::from(!is_zero));
        input
    };
    judge_each_backend("by input", |kernel, leaks| {
        let ours = key.load_bare(kernel, None);
        largest_t(RSA_SAMPLES, input, |input| {
            seconds(|| {
                leak(&input[..usize::from(leaks) * 128], &key.0.primes()[0]);
                ours.apply(&[input])
            })
        })
    });
}

#[test]
#[ignore = "slow"]
fn the_private_operation_takes_as_long_whatever_its_exponent() {
    let key = Key::new([128, 128], Filling::Random);
    // Zero reads one entry of the table throughout. Neither class passes the check of the result.
    let exponent = |is_zero: bool, rng: &mut StdRng| {
        let mut exponent = [0; 128];
        rng.fill_bytes(&mut exponent[..usize::from(!is_zero) * 128]);
        exponent
    };
    judge_each_backend("by exponent", |kernel, leaks| {
        largest_t(RSA_SAMPLES, exponent, |exponent| {
            let ours = key.load_bare(kernel, Some(exponent));
            seconds(|| {
                leak(&exponent[..usize::from(leaks) * 128], &key.0.primes()[0]);
                ours.apply(&[&[1; 256]])
            })
        })
    });
}

/// Times blocks that `spoil` has changed against blocks that `other` has.
fn time_oaep(what: &str, spoil: fn(&mut [u8]), other: fn(&mut [u8])) {
    let block = |class, rng: &mut StdRng| {
        let block = oaep::encode(Hash::Sha1, &rng.random::<[u8; 76]>(), 256, rng).unwrap();
        let mut block = <[u8; 256]>::try_from(&block[..]).unwrap();
        (if class { spoil } else { other })(&mut block);
        block
    };
    judge(what, |leaks| {
        // Chosen out here, so that the real variant has no branch on the first byte at all.
        let decode: fn(&mut [u8]) -> bool = match leaks {
            false => |block| oaep::decode(Hash::Sha1, block).is_some(),
            // Manger's oracle: an early end if the first byte is wrong.
            true => |block| block[0] == 0 && oaep::decode(Hash::Sha1, block).is_some(),
        };
        largest_t(OAEP_SAMPLES, block, |block| {
            let (mut block, decode) = black_box((*block, decode));
            seconds(|| decode(&mut block))
        })
    });
}

#[test]
#[ignore = "slow"]
fn oaep_takes_as_long_whatever_the_padding() {
    time_oaep("OAEP, a wrong first byte against none", |block| block[0] = 1, |_| {});
    time_oaep(
        "OAEP, a wrong first byte against a wrong rest",
        |block| block[0] = 1,
        |block| block[9] ^= 1,
    );
}
