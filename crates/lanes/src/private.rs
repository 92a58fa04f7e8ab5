//! Private operations. Each takes two lanes: an even one modulo p, and the next modulo q.

use parking_lot::Mutex;
use rand::Rng;
use zeroize::Zeroizing;

use crate::lanes::Lanes;
use crate::number::Number;
use crate::ring::{Ring, blocks_for, power_of_two};
use crate::table::digits;
use crate::{Bytes, Kernel, PublicKey, zero_stack};

/// The random bytes behind each lane's blinding factor.
const BLINDING_BYTES: usize = 16;
/// A factor is squared for each use, and replaced after this many, as in AWS-LC.
const BLINDING_USES: u32 = 32;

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

/// A result failed its check. It would give the key away, so it was destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// A private key, set up for one kernel. Threads can share one.
pub struct PrivateKey {
    kernel: Kernel,
    public: PublicKey,
    halves: Box<dyn Halves>,
}

impl Kernel {
    /// Sets a key up, unless it is too large.
    pub fn private_key(self, parts: &PrivateParts<'_>) -> Option<PrivateKey> {
        let public = self.public_key(parts.modulus, parts.exponent)?;
        let halves = self.0.private(parts);
        zero_stack();
        Some(PrivateKey { kernel: self, public, halves })
    }
}

impl PrivateKey {
    /// `input^d mod n` for each input, which must be as long as n and smaller. Each is blinded, and each
    /// result is raised to e modulo n and compared with its input.
    pub fn apply(&self, inputs: &[&[u8]]) -> Vec<Result<Bytes, Fault>> {
        let passes = inputs.chunks(self.kernel.lanes() / 2);
        let outputs: Vec<_> = passes.flat_map(|inputs| self.halves.pass(inputs)).collect();
        zero_stack();
        let checks: Vec<_> = outputs.iter().map(|output| (&self.public, &output[..])).collect();
        let undone = self.kernel.public(&checks);
        let passed = undone.iter().zip(inputs).map(|(undone, input)| undone[..] == **input);
        outputs
            .into_iter()
            .zip(passed)
            .map(|(out, passed)| passed.then_some(out).ok_or(Fault))
            .collect()
    }

    /// Flips one bit, as bad memory might, so that the first result of the next call is wrong.
    pub fn inject_fault(&self) {
        self.halves.inject_fault();
    }
}

pub(crate) trait Halves: Send + Sync {
    /// Up to one input for each pair of lanes. The results are not checked.
    fn pass(&self, inputs: &[&[u8]]) -> Vec<Bytes>;
    fn inject_fault(&self);
}

pub(crate) struct Primes<L: Lanes, const R: usize> {
    primes: Number<L, R>,
    digits: Zeroizing<Vec<L>>,
    /// `ρ`, `ρ²` and `ρ³`.
    powers: [Number<L, R>; 3],
    /// `ρ / q` modulo p, and zero modulo q.
    coefficient: Number<L, R>,
    exponent: u32,
    /// Those not in use: at most one for each thread.
    blindings: Mutex<Vec<Blinding<L, R>>>,
}

/// `r^e` and `1 / r` in Montgomery's form, with another `r` in each lane.
struct Blinding<L: Lanes, const R: usize> {
    before: Number<L, R>,
    after: Number<L, R>,
    uses: u32,
}

impl<L: Lanes, const R: usize> Primes<L, R> {
    pub fn new(parts: &PrivateParts<'_>) -> Self {
        let length = parts.primes[0].len().max(parts.primes[1].len());
        let blocks = blocks_for(length, L::BITS * R);
        let primes = Number::from_bytes(blocks, |lane| parts.primes[lane % 2]);
        let mut ring = Ring::new(primes.clone());
        // Found modulo n first, so that no division is by a secret.
        let fourth = power_of_two(4 * blocks * L::BITS * R, parts.modulus);
        let third = ring.reduce(&Number::from_bytes(2 * blocks, |_| &fourth));
        let second = ring.reduce(&third);
        let mut coefficient = Number::from_bytes(blocks, |lane| [parts.coefficient, &[]][lane % 2]);
        ring.multiply(&mut coefficient, &second);
        Self {
            primes,
            digits: digits(length, |lane| parts.exponents[lane % 2]),
            powers: [ring.reduce(&second), second, third],
            coefficient,
            exponent: parts.exponent,
            blindings: Mutex::default(),
        }
    }

    /// `r` is `ρ` to a random power. The same power of `1 / ρ` is its inverse, with no division.
    fn new_blinding(&self, ring: &mut Ring<L, R>) -> Blinding<L, R> {
        let mut random = Zeroizing::new(vec![[0; BLINDING_BYTES]; L::COUNT]);
        rand::rng().fill_bytes(random.as_flattened_mut());
        let digits = digits(BLINDING_BYTES, |lane| &random[lane]);
        let [one, rho, _] = &self.powers;
        let factor = ring.secret_power(rho, &digits, one);
        Blinding {
            before: ring.public_power(&factor, self.exponent),
            after: ring.secret_power(&Number::from_bytes(one.len(), |_| &[1]), &digits, one),
            uses: 0,
        }
    }

    /// Garner's formula: with residues `a` and `b`, the even lanes get `b + q * ((a - b) / q mod p)`.
    fn recombine(&self, ring: &mut Ring<L, R>, residues: &Number<L, R>) -> Number<L, R> {
        let others = residues.swapped();
        // q may be far larger than p.
        let mut reduced = others.clone();
        ring.multiply(&mut reduced, &self.powers[0]);
        let mut negated = ring.least(reduced);
        negated.subtract(residues);
        let mut difference = self.primes.clone();
        difference.subtract(&negated);
        ring.multiply(&mut difference, &self.coefficient);
        ring.widening(&ring.least(difference), &self.primes.swapped(), &others)
    }
}

impl<L: Lanes, const R: usize> Halves for Primes<L, R> {
    fn pass(&self, inputs: &[&[u8]]) -> Vec<Bytes> {
        let ring = &mut Ring::new(self.primes.clone());
        let kept = self.blindings.lock().pop();
        let mut blinding = kept.unwrap_or_else(|| self.new_blinding(ring));

        let wide =
            Number::from_bytes(2 * self.primes.len(), |lane| inputs[lane / 2 % inputs.len()]);
        let mut base = ring.reduce(&wide);
        ring.multiply(&mut base, &blinding.before);
        ring.multiply(&mut base, &self.powers[2]);
        let mut power = ring.secret_power(&base, &self.digits, &self.powers[0]);
        ring.multiply(&mut power, &blinding.after);
        let residues = ring.reduce(&power);
        let mut outputs = self.recombine(ring, &ring.least(residues));

        blinding.uses += 1;
        if blinding.uses < BLINDING_USES {
            ring.square(&mut blinding.before);
            ring.square(&mut blinding.after);
            self.blindings.lock().push(blinding);
        }
        inputs.iter().enumerate().map(|(at, input)| outputs.bytes(2 * at, input.len())).collect()
    }

    fn inject_fault(&self) {
        let mut blinding = self.new_blinding(&mut Ring::new(self.primes.clone()));
        blinding.after[0][0].lanes()[0] ^= 1;
        blinding.uses = BLINDING_USES - 1;
        self.blindings.lock().push(blinding);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::lanes::IFMA_ROWS;
    use crate::plain::Plain;

    #[test]
    fn no_blinding_factor_serves_twice_and_each_is_replaced_in_time() {
        // The factors need only odd moduli, not a real key.
        let (prime, modulus) = (&b"any number that is odd will do: 1"[..], &[0xc5; 64]);
        let (primes, exponents) = ([prime; 2], [&[3][..]; 2]);
        let parts = PrivateParts { modulus, exponent: 65537, primes, exponents, coefficient: &[1] };
        let key = Primes::<Plain, IFMA_ROWS>::new(&parts);
        let mut seen = HashSet::new();
        for uses in 1..=2 * BLINDING_USES {
            key.pass(&[&[2; 64]]);
            let mut kept = key.blindings.lock();
            assert_eq!(kept.is_empty(), uses % BLINDING_USES == 0);
            for Blinding { before, .. } in kept.iter_mut() {
                assert!((0..Plain::COUNT).all(|lane| seen.insert(before.bytes(lane, 40).to_vec())));
            }
        }
    }
}
