//! A table of powers that is read by secret digits.
//!
//! It has 16 slots, since more would not fit the first-level cache. Where a lane has room for two
//! limbs, each slot holds a second entry in place of a carry, and a digit has five bits.

use zeroize::Zeroizing;

use crate::lanes::Lanes;
use crate::number::Number;

const SLOTS: usize = 16;

/// The size of an exponent's digits.
pub(crate) const fn digit_bits<L: Lanes>() -> usize {
    if 2 * L::BITS <= 64 { 5 } else { 4 }
}

/// The digits of each lane's big-endian exponent, highest first, padded to `length` bytes. Each is
/// laid out like a slot: its limb names the slot, and its carry the entry there.
pub(crate) fn digits<'a, L: Lanes>(
    length: usize,
    exponent: impl Fn(usize) -> &'a [u8],
) -> Zeroizing<Vec<L>> {
    let mut digits = Zeroizing::new(vec![L::default(); (8 * length).div_ceil(digit_bits::<L>())]);
    for lane in 0..L::COUNT {
        let bytes = exponent(lane).iter().rev();
        let mut bits = bytes.flat_map(|&byte| (0..8).map(move |bit| u64::from(byte >> bit & 1)));
        for digit in digits.iter_mut().rev() {
            let places = &[0, 1, 2, 3, L::BITS][..digit_bits::<L>()];
            digit.lanes()[lane] = places.iter().zip(&mut bits).map(|(at, bit)| bit << at).sum();
        }
    }
    digits
}

/// Its slots, one after another.
pub(crate) struct Table<L: Lanes, const R: usize>(Number<L, R>);

impl<L: Lanes, const R: usize> Table<L, R> {
    /// For entries of so many blocks.
    pub fn new(blocks: usize) -> Self {
        Self(Number::zero(SLOTS * blocks))
    }

    /// The entry `index`, until a second one is put in its slot.
    pub fn slot(&self, index: usize) -> &[[L; R]] {
        let blocks = self.0.len() / SLOTS;
        &self.0[index * blocks..][..blocks]
    }

    /// Takes the entry for one value of a digit.
    pub fn put(&mut self, index: usize, entry: &mut Number<L, R>) {
        let slot = &mut self.0[index % SLOTS * entry.len()..][..entry.len()];
        let shift = index / SLOTS * L::BITS;
        for (limb, new) in slot.as_flattened_mut().iter_mut().zip(entry.as_flattened_mut()) {
            limb.lanes().iter_mut().zip(new.lanes()).for_each(|(a, b)| *a |= *b << shift);
        }
    }

    /// Puts the entry for each lane's `digit` in `entry`.
    pub fn read(&self, digit: L, entry: &mut Number<L, R>) {
        entry.select(&self.0, digit);
        if 1 << digit_bits::<L>() > SLOTS {
            L::enabled(
                #[inline(always)]
                || {
                    let first = digit.carry().equals(L::splat(0));
                    let second = digit.carry().equals(L::splat(1));
                    for pair in entry.as_flattened_mut() {
                        let chosen = L::default().or_masked(pair.limb(), first);
                        *pair = chosen.or_masked(pair.carry(), second);
                    }
                },
            );
        }
    }
}
