//! What the instructions in `avx512.rs` compute, bit for bit, in plain Rust.

use std::array::from_fn;

use crate::lanes::{IFMA_BITS, Lanes, room_of_eight};

#[derive(Clone, Copy, Default)]
pub(crate) struct Plain<const BITS: usize>([u64; 8]);

impl<const BITS: usize> zeroize::DefaultIsZeroes for Plain<BITS> {}

impl<const BITS: usize> Plain<BITS> {
    /// Like the instructions, it ignores all but the low 52 or 32 bits of each factor.
    #[inline(never)]
    #[allow(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
    fn add_product<const SHIFT: usize>(self, a: &Self, b: &Self) -> Self {
        let (read, kept) =
            if BITS == IFMA_BITS { (Self::MASK, Self::MASK) } else { (u32::MAX.into(), u64::MAX) };
        Self(from_fn(|lane| {
            let product = u128::from(a.0[lane] & read) * u128::from(b.0[lane] & read);
            self.0[lane].wrapping_add((product >> SHIFT) as u64 & kept)
        }))
    }
}

impl<const BITS: usize> Lanes for Plain<BITS> {
    const COUNT: usize = 8;
    const BITS: usize = BITS;
    const ROOM: usize = room_of_eight(BITS);

    fn enabled<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    fn lanes(&mut self) -> &mut [u64] {
        &mut self.0
    }

    fn splat(value: u64) -> Self {
        Self([value; 8])
    }

    fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane].wrapping_add(other.0[lane])))
    }

    fn add_low(self, a: Self, b: Self) -> Self {
        self.add_product::<0>(&a, &b)
    }

    fn add_high(self, a: Self, b: Self) -> Self {
        if BITS == IFMA_BITS { self.add_product::<IFMA_BITS>(&a, &b) } else { self }
    }

    fn limb(self) -> Self {
        Self(self.0.map(|lane| lane & Self::MASK))
    }

    fn carry(self) -> Self {
        Self(self.0.map(|lane| lane >> Self::BITS))
    }

    fn complement(self) -> Self {
        Self(self.0.map(|lane| lane ^ Self::MASK))
    }

    fn equals(self, other: Self) -> Self {
        let mask = |lane: usize| u64::from(self.0[lane] == other.0[lane]).wrapping_neg();
        std::hint::black_box(Self(from_fn(mask)))
    }

    fn or_masked(self, value: Self, mask: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] | (value.0[lane] & mask.0[lane])))
    }
}
