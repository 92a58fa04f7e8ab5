//! Private operations with their guards: each is blinded, and each result is checked.

use parking_lot::Mutex;
use rand::Rng;
use zeroize::Zeroizing;

use crate::lanes::Lanes;
use crate::number::Number;
use crate::primes::Primes;
use crate::ring::Ring;
use crate::table::digits;
use crate::{Bytes, Kernel, PrivateParts, PublicKey, zero_stack};

/// The random bytes behind each lane's blinding factor.
const BLINDING_BYTES: usize = 16;
/// A factor is squared for each use, and replaced after this many, as in AWS-LC.
const BLINDING_USES: u32 = 32;

/// A result failed its check. It would give the key away, so it was destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// A private key, set up for one kernel. Threads can share one.
pub struct PrivateKey {
    kernel: Kernel,
    public: PublicKey,
    passes: Box<dyn Passes>,
}

impl Kernel {
    /// Sets a key up, unless it is too large.
    pub fn private_key(self, parts: &PrivateParts<'_>) -> Option<PrivateKey> {
        let public = self.public_key(parts.modulus, parts.exponent)?;
        let passes = self.0.private(parts);
        zero_stack();
        Some(PrivateKey { kernel: self, public, passes })
    }
}

impl PrivateKey {
    /// `input^d mod n` for each input, which must be as long as n and smaller. Each is blinded, and each
    /// result is raised to e modulo n and compared with its input.
    pub fn apply(&self, inputs: &[&[u8]]) -> Vec<Result<Bytes, Fault>> {
        let groups = inputs.chunks(self.kernel.lanes() / 2);
        let outputs: Vec<_> = groups.flat_map(|inputs| self.passes.pass(inputs)).collect();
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
        self.passes.inject_fault();
    }
}

pub(crate) trait Passes: Send + Sync {
    /// Up to one input for each pair of lanes. The results are not checked.
    fn pass(&self, inputs: &[&[u8]]) -> Vec<Bytes>;
    fn inject_fault(&self);
}

/// One key in all lanes. It is blinded modulo n, so no arithmetic modulo a prime sees an input or
/// a result.
pub(crate) struct Blinded<L: Lanes, const R: usize> {
    primes: Primes<L, R>,
    /// n, twice as long as a prime. So Montgomery's form modulo n has the factor `ρ²`.
    modulus: Number<L, R>,
    exponent: u32,
    /// Those not in use: at most one for each thread.
    blindings: Mutex<Vec<Blinding<L, R>>>,
}

struct Blinding<L: Lanes, const R: usize> {
    /// `r^e` in an even lane and `1 / r` in the next, in Montgomery's form modulo n. Each pair has
    /// another `r`.
    factors: Number<L, R>,
    uses: u32,
}

impl<L: Lanes, const R: usize> Blinded<L, R> {
    pub fn new(parts: &PrivateParts<'_>) -> Self {
        let primes = Primes::new(|_| parts);
        let modulus = Number::from_bytes(2 * primes.blocks(), |_| parts.modulus);
        Self { primes, modulus, exponent: parts.exponent, blindings: Mutex::default() }
    }

    /// Modulo each prime, `r` is `ρ` to a random power. The same power of `1 / ρ` is its inverse,
    /// with no division.
    fn new_blinding(&self, ring: &mut Ring<L, R>) -> Blinding<L, R> {
        let mut random = Zeroizing::new(vec![[0; BLINDING_BYTES]; L::COUNT]);
        rand::rng().fill_bytes(random.as_flattened_mut());
        let digits = digits(BLINDING_BYTES, |lane| &random[lane]);
        let [one, rho, _] = &self.primes.powers;
        let factor = ring.secret_power(rho, &digits, one);
        let inverse = ring.secret_power(&Number::from_bytes(one.len(), |_| &[1]), &digits, one);
        let [before, after] =
            [ring.public_power(&factor, self.exponent), inverse].map(|mut each| {
                ring.multiply(&mut each, rho);
                self.primes.recombine(ring, each)
            });
        Blinding { factors: before.paired_with(&after), uses: 0 }
    }

    /// Hands `operation` each input times `r^e`, and divides what it gives by `r`.
    fn around(
        &self,
        inputs: &[&[u8]],
        operation: impl FnOnce(&mut Ring<L, R>, &Number<L, R>) -> Number<L, R>,
    ) -> Vec<Bytes> {
        let (ring, mut whole) = (&mut self.primes.ring(), Ring::new(self.modulus.clone()));
        let kept = self.blindings.lock().pop();
        let mut blinding = kept.unwrap_or_else(|| self.new_blinding(ring));

        let mut blinded =
            Number::from_bytes(self.modulus.len(), |lane| inputs[lane / 2 % inputs.len()]);
        whole.multiply(&mut blinded, &blinding.factors);
        let mut outputs = operation(ring, &blinded.paired_with(&blinded));
        whole.multiply(&mut outputs, &blinding.factors.swapped());
        let mut outputs = whole.least(outputs);

        blinding.uses += 1;
        if blinding.uses < BLINDING_USES {
            whole.square(&mut blinding.factors);
            self.blindings.lock().push(blinding);
        }
        inputs.iter().enumerate().map(|(at, input)| outputs.bytes(2 * at, input.len())).collect()
    }
}

impl<L: Lanes, const R: usize> Passes for Blinded<L, R> {
    fn pass(&self, inputs: &[&[u8]]) -> Vec<Bytes> {
        self.around(inputs, |ring, blinded| self.primes.power(ring, blinded))
    }

    fn inject_fault(&self) {
        let mut blinding = self.new_blinding(&mut self.primes.ring());
        blinding.factors[0][0].lanes()[1] ^= 1;
        blinding.uses = BLINDING_USES - 1;
        self.blindings.lock().push(blinding);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::lanes::{IFMA_BITS, IFMA_ROWS};
    use crate::plain::Plain;

    #[test]
    fn the_primes_see_neither_an_input_nor_any_number_twice_and_factors_are_replaced_in_time() {
        let [p, q] = [(1_u128 << 64) - 59, (1 << 32) - 5];
        let [modulus, p_bytes, q_bytes] = [p * q, p, q].map(u128::to_be_bytes);
        // The factors need no private exponents.
        let (primes, exponents) = ([&p_bytes[8..], &q_bytes[12..]], [&[3][..]; 2]);
        let coefficient = &0x61e1_e1e1_e969_6953_u64.to_be_bytes();
        let modulus = &modulus[4..];
        let parts = PrivateParts { modulus, exponent: 65537, primes, exponents, coefficient };
        let key = Blinded::<Plain<IFMA_BITS>, IFMA_ROWS>::new(&parts);
        let input = 12345_u128;
        let mut seen = HashSet::from([input % p]);
        for uses in 1..=2 * BLINDING_USES {
            key.around(&[&input.to_be_bytes()], |_, blinded| {
                let mut blinded = blinded.clone();
                for lane in (0..8).step_by(2) {
                    let value = blinded.bytes(lane, 16)[..].try_into().map(u128::from_be_bytes);
                    assert!(seen.insert(value.unwrap() % p));
                }
                blinded
            });
            assert_eq!(key.blindings.lock().is_empty(), uses % BLINDING_USES == 0);
        }
    }
}
