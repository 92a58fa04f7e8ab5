//! Four lanes of 29-bit limbs. A whole product fits one column.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::Kernel;
use crate::lanes::{Lanes, NARROW_BITS};

/// Six rows, their six columns, a limb and a product take 14 of the 16 registers.
pub(crate) const ROWS: usize = 6;
/// 64 products of 58 bits fit a lane, and ten blocks are 60.
pub(crate) const ROOM: usize = 10;

pub(crate) fn kernel() -> Option<Kernel> {
    is_x86_feature_detected!("avx2").then(Kernel::of::<Avx2, ROWS>)
}

/// Private, so that only `kernel` can put it to use.
#[derive(Clone, Copy)]
struct Avx2(__m256i);

macro_rules! detected {
    ($call:expr) => {
        // SAFETY: it needs only AVX2, which `kernel` has found.
        unsafe { $call }
    };
}

impl Default for Avx2 {
    #[inline(always)]
    fn default() -> Self {
        // SAFETY: any bits make a vector.
        Self(unsafe { std::mem::zeroed() })
    }
}

impl zeroize::DefaultIsZeroes for Avx2 {}

impl Lanes for Avx2 {
    const COUNT: usize = 4;
    const BITS: usize = NARROW_BITS;
    const ROOM: usize = ROOM;

    #[inline(always)]
    fn enabled<T>(work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        detected!(with_avx2(work))
    }

    #[inline(always)]
    fn lanes(&mut self) -> &mut [u64] {
        // SAFETY: the two types have one size and take any bits, and the vector is more aligned.
        unsafe { &mut *(&raw mut self.0).cast::<[u64; 4]>() }
    }

    #[inline(always)]
    fn splat(value: u64) -> Self {
        Self(detected!(_mm256_set1_epi64x(value.cast_signed())))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(detected!(_mm256_add_epi64(self.0, other.0)))
    }

    #[inline(always)]
    fn add_low(self, a: Self, b: Self) -> Self {
        Self(detected!(opaque(_mm256_add_epi64(self.0, product(a.0, b.0)))))
    }

    #[inline(always)]
    fn add_high(self, _: Self, _: Self) -> Self {
        self
    }

    #[inline(always)]
    fn limb(self) -> Self {
        Self(detected!(_mm256_and_si256(self.0, Self::splat(Self::MASK).0)))
    }

    #[inline(always)]
    fn carry(self) -> Self {
        Self(detected!(_mm256_srli_epi64::<29>(self.0)))
    }

    #[inline(always)]
    fn complement(self) -> Self {
        Self(detected!(_mm256_xor_si256(self.0, Self::splat(Self::MASK).0)))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self {
        Self(detected!(opaque(_mm256_cmpeq_epi64(self.0, other.0))))
    }

    #[inline(always)]
    fn or_masked(self, value: Self, mask: Self) -> Self {
        Self(detected!(_mm256_or_si256(self.0, _mm256_and_si256(value.0, mask.0))))
    }
}

/// In assembly that claims side effects, so that products keep their order and their registers.
#[inline]
#[target_feature(enable = "avx2")]
fn product(a: __m256i, b: __m256i) -> __m256i {
    let result;
    // SAFETY: the instruction is AVX2's, and touches only the registers named.
    unsafe {
        asm!(
            "vpmuludq {}, {}, {}",
            lateout(ymm_reg) result,
            in(ymm_reg) a,
            in(ymm_reg) b,
            options(nostack, preserves_flags),
        );
    }
    result
}

/// Hides where a value came from: that it is a mask, or a sum that could be regrouped.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}
