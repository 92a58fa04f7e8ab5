//! All that the arithmetic asks of a vector. Nothing here lets a lane's value steer a branch.

use zeroize::DefaultIsZeroes;

/// The size of a limb where a product is added in two halves, as with IFMA.
pub(crate) const IFMA_BITS: usize = 52;
/// The size of a limb where a whole product is added to one column.
pub(crate) const NARROW_BITS: usize = 29;

/// The rows in a block with IFMA. With their columns, they take 20 of 32 registers.
pub(crate) const IFMA_ROWS: usize = 10;
/// The same for AVX-512 without IFMA. Nine divides the limbs of each usual size of key.
pub(crate) const AVX512_ROWS: usize = 9;

/// [`Lanes::ROOM`] for eight lanes. With IFMA, 4,096 halves of products fit a lane, and a block is
/// 20: no key comes near. Without it, 64 products fit, and seven blocks are 63.
pub(crate) const fn room_of_eight(bits: usize) -> usize {
    if bits == IFMA_BITS { 200 } else { 7 }
}

/// A vector of 64-bit lanes. Its default is zero.
pub(crate) trait Lanes: DefaultIsZeroes + Send + Sync + 'static {
    /// How many lanes there are: an even number.
    const COUNT: usize;
    /// The size of a limb.
    const BITS: usize;
    /// How many blocks of rows can be added to a column before it must hand on its carry.
    const ROOM: usize;
    /// The largest limb.
    const MASK: u64 = (1 << Self::BITS) - 1;

    /// Runs `work`, which must be inlined, with this type's instructions enabled.
    fn enabled<T>(work: impl FnOnce() -> T) -> T;

    fn lanes(&mut self) -> &mut [u64];
    fn splat(value: u64) -> Self;
    fn add(self, other: Self) -> Self;
    /// Adds the part of the product of two limbs that belongs in their own column.
    fn add_low(self, a: Self, b: Self) -> Self;
    /// Adds the part that belongs in the next column.
    fn add_high(self, a: Self, b: Self) -> Self;
    /// The low `BITS` bits.
    fn limb(self) -> Self;
    /// The bits above those.
    fn carry(self) -> Self;
    /// `MASK` less this limb.
    fn complement(self) -> Self;
    /// All ones in the lanes that are equal. The optimiser must not see that this is a mask, or it
    /// may skip the loads that the mask hides.
    fn equals(self, other: Self) -> Self;
    /// `self | (value & mask)`.
    fn or_masked(self, value: Self, mask: Self) -> Self;
}

/// `for $index in 0..$count`, written out, so that arrays indexed by it stay in registers.
macro_rules! unrolled {
    ($index:ident < $count:ident, $body:block) => {
        const { assert!($count <= 10) };
        unrolled!($index < $count, $body, 0 1 2 3 4 5 6 7 8 9)
    };
    ($index:ident < $count:ident, $body:block, $($each:literal)*) => {{
        $(if const { $each < $count } {
            let $index: usize = $each;
            $body
        })*
    }};
}
