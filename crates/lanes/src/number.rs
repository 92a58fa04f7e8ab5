//! One big number in each lane, in blocks of `R` limbs, lowest first.

use std::ops::{Deref, DerefMut};

use zeroize::{Zeroize, Zeroizing};

use crate::Bytes;
use crate::lanes::Lanes;

/// Zeroed when dropped. It never grows, so it leaves no copy behind.
#[derive(Clone)]
pub(crate) struct Number<L: Lanes, const R: usize>(Box<[[L; R]]>);

impl<L: Lanes, const R: usize> Number<L, R> {
    pub fn zero(blocks: usize) -> Self {
        Self(vec![[L::default(); R]; blocks].into())
    }

    /// Takes each lane's big-endian value, which must fit.
    pub fn from_bytes<'a>(blocks: usize, value: impl Fn(usize) -> &'a [u8]) -> Self {
        let mut number = Self::zero(blocks);
        for lane in 0..L::COUNT {
            let bytes = value(lane);
            for (place, limb) in number.as_flattened_mut().iter_mut().enumerate() {
                let (skipped, shift) = (place * L::BITS / 8, place * L::BITS % 8);
                let word = low_word(&bytes[..bytes.len().saturating_sub(skipped)]);
                limb.lanes()[lane] = word >> shift & L::MASK;
            }
        }
        number
    }

    /// The low `length` bytes of one lane, big-endian.
    pub fn bytes(&mut self, lane: usize, length: usize) -> Bytes {
        let mut bytes = Zeroizing::new(vec![0; length]);
        let mut limbs = self.as_flattened_mut().iter_mut();
        let (mut held, mut bits) = (0, 0);
        for byte in bytes.iter_mut().rev() {
            if bits < 8 {
                held |= limbs.next().map_or(0, |limb| limb.lanes()[lane]) << bits;
                bits += L::BITS;
            }
            *byte = held.to_le_bytes()[0];
            (held, bits) = (held >> 8, bits - 8);
        }
        bytes
    }

    /// A copy in which lanes 0 and 1 have changed places, and 2 and 3, and so on.
    pub fn swapped(&self) -> Self {
        let mut copy = self.clone();
        for limb in copy.as_flattened_mut() {
            limb.lanes().chunks_exact_mut(2).for_each(<[u64]>::reverse);
        }
        copy
    }

    /// A copy in which each odd lane has the value of the even lane before it in `other`.
    pub fn paired_with(&self, other: &Self) -> Self {
        let mut copy = self.clone();
        for (limb, mut other) in
            copy.as_flattened_mut().iter_mut().zip(other.as_flattened().iter().copied())
        {
            let pairs = limb.lanes().chunks_exact_mut(2).zip(other.lanes().chunks_exact(2));
            pairs.for_each(|(pair, other)| pair[1] = other[0]);
        }
        copy
    }

    /// Subtracts, wrapping round. Gives 1 in the lanes that did not wrap, and 0 in the others.
    pub fn subtract(&mut self, other: &Self) -> L {
        L::enabled(
            #[inline(always)]
            || {
                let mut carry = L::splat(1);
                for (limb, other) in self.as_flattened_mut().iter_mut().zip(other.as_flattened()) {
                    let sum = limb.add(other.complement()).add(carry);
                    (*limb, carry) = (sum.limb(), sum.carry());
                }
                carry
            },
        )
    }

    /// Becomes, in each lane, the entry of `table` that the limb of `index` names. It reads every
    /// entry.
    pub fn select(&mut self, table: &[[L; R]], index: L) {
        let entries = table.chunks_exact(self.len());
        L::enabled(
            #[inline(always)]
            || {
                let index = index.limb();
                for (place, block) in self.iter_mut().enumerate() {
                    let (mut chosen, mut count) = ([L::default(); R], L::default());
                    for entry in entries.clone() {
                        let (entry, mask) = (&entry[place], count.equals(index));
                        unrolled!(r < R, { chosen[r] = chosen[r].or_masked(entry[r], mask) });
                        count = count.add(L::splat(1));
                    }
                    *block = chosen;
                }
            },
        );
    }
}

/// The low 64 bits of a big-endian number.
#[inline(always)]
fn low_word(bytes: &[u8]) -> u64 {
    match bytes.last_chunk() {
        Some(&word) => u64::from_be_bytes(word),
        None => bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

impl<L: Lanes, const R: usize> Deref for Number<L, R> {
    type Target = [[L; R]];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<L: Lanes, const R: usize> DerefMut for Number<L, R> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<L: Lanes, const R: usize> Drop for Number<L, R> {
    fn drop(&mut self) {
        self.as_flattened_mut().zeroize();
    }
}
