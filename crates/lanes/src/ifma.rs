//! Eight lanes of 52-bit limbs. Each method has its twin in `plain.rs`, which any machine can test.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::Kernel;
use crate::lanes::{IFMA_ROWS, Lanes};
use crate::plain::Plain;

pub(crate) fn kernel() -> Option<Kernel> {
    let found = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512ifma");
    found.then(Kernel::of::<Ifma, IFMA_ROWS>)
}

/// Private, so that only `kernel` can put it to use.
#[derive(Clone, Copy)]
struct Ifma(__m512i);

macro_rules! detected {
    ($call:expr) => {
        // SAFETY: it needs only AVX-512 F and IFMA, which `kernel` has found.
        unsafe { $call }
    };
}

impl Default for Ifma {
    #[inline(always)]
    fn default() -> Self {
        // SAFETY: any bits make a vector.
        Self(unsafe { std::mem::zeroed() })
    }
}

impl zeroize::DefaultIsZeroes for Ifma {}

impl Lanes for Ifma {
    const COUNT: usize = Plain::COUNT;
    const BITS: usize = Plain::BITS;
    const ROOM: usize = Plain::ROOM;

    #[inline(always)]
    fn enabled<T>(work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512ifma")]
        fn with_ifma<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        detected!(with_ifma(work))
    }

    #[inline(always)]
    fn lanes(&mut self) -> &mut [u64] {
        // SAFETY: the two types have one size and take any bits, and the vector is more aligned.
        unsafe { &mut *(&raw mut self.0).cast::<[u64; 8]>() }
    }

    #[inline(always)]
    fn splat(value: u64) -> Self {
        Self(detected!(_mm512_set1_epi64(value.cast_signed())))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(detected!(_mm512_add_epi64(self.0, other.0)))
    }

    #[inline(always)]
    fn add_low(self, a: Self, b: Self) -> Self {
        Self(detected!(_mm512_madd52lo_epu64(self.0, a.0, b.0)))
    }

    #[inline(always)]
    fn add_high(self, a: Self, b: Self) -> Self {
        Self(detected!(_mm512_madd52hi_epu64(self.0, a.0, b.0)))
    }

    #[inline(always)]
    fn limb(self) -> Self {
        Self(detected!(_mm512_and_si512(self.0, Self::splat(Self::MASK).0)))
    }

    #[inline(always)]
    fn carry(self) -> Self {
        Self(detected!(_mm512_srli_epi64::<52>(self.0)))
    }

    #[inline(always)]
    fn complement(self) -> Self {
        Self(detected!(_mm512_xor_si512(self.0, Self::splat(Self::MASK).0)))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self {
        Self(detected!(opaque(_mm512_maskz_set1_epi64(
            _mm512_cmpeq_epi64_mask(self.0, other.0),
            -1
        ))))
    }

    #[inline(always)]
    fn or_masked(self, value: Self, mask: Self) -> Self {
        Self(detected!(_mm512_or_si512(self.0, _mm512_and_si512(value.0, mask.0))))
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {} */", inout(zmm_reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}
