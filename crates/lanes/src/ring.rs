//! Montgomery arithmetic, with another modulus in each lane.
//!
//! With `m` the modulus and `ρ` the weight just past a number's last limb, `m` is odd and below
//! `ρ / 256`. Reducing `t` gives `t / ρ` modulo `m`, as a value below `t / ρ + 2m`. So factors below
//! `3m` give a product below `3m`, and nothing is subtracted until the very end.

use crypto_bigint::{BoxedUint, NonZero};
use zeroize::Zeroize;

use crate::columns;
use crate::lanes::Lanes;
use crate::number::Number;
use crate::table::{Table, digit_bits};

const SPARE_BITS: usize = 8;

/// How many blocks the numbers need for a modulus of so many bytes.
pub(crate) fn blocks_for(bytes: usize, block_bits: usize) -> usize {
    (8 * bytes + SPARE_BITS).div_ceil(block_bits)
}

/// `2^exponent` modulo a public, odd `modulus`. Its time depends on both.
pub(crate) fn power_of_two(exponent: usize, modulus: &[u8]) -> Box<[u8]> {
    let mut power = vec![0; exponent / 8 + 1];
    power[0] = 1 << (exponent % 8);
    let modulus = NonZero::new(BoxedUint::from_be_slice_vartime(modulus)).expect("it is odd");
    BoxedUint::from_be_slice_vartime(&power).rem_vartime(&modulus).to_be_bytes()
}

pub(crate) struct Ring<L: Lanes, const R: usize> {
    modulus: Number<L, R>,
    /// `-1 / m`, to one block.
    inverse: [L; R],
    /// The inverse of a block's weight, modulo `m`.
    fold: Number<L, R>,
    /// Twice as long as a number, and zero between operations.
    columns: Number<L, R>,
}

impl<L: Lanes, const R: usize> Ring<L, R> {
    pub fn new(modulus: Number<L, R>) -> Self {
        let blocks = modulus.len();
        let (fold, columns) = (Number::zero(blocks), Number::zero(2 * blocks));
        let mut ring = Self { modulus, inverse: [L::default(); R], fold, columns };
        let Self { modulus, inverse, fold, columns } = &mut ring;
        L::enabled(
            #[inline(always)]
            || {
                // Newton's method: each round doubles the bits that are right.
                inverse[0] = L::splat(1);
                for _ in 0..=(L::BITS * R).ilog2() {
                    let error = columns::low_product(*inverse, &modulus[0], L::splat(2));
                    *inverse = columns::low_product(*inverse, &error, L::default());
                }
                columns[0][0] = L::splat(1);
                columns::divide(columns, modulus, inverse, fold);
            },
        );
        ring
    }

    /// `a = a * b / ρ`.
    pub fn multiply(&mut self, a: &mut Number<L, R>, b: &Number<L, R>) {
        self.add_product(a, b);
        self.reduce_into(a);
    }

    /// `a = a * a / ρ`.
    pub fn square(&mut self, a: &mut Number<L, R>) {
        L::enabled(
            #[inline(always)]
            || columns::square(&mut self.columns, a),
        );
        self.reduce_into(a);
    }

    /// `value / ρ`. It may be up to twice as long as a number.
    pub fn reduce(&mut self, value: &Number<L, R>) -> Number<L, R> {
        let mut result = Number::zero(self.modulus.len());
        self.columns[..value.len()].copy_from_slice(value);
        self.reduce_into(&mut result);
        result
    }

    /// `a * b + addend`, not reduced, and so twice as long.
    pub fn widening(
        &mut self,
        a: &Number<L, R>,
        b: &Number<L, R>,
        addend: &Number<L, R>,
    ) -> Number<L, R> {
        self.columns[..addend.len()].copy_from_slice(addend);
        self.add_product(a, b);
        let mut result = std::mem::replace(&mut self.columns, Number::zero(2 * a.len()));
        L::enabled(
            #[inline(always)]
            || {
                let mut carry = L::default();
                for block in result.iter_mut() {
                    *block = columns::carried(*block, &mut carry);
                }
            },
        );
        result
    }

    /// The least residue of a value below `3m`.
    pub fn least(&self, mut value: Number<L, R>) -> Number<L, R> {
        let mut choices = Number::<L, R>::zero(2 * value.len());
        for _ in 0..2 {
            choices[..value.len()].copy_from_slice(&value);
            let was_too_large = value.subtract(&self.modulus);
            choices[value.len()..].copy_from_slice(&value);
            value.select(&choices, was_too_large);
        }
        value
    }

    /// `base` to a public power. Both it and the result are in Montgomery's form: times `ρ`.
    pub fn public_power(&mut self, base: &Number<L, R>, exponent: u32) -> Number<L, R> {
        let mut power = base.clone();
        for bit in (0..exponent.ilog2()).rev() {
            self.square(&mut power);
            if exponent >> bit & 1 == 1 {
                self.multiply(&mut power, base);
            }
        }
        power
    }

    /// `base` to a secret power, whose digits come highest first. `one` is `ρ`.
    pub fn secret_power(
        &mut self,
        base: &Number<L, R>,
        digits: &[L],
        one: &Number<L, R>,
    ) -> Number<L, R> {
        let (mut power, mut factor) = (one.clone(), one.clone());
        let mut table = Table::new(one.len());
        for index in 0..1_usize << digit_bits::<L>() {
            if index % 2 == 1 {
                self.multiply(&mut factor, base);
            } else if index > 0 {
                factor.copy_from_slice(table.slot(index / 2));
                self.square(&mut factor);
            }
            table.put(index, &mut factor);
        }
        table.read(digits[0], &mut power);
        for &digit in &digits[1..] {
            (0..digit_bits::<L>()).for_each(|_| self.square(&mut power));
            table.read(digit, &mut factor);
            self.multiply(&mut power, &factor);
        }
        power
    }

    fn add_product(&mut self, a: &[[L; R]], b: &[[L; R]]) {
        L::enabled(
            #[inline(always)]
            || columns::multiply(&mut self.columns, a, b),
        );
    }

    fn reduce_into(&mut self, result: &mut [[L; R]]) {
        let Self { modulus, inverse, fold, columns } = self;
        L::enabled(
            #[inline(always)]
            || {
                columns::fold(columns, fold);
                columns::divide(&mut columns[modulus.len() - 1..], modulus, inverse, result);
            },
        );
    }
}

impl<L: Lanes, const R: usize> Drop for Ring<L, R> {
    fn drop(&mut self) {
        self.inverse.zeroize();
    }
}
