//! Public operations, with another modulus in each lane.

use crate::lanes::Lanes;
use crate::number::Number;
use crate::ring::{Ring, blocks_for, power_of_two};
use crate::{Bytes, Kernel, MAX_BITS, zero_stack};

/// A public key, set up for one kernel.
pub struct PublicKey {
    modulus: Box<[u8]>,
    exponent: u32,
    blocks: usize,
    /// `ρ²`, which takes a number into Montgomery's form.
    entry: Box<[u8]>,
}

impl PublicKey {
    /// Whether `input` is as long as the modulus, and smaller. Its time shows where the two first
    /// differ, which for a padded secret is always the first byte.
    pub fn takes(&self, input: &[u8]) -> bool {
        input.len() == self.modulus.len() && *input < *self.modulus
    }

    /// Keys of one shape can share a vector.
    fn shape(&self) -> (usize, u32) {
        (self.blocks, self.exponent)
    }
}

impl Kernel {
    /// Sets a key up, unless it is too large or no RSA key. The modulus is big-endian.
    pub fn public_key(self, modulus: &[u8], exponent: u32) -> Option<PublicKey> {
        let is_odd = modulus.last()? % 2 == 1 && exponent % 2 == 1;
        (is_odd && exponent > 1 && 8 * modulus.len() <= MAX_BITS).then(|| {
            let blocks = blocks_for(modulus.len(), self.0.block_bits());
            let entry = power_of_two(2 * blocks * self.0.block_bits(), modulus);
            PublicKey { modulus: modulus.into(), exponent, blocks, entry }
        })
    }

    /// `input^e mod n` for each job, in order. Each key must come from this kernel, and no input
    /// may be longer than its modulus. The time depends on the keys alone.
    pub fn public(self, jobs: &[(&PublicKey, &[u8])]) -> Vec<Bytes> {
        let shape = |&at: &usize| jobs[at].0.shape();
        let mut order: Vec<_> = (0..jobs.len()).collect();
        order.sort_by_key(shape);
        let mut outputs = vec![Bytes::default(); jobs.len()];
        let alike = order.chunk_by(|a, b| shape(a) == shape(b));
        for group in alike.flat_map(|alike| alike.chunks(self.lanes())) {
            let chosen: Vec<_> = group.iter().map(|&at| jobs[at]).collect();
            group.iter().zip(self.0.public(&chosen)).for_each(|(&at, output)| outputs[at] = output);
        }
        zero_stack();
        outputs
    }
}

/// Up to one job for each lane, all of one shape.
pub(crate) fn pass<L: Lanes, const R: usize>(jobs: &[(&PublicKey, &[u8])]) -> Vec<Bytes> {
    let (blocks, exponent) = jobs[0].0.shape();
    let job = |lane: usize| jobs[lane % jobs.len()];
    let mut ring = Ring::<L, R>::new(Number::from_bytes(blocks, |lane| &job(lane).0.modulus));
    let input = Number::from_bytes(blocks, |lane| job(lane).1);
    let mut base = Number::from_bytes(blocks, |lane| &job(lane).0.entry);
    ring.multiply(&mut base, &input);
    let mut power = ring.public_power(&base, exponent - 1);
    // The last factor is not in Montgomery's form, so neither is the product.
    ring.multiply(&mut power, &input);
    let mut power = ring.least(power);
    jobs.iter().enumerate().map(|(lane, (key, _))| power.bytes(lane, key.modulus.len())).collect()
}
