//! What IFMA's instructions compute, bit for bit, in plain Rust.

use std::array::from_fn;

use crate::lanes::Lanes;

#[derive(Clone, Copy, Default)]
pub(crate) struct Plain([u64; 8]);

impl zeroize::DefaultIsZeroes for Plain {}

impl Plain {
    /// Like the instructions, it ignores all but the low 52 bits of each factor.
    #[inline(never)]
    #[allow(clippy::cast_possible_truncation, reason = "only 52 bits are wanted")]
    fn add_product<const SHIFT: usize>(self, a: &Self, b: &Self) -> Self {
        Self(from_fn(|lane| {
            let product = u128::from(a.0[lane] & Self::MASK) * u128::from(b.0[lane] & Self::MASK);
            self.0[lane].wrapping_add((product >> SHIFT) as u64 & Self::MASK)
        }))
    }
}

impl Lanes for Plain {
    const COUNT: usize = 8;
    const BITS: usize = 52;
    /// 4,096 halves of products fit a lane, and a block is 20. No supported size comes near.
    const ROOM: usize = 200;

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
        self.add_product::<52>(&a, &b)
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
