//! The private exponentiation. Each takes two lanes: an even one modulo p, and the next modulo q.

use zeroize::Zeroizing;

use crate::lanes::Lanes;
use crate::number::Number;
use crate::ring::{Ring, blocks_for, power_of_two};
use crate::table::digits;
use crate::{Bytes, Kernel};

/// A valid key's numbers, big-endian, with no leading zeros.
pub struct PrivateParts<'a> {
    /// n.
    pub modulus: &'a [u8],
    /// e.
    pub exponent: u32,
    /// p and q.
    pub primes: [&'a [u8]; 2],
    /// d modulo p - 1 and q - 1.
    pub exponents: [&'a [u8]; 2],
    /// The inverse of q modulo p.
    pub coefficient: &'a [u8],
}

impl Kernel {
    /// `input^d mod n` for each job, with its own key. Nothing is blinded or checked, so this is only
    /// for keys that guard nothing, such as a load test's. No input may be longer than its modulus.
    pub fn private_unguarded(self, jobs: &[(&PrivateParts<'_>, &[u8])]) -> Vec<Bytes> {
        jobs.chunks(self.lanes() / 2).flat_map(|jobs| self.0.unguarded(jobs)).collect()
    }
}

/// Up to one job for each pair of lanes.
pub(crate) fn unguarded<L: Lanes, const R: usize>(
    jobs: &[(&PrivateParts<'_>, &[u8])],
) -> Vec<Bytes> {
    let job = |lane: usize| jobs[lane / 2 % jobs.len()];
    let primes = Primes::<L, R>::new(|lane| job(lane).0);
    let inputs = Number::from_bytes(2 * primes.blocks(), |lane| job(lane).1);
    let mut outputs = primes.power(&mut primes.ring(), &inputs);
    jobs.iter().enumerate().map(|(at, (key, _))| outputs.bytes(2 * at, key.modulus.len())).collect()
}

/// A key in each pair of lanes.
pub(crate) struct Primes<L: Lanes, const R: usize> {
    primes: Number<L, R>,
    digits: Zeroizing<Vec<L>>,
    /// `ρ`, `ρ²` and `ρ³`.
    pub powers: [Number<L, R>; 3],
    /// `ρ / q` modulo p, and zero modulo q.
    coefficient: Number<L, R>,
}

impl<L: Lanes, const R: usize> Primes<L, R> {
    /// `key` must give both lanes of a pair the same key.
    pub fn new<'a>(key: impl Fn(usize) -> &'a PrivateParts<'a>) -> Self {
        let prime = |lane: usize| key(lane).primes[lane % 2];
        let length = (0..L::COUNT).map(|lane| prime(lane).len()).max().unwrap_or_default();
        let blocks = blocks_for(length, L::BITS * R);
        let primes = Number::from_bytes(blocks, prime);
        let mut ring = Ring::new(primes.clone());
        // Found modulo n first, so that no division is by a secret.
        let fourth = |lane| power_of_two(4 * blocks * L::BITS * R, key(lane).modulus);
        let fourths: Vec<_> = (0..L::COUNT).step_by(2).map(fourth).collect();
        let third = ring.reduce(&Number::from_bytes(2 * blocks, |lane| &fourths[lane / 2]));
        let second = ring.reduce(&third);
        let mut coefficient =
            Number::from_bytes(blocks, |lane| [key(lane).coefficient, &[]][lane % 2]);
        ring.multiply(&mut coefficient, &second);
        Self {
            primes,
            digits: digits(length, |lane| key(lane).exponents[lane % 2]),
            powers: [ring.reduce(&second), second, third],
            coefficient,
        }
    }

    /// The length of a number modulo a prime. One modulo n has twice as many.
    pub fn blocks(&self) -> usize {
        self.primes.len()
    }

    pub fn ring(&self) -> Ring<L, R> {
        Ring::new(self.primes.clone())
    }

    /// The even lanes get `input^d mod n`. Both lanes of a pair must have one input, below `3n`.
    pub fn power(&self, ring: &mut Ring<L, R>, inputs: &Number<L, R>) -> Number<L, R> {
        let mut base = ring.reduce(inputs);
        ring.multiply(&mut base, &self.powers[2]);
        let power = ring.secret_power(&base, &self.digits, &self.powers[0]);
        let residues = ring.reduce(&power);
        self.recombine(ring, residues)
    }

    /// Garner's formula: with residues `a` and `b`, the even lanes get `b + q * ((a - b) / q mod p)`.
    pub fn recombine(&self, ring: &mut Ring<L, R>, residues: Number<L, R>) -> Number<L, R> {
        let residues = ring.least(residues);
        let others = residues.swapped();
        // q may be far larger than p.
        let mut reduced = others.clone();
        ring.multiply(&mut reduced, &self.powers[0]);
        let mut negated = ring.least(reduced);
        negated.subtract(&residues);
        let mut difference = self.primes.clone();
        difference.subtract(&negated);
        ring.multiply(&mut difference, &self.coefficient);
        ring.widening(&ring.least(difference), &self.primes.swapped(), &others)
    }
}
