//! Eight lanes: of 52-bit limbs with IFMA, or else of 29-bit limbs. Each method has its twin in
//! `plain.rs`, which any machine can test.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::Kernel;
use crate::lanes::{AVX512_ROWS, IFMA_BITS, IFMA_ROWS, Lanes, NARROW_BITS, room_of_eight};

pub(crate) fn kernel() -> Option<Kernel> {
    is_x86_feature_detected!("avx512f").then(Kernel::of::<Avx512<NARROW_BITS>, AVX512_ROWS>)
}

pub(crate) fn ifma_kernel() -> Option<Kernel> {
    let found = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512ifma");
    found.then(Kernel::of::<Avx512<IFMA_BITS>, IFMA_ROWS>)
}

/// Private, so that only the two functions above can put it to use.
#[derive(Clone, Copy)]
struct Avx512<const BITS: usize>(__m512i);

macro_rules! detected {
    ($call:expr) => {
        // SAFETY: it needs only AVX-512 F, and IFMA for 52-bit limbs. Those were found above.
        unsafe { $call }
    };
}

impl<const BITS: usize> Default for Avx512<BITS> {
    #[inline(always)]
    fn default() -> Self {
        // SAFETY: any bits make a vector.
        Self(unsafe { std::mem::zeroed() })
    }
}

impl<const BITS: usize> zeroize::DefaultIsZeroes for Avx512<BITS> {}

impl<const BITS: usize> Lanes for Avx512<BITS> {
    const COUNT: usize = 8;
    const BITS: usize = BITS;
    const ROOM: usize = room_of_eight(BITS);

    #[inline(always)]
    fn enabled<T>(work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512ifma")]
        fn with_ifma<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx512f")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if const { BITS == IFMA_BITS } {
            detected!(with_ifma(work))
        } else {
            detected!(with_avx512(work))
        }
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
        if const { BITS == IFMA_BITS } {
            Self(detected!(_mm512_madd52lo_epu64(self.0, a.0, b.0)))
        } else {
            Self(detected!(add_product(self.0, a.0, b.0)))
        }
    }

    #[inline(always)]
    fn add_high(self, a: Self, b: Self) -> Self {
        if const { BITS == IFMA_BITS } {
            Self(detected!(_mm512_madd52hi_epu64(self.0, a.0, b.0)))
        } else {
            self
        }
    }

    #[inline(always)]
    fn limb(self) -> Self {
        Self(detected!(_mm512_and_si512(self.0, Self::splat(Self::MASK).0)))
    }

    #[inline(always)]
    fn carry(self) -> Self {
        if const { BITS == IFMA_BITS } {
            Self(detected!(_mm512_srli_epi64::<52>(self.0)))
        } else {
            Self(detected!(_mm512_srli_epi64::<29>(self.0)))
        }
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

/// In assembly that claims side effects, so that products keep their order and their registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn add_product(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instructions are AVX-512 F's, and touch only the registers named.
    unsafe {
        asm!(
            "vpmuludq {product}, {a}, {b}",
            "vpaddq {sum}, {sum}, {product}",
            product = out(zmm_reg) _,
            sum = inout(zmm_reg) sum,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(nostack, preserves_flags),
        );
    }
    sum
}

/// Hides that a value is a mask.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {} */", inout(zmm_reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}
