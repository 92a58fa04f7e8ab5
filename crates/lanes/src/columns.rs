//! Long multiplication into columns, whose carries wait. All else is built on these loops.
//!
//! A block of `R` rows sweeps along the other factor. The rows and the `R` columns under them stay
//! in registers, so each limb that is loaded gives `R` products.

use std::mem::take;

use crate::lanes::Lanes;

/// A block of rows, and what they have added so far to the columns under them.
struct Sweep<L, const R: usize> {
    rows: [L; R],
    window: [L; R],
}

impl<L: Lanes, const R: usize> Sweep<L, R> {
    #[inline(always)]
    fn new(rows: [L; R]) -> Self {
        Self { rows, window: [L::default(); R] }
    }

    /// Adds `limb` times the first `active` rows, and moves on by one column. Gives the sum for
    /// the column that it leaves.
    #[inline(always)]
    fn step(&mut self, limb: L, active: usize) -> L {
        let Self { rows, window } = self;
        let done = if active > 0 { window[0].add_low(rows[0], limb) } else { window[0] };
        for r in 0..R {
            window[r] = if r + 1 < R { window[r + 1] } else { L::default() };
            if r < active {
                window[r] = window[r].add_high(rows[r], limb);
            }
            if r + 1 < active {
                window[r] = window[r].add_low(rows[r + 1], limb);
            }
        }
        done
    }

    /// Goes along `factor`, adding to `columns`.
    #[inline(always)]
    fn along(mut self, factor: &[[L; R]], columns: &mut [[L; R]]) {
        let (columns, last) = columns.split_at_mut(factor.len());
        for (sums, block) in columns.iter_mut().zip(factor) {
            unrolled!(r < R, { sums[r] = self.step(block[r], R).add(sums[r]) });
        }
        unrolled!(r < R, { last[0][r] = self.window[r].add(last[0][r]) });
    }
}

/// Adds `a * b` to `columns`.
#[inline(always)]
pub(crate) fn multiply<L: Lanes, const R: usize>(
    columns: &mut [[L; R]],
    a: &[[L; R]],
    b: &[[L; R]],
) {
    for (at, &rows) in a.iter().enumerate() {
        Sweep::new(rows).along(b, &mut columns[at..]);
        if (at + 1) % L::ROOM == 0 {
            relieve(columns, at + 1);
        }
    }
}

/// Puts `a * a` in `columns`, which must be zero. Each product of two different limbs is taken
/// once, and a column is doubled when it has them all.
#[inline(always)]
pub(crate) fn square<L: Lanes, const R: usize>(columns: &mut [[L; R]], a: &[[L; R]]) {
    for (at, &rows) in a.iter().enumerate() {
        let [low, high, above @ ..] = &mut columns[2 * at..] else { unreachable!() };
        let mut sweep = Sweep::new(rows);
        unrolled!(r < R, { low[r] = doubled(sweep.step(rows[r], r).add(low[r]), &rows, r) });
        let Some((next, rest)) = a[at + 1..].split_first() else {
            unrolled!(r < R, { high[r] = doubled(sweep.window[r].add(high[r]), &rows, R + r) });
            return;
        };
        unrolled!(r < R, { high[r] = doubled(sweep.step(next[r], R).add(high[r]), &rows, R + r) });
        sweep.along(rest, above);
        if (at + 1) % (L::ROOM / 2) == 0 {
            relieve(columns, 2 * (at + 1));
        }
    }
}

/// Twice `column`, plus what the squares of `rows` put in that `place`.
#[inline(always)]
fn doubled<L: Lanes, const R: usize>(column: L, rows: &[L; R], place: usize) -> L {
    let (twice, limb) = (column.add(column), rows[place / 2]);
    if place.is_multiple_of(2) { twice.add_low(limb, limb) } else { twice.add_high(limb, limb) }
}

/// Clears all but the last block of the low half of `columns`. Each block moves up by one, times
/// `factor`, which is the inverse of a block's weight: so the sum keeps its residue.
#[inline(always)]
pub(crate) fn fold<L: Lanes, const R: usize>(columns: &mut [[L; R]], factor: &[[L; R]]) {
    relieve(columns, 0);
    for at in 1..factor.len() {
        let (lowest, mut carry) =
            (std::mem::replace(&mut columns[at - 1], [L::default(); R]), L::default());
        let mut sweep = Sweep::new(carried(lowest, &mut carry));
        sweep.window[0] = carry;
        sweep.along(factor, &mut columns[at..]);
        if at % L::ROOM == 0 {
            relieve(columns, at);
        }
    }
}

/// Montgomery's step for one block: adds the multiple of `modulus` that clears the first block of
/// `columns`, and moves the others to `result` as limbs. It leaves `columns` zero.
#[inline(always)]
pub(crate) fn divide<L: Lanes, const R: usize>(
    columns: &mut [[L; R]],
    modulus: &[[L; R]],
    inverse: &[L; R],
    result: &mut [[L; R]],
) {
    let (zero, blocks) = (L::default(), modulus.len());
    let (columns, result) = (&mut columns[..blocks + 1], &mut result[..blocks]);
    let mut sweep = Sweep::new(low_product(carried(columns[0], &mut { zero }), inverse, zero));
    let mut carry = zero;
    unrolled!(r < R, {
        carry = sweep.step(modulus[0][r], R).add(take(&mut columns[0][r])).add(carry).carry();
    });
    let (middle, last) = columns[1..].split_at_mut(blocks - 1);
    for ((sums, block), limbs) in middle.iter_mut().zip(&modulus[1..]).zip(result.iter_mut()) {
        unrolled!(r < R, {
            let sum = sweep.step(block[r], R).add(take(&mut sums[r])).add(carry);
            (limbs[r], carry) = (sum.limb(), sum.carry());
        });
    }
    unrolled!(r < R, { sweep.window[r] = sweep.window[r].add(take(&mut last[0][r])) });
    result[blocks - 1] = carried(sweep.window, &mut carry);
}

/// The lowest block of `a * b + addend`, as limbs.
#[inline(always)]
pub(crate) fn low_product<L: Lanes, const R: usize>(a: [L; R], b: &[L; R], addend: L) -> [L; R] {
    let mut low = [L::default(); R];
    let mut sweep = Sweep::new(a);
    unrolled!(r < R, { low[r] = sweep.step(b[r], R - r) });
    carried(low, &mut { addend })
}

/// Turns columns into limbs.
#[inline(always)]
pub(crate) fn carried<L: Lanes, const R: usize>(mut block: [L; R], carry: &mut L) -> [L; R] {
    unrolled!(r < R, {
        let sum = block[r].add(*carry);
        (block[r], *carry) = (sum.limb(), sum.carry());
    });
    block
}

/// Makes room in the middle columns, from block `first` on: each hands its carry to the next.
/// Those near the ends get too few products to need it.
#[inline(always)]
fn relieve<L: Lanes, const R: usize>(columns: &mut [[L; R]], first: usize) {
    let (start, end) = (first.max(L::ROOM / 2), (columns.len() + 1).saturating_sub(L::ROOM / 2));
    if start < end {
        let mut carry = L::default();
        for block in &mut columns[start..end] {
            unrolled!(r < R, {
                (block[r], carry) = (block[r].limb().add(carry), block[r].carry())
            });
        }
        columns[end][0] = columns[end][0].add(carry);
    }
}
