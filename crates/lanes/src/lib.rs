//! Raw RSA with one operation in each lane of a vector.
//!
//! This is a part of saltgate, and changes without notice. It is a crate of its own so that debug
//! builds can optimise it alone. saltgate's `docs/rsa.md` explains the arithmetic and its bounds.

#[macro_use]
mod lanes;

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512;
#[cfg(test)]
mod bounds;
mod columns;
mod number;
mod plain;
mod primes;
mod private;
mod public;
mod ring;
mod table;

use std::marker::PhantomData;

use zeroize::Zeroizing;

use self::lanes::{AVX512_ROWS, IFMA_BITS, IFMA_ROWS, Lanes, NARROW_BITS};
use self::plain::Plain;
pub use self::primes::PrivateParts;
pub use self::private::{Fault, PrivateKey};
pub use self::public::PublicKey;

/// The largest modulus for which overflow is ruled out.
pub const MAX_BITS: usize = 4096;

/// Whether this looks like an optimised build. Any other is far slower than a C library.
pub const IS_OPTIMISED: bool = !cfg!(debug_assertions);

/// A big-endian number, as long as its modulus.
pub type Bytes = Zeroizing<Vec<u8>>;

/// The arithmetic for one instruction set.
#[derive(Clone, Copy)]
pub struct Kernel(&'static dyn Engine);

impl Kernel {
    /// Eight lanes of AVX-512 IFMA, if the processor has it.
    pub fn ifma() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        return avx512::ifma_kernel();
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// Eight lanes of AVX-512 without IFMA, if the processor has it.
    pub fn avx512() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        return avx512::kernel();
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// Four lanes of AVX2, if the processor has it.
    pub fn avx2() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        return avx2::kernel();
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// IFMA's exact arithmetic in plain Rust. It is slow, and only for tests.
    // Inlined, it would take the whole kernel into a test that is not optimised.
    #[inline(never)]
    pub fn plain_ifma() -> Self {
        Self::of::<Plain<IFMA_BITS>, IFMA_ROWS>()
    }

    /// The same for AVX-512 without IFMA.
    #[inline(never)]
    pub fn plain_avx512() -> Self {
        Self::of::<Plain<NARROW_BITS>, AVX512_ROWS>()
    }

    /// How many operations leave no lane idle.
    pub fn lanes(self) -> usize {
        self.0.lanes()
    }

    fn of<L: Lanes, const R: usize>() -> Self {
        Self(&Generic::<L, R>(PhantomData))
    }
}

/// Overwrites the stack below the caller, where the loops have spilled limbs of secrets.
fn zero_stack() {
    zeroize::zeroize_stack::<{ 16 * 1024 }>();
}

/// Hides the lanes type, so that all generic code is compiled here, with this crate's settings.
trait Engine: Sync {
    fn lanes(&self) -> usize;
    fn block_bits(&self) -> usize;
    fn public(&self, jobs: &[(&PublicKey, &[u8])]) -> Vec<Bytes>;
    fn private(&self, parts: &PrivateParts<'_>) -> Box<dyn private::Passes>;
    fn unguarded(&self, jobs: &[(&PrivateParts<'_>, &[u8])]) -> Vec<Bytes>;
}

struct Generic<L, const R: usize>(PhantomData<L>);

impl<L: Lanes, const R: usize> Engine for Generic<L, R> {
    fn lanes(&self) -> usize {
        L::COUNT
    }

    fn block_bits(&self) -> usize {
        L::BITS * R
    }

    fn public(&self, jobs: &[(&PublicKey, &[u8])]) -> Vec<Bytes> {
        public::pass::<L, R>(jobs)
    }

    fn private(&self, parts: &PrivateParts<'_>) -> Box<dyn private::Passes> {
        Box::new(private::Blinded::<L, R>::new(parts))
    }

    fn unguarded(&self, jobs: &[(&PrivateParts<'_>, &[u8])]) -> Vec<Bytes> {
        primes::unguarded::<L, R>(jobs)
    }
}
