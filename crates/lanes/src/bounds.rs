//! Proof that no column overflows: the real loops, run on upper bounds in place of values.
//!
//! No value steers a branch, so one run for each length covers every input.

use crate::MAX_BITS;
use crate::lanes::{AVX512_ROWS, IFMA_BITS, IFMA_ROWS, Lanes, NARROW_BITS, room_of_eight};
use crate::number::Number;
use crate::ring::{Ring, blocks_for};

/// The most that a lane can hold at this point.
#[derive(Clone, Copy, Default)]
struct Bound<const BITS: usize, const ROOM: usize>([u64; 1]);

impl<const BITS: usize, const ROOM: usize> zeroize::DefaultIsZeroes for Bound<BITS, ROOM> {}

impl<const BITS: usize, const ROOM: usize> Bound<BITS, ROOM> {
    const SPLITS_PRODUCTS: bool = BITS > 32;

    fn assert_limbs(values: &[Self]) {
        assert!(values.iter().all(|value| value.0[0] <= Self::MASK), "not a limb");
    }
}

impl<const BITS: usize, const ROOM: usize> Lanes for Bound<BITS, ROOM> {
    const COUNT: usize = 1;
    const BITS: usize = BITS;
    const ROOM: usize = ROOM;

    fn enabled<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    fn lanes(&mut self) -> &mut [u64] {
        &mut self.0
    }

    fn splat(value: u64) -> Self {
        Self([value])
    }

    #[inline(never)]
    fn add(self, other: Self) -> Self {
        Self([self.0[0].checked_add(other.0[0]).expect("a column overflows")])
    }

    #[inline(never)]
    fn add_low(self, a: Self, b: Self) -> Self {
        Self::assert_limbs(&[a, b]);
        self.add(Self([if Self::SPLITS_PRODUCTS { Self::MASK } else { a.0[0] * b.0[0] }]))
    }

    #[inline(never)]
    fn add_high(self, a: Self, b: Self) -> Self {
        Self::assert_limbs(&[a, b]);
        self.add(Self([if Self::SPLITS_PRODUCTS { Self::MASK } else { 0 }]))
    }

    fn limb(self) -> Self {
        Self([Self::MASK])
    }

    fn carry(self) -> Self {
        Self([self.0[0] >> BITS])
    }

    fn complement(self) -> Self {
        Self::assert_limbs(&[self]);
        Self([Self::MASK])
    }

    fn equals(self, _: Self) -> Self {
        Self([u64::MAX])
    }

    fn or_masked(self, value: Self, _: Self) -> Self {
        Self::assert_limbs(&[self, value]);
        Self([Self::MASK])
    }
}

fn run_every_loop<L: Lanes, const R: usize>() {
    // Blinding works on twice the length of the longer prime, which may be nearly all of a key.
    for blocks in 1..=2 * blocks_for(MAX_BITS / 8, L::BITS * R) {
        let ones = |blocks| Number::<L, R>::from_bytes(blocks, |_| &[0xff; 4096]);
        let (mut ring, full) = (Ring::new(ones(blocks)), ones(blocks));
        ring.multiply(&mut full.clone(), &full);
        ring.square(&mut full.clone());
        ring.reduce(&ones(2 * blocks));
        ring.widening(&full, &full, &full);
        ring.least(full);
    }
}

#[test]
fn no_column_overflows_with_ifma() {
    run_every_loop::<Bound<IFMA_BITS, { room_of_eight(IFMA_BITS) }>, IFMA_ROWS>();
}

#[test]
fn no_column_overflows_with_avx512() {
    run_every_loop::<Bound<NARROW_BITS, { room_of_eight(NARROW_BITS) }>, AVX512_ROWS>();
}

#[test]
#[should_panic(expected = "a column overflows")]
fn one_more_block_between_carries_would_overflow_with_avx512() {
    run_every_loop::<Bound<NARROW_BITS, { room_of_eight(NARROW_BITS) + 1 }>, AVX512_ROWS>();
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use super::*;
    use crate::avx2::{ROOM, ROWS};

    #[test]
    fn no_column_overflows_with_avx2() {
        run_every_loop::<Bound<NARROW_BITS, ROOM>, ROWS>();
    }

    #[test]
    #[should_panic(expected = "a column overflows")]
    fn one_more_block_between_carries_would_overflow() {
        run_every_loop::<Bound<NARROW_BITS, { ROOM + 1 }>, ROWS>();
    }
}
