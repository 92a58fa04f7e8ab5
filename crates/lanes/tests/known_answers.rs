//! Each kernel that the processor has, against crypto-bigint. `tests/bin/emulate-avx512` runs this
//! in a slow emulator, so it searches for no primes and leaves private powers to the kernels.

use crypto_bigint::modular::{BoxedMontyForm, BoxedMontyParams};
use crypto_bigint::{BoxedUint, ConcatenatingMul, NonZero, Odd};
use saltgate_lanes::{Bytes, Kernel, PrivateParts};

const EXPONENT: u32 = 65537;
/// The most that any kernel has.
const LANES: usize = 8;
/// For each size of modulus, the least last two bytes that make each lane's pattern a prime.
const ENDINGS: [(usize, [u16; LANES]); 3] = [
    (2048, [871, 545, 57, 299, 1453, 1093, 81, 71]),
    (3072, [3197, 2729, 1491, 609, 111, 1559, 59, 3723]),
    (4096, [1767, 2235, 1281, 1103, 13, 2671, 645, 779]),
];

/// Bytes that look random, and never change.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let mut state = seed as u64;
    let next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state.to_be_bytes()[0]
    };
    std::iter::repeat_with(next).take(length).collect()
}

/// Its top two bits are set, so that a product of two has all of `bits`.
fn prime(bits: usize, lane: usize, ending: u16) -> BoxedUint {
    let mut bytes = pattern(bits + lane, bits / 16 - 2);
    bytes[0] |= 0xc0;
    bytes.extend(ending.to_be_bytes());
    BoxedUint::from_be_slice_vartime(&bytes)
}

/// A number, and its public power according to crypto-bigint.
struct Answer {
    root: Box<[u8]>,
    power: Box<[u8]>,
}

impl Answer {
    fn new(modulus: &[u8], seed: usize) -> Self {
        let mut root = pattern(seed, modulus.len());
        root[0] &= 0x7f;
        let modulus = Odd::new(BoxedUint::from_be_slice_vartime(modulus)).expect("odd");
        let params = BoxedMontyParams::new_vartime(modulus);
        let base = BoxedMontyForm::new(BoxedUint::from_be_slice_vartime(&root), &params);
        let power = base.pow_bounded_exp(&EXPONENT.into(), EXPONENT.ilog2() + 1);
        Self { root: root.into(), power: power.retrieve().to_be_bytes() }
    }
}

struct Key {
    modulus: Box<[u8]>,
    primes: [Box<[u8]>; 2],
    exponents: [Box<[u8]>; 2],
    coefficient: Box<[u8]>,
    answer: Answer,
}

impl Key {
    fn new(p: &BoxedUint, q: &BoxedUint, seed: usize) -> Self {
        let inverse = |value: &BoxedUint, modulus: BoxedUint| {
            let inverse = value.invert_mod(&NonZero::new(modulus).expect("not zero"));
            inverse.expect("coprime").to_be_bytes_trimmed_vartime()
        };
        let one = BoxedUint::one_with_precision(p.bits_precision());
        let exponent = one.wrapping_mul(BoxedUint::from(EXPONENT));
        let modulus = p.concatenating_mul(q).to_be_bytes();
        Self {
            primes: [p, q].map(BoxedUint::to_be_bytes),
            exponents: [p, q].map(|prime| inverse(&exponent, prime.wrapping_sub(&one))),
            coefficient: inverse(q, p.clone()),
            answer: Answer::new(&modulus, seed),
            modulus,
        }
    }

    fn parts(&self) -> PrivateParts<'_> {
        PrivateParts {
            modulus: &self.modulus,
            exponent: EXPONENT,
            primes: [&self.primes[0], &self.primes[1]],
            exponents: [&self.exponents[0], &self.exponents[1]],
            coefficient: &self.coefficient,
        }
    }
}

#[track_caller]
fn compare<'a>(outputs: &[Bytes], expected: impl Iterator<Item = &'a [u8]>) {
    let expected: Vec<_> = expected.collect();
    assert_eq!(outputs.len(), expected.len());
    for (at, (output, expected)) in outputs.iter().zip(expected).enumerate() {
        assert_eq!(hex(output), hex(expected), "result {at} is wrong");
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A full pass and a partly filled one, with one key.
fn check_private(kernel: Kernel, key: &Key, answers: &[Answer]) {
    let answers = &answers[..=kernel.lanes() / 2];
    let key = kernel.private_key(&key.parts()).expect("a valid key");
    let inputs: Vec<_> = answers.iter().map(|answer| &*answer.power).collect();
    let outputs: Result<Vec<_>, _> = key.apply(&inputs).into_iter().collect();
    compare(&outputs.expect("no fault"), answers.iter().map(|answer| &*answer.root));
}

/// One pass, with another key in each pair of lanes.
fn check_unguarded(kernel: Kernel, keys: &[Key]) {
    let keys = &keys[..kernel.lanes() / 2];
    let parts: Vec<_> = keys.iter().map(Key::parts).collect();
    let jobs: Vec<_> = parts.iter().zip(keys.iter().map(|key| &*key.answer.power)).collect();
    compare(&kernel.private_unguarded(&jobs), keys.iter().map(|key| &*key.answer.root));
}

/// Full passes and a partly filled one, with another modulus in each lane.
fn check_public(kernel: Kernel, cases: &[(Vec<u8>, Answer)]) {
    let key = |modulus| kernel.public_key(modulus, EXPONENT).expect("a valid key");
    let keys: Vec<_> = cases.iter().map(|(modulus, _)| key(modulus)).collect();
    let jobs: Vec<_> = keys.iter().zip(cases.iter().map(|(_, answer)| &*answer.root)).collect();
    compare(&kernel.public(&jobs), cases.iter().map(|(_, answer)| &*answer.power));
}

/// A public operation needs no real key. Any odd modulus will do.
fn public_case(bits: usize, seed: usize) -> (Vec<u8>, Answer) {
    let mut modulus = pattern(bits - seed, bits / 8);
    modulus[0] |= 0x80;
    modulus[bits / 8 - 1] |= 1;
    let answer = Answer::new(&modulus, seed);
    (modulus, answer)
}

/// `SALTGATE_TEST_KERNELS`, such as `avx512,avx2`, demands just these kernels, in this order.
fn kernels() -> Vec<(&'static str, Kernel)> {
    let all = [("ifma", Kernel::ifma()), ("avx512", Kernel::avx512()), ("avx2", Kernel::avx2())];
    let found: Vec<_> = all.into_iter().filter_map(|(name, each)| Some((name, each?))).collect();
    let names = found.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(",");
    println!("kernels found: [{names}]");
    if let Ok(demanded) = std::env::var("SALTGATE_TEST_KERNELS") {
        assert!(names == demanded, "the processor has [{names}], but must have [{demanded}]");
    }
    found
}

#[test]
fn every_kernel_agrees_with_crypto_bigint() {
    let kernels = kernels();
    for (bits, endings) in ENDINGS {
        let prime = |lane: usize| prime(bits, lane, endings[lane]);
        let keys: Vec<_> =
            (0..LANES).step_by(2).map(|at| Key::new(&prime(at), &prime(at + 1), at)).collect();
        let answers: Vec<_> =
            (0..=LANES / 2).map(|seed| Answer::new(&keys[0].modulus, seed)).collect();
        let cases: Vec<_> = (0..=LANES).map(|seed| public_case(bits, seed)).collect();
        for &(name, kernel) in &kernels {
            println!("running {name} at {bits} bits");
            check_public(kernel, &cases);
            check_private(kernel, &keys[0], &answers);
            check_unguarded(kernel, &keys);
        }
    }
}
