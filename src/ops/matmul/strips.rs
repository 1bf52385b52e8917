//! libtorch's fp32 product on a CPU, cut into strips that threads take as they come free.
//!
//! Left to itself, MKL gives each thread a fixed share and waits for the slowest, and is slow on a result as wide as
//! a vocabulary. It still does the dividing where there would be too few strips to go round.

use tch::Tensor;

use super::{Addend, whole};
use crate::device::{TensorExt, threads};
use crate::mesh::runs;

/// The least and the most lines in a strip. Narrower ones repack the other operand too often.
const STRIP: [usize; 2] = [96, 768];
/// Multiply-adds below which a product is not worth cutting up.
const MIN_WORK: usize = 1 << 20;

/// Sets `total` to `a b` plus the `addends`, or `adds` that to it.
pub fn multiply(total: &Tensor, a: &Tensor, b: &Tensor, addends: &[Addend], adds: bool) {
    multiply_one(total, a, b, adds);
    for Addend { columns, a, b } in addends {
        multiply_one(&total.columns(columns.clone()), a, b, true);
    }
}

fn multiply_one(total: &Tensor, a: &Tensor, b: &Tensor, adds: bool) {
    let (rows, columns, threads) = (a.row_count(), b.column_count(), threads::count());
    let (side, [least, most]) = (rows.max(columns), STRIP);
    if rows * columns * a.column_count() < MIN_WORK || side < 2 * threads * least {
        return whole(total, a, b, adds);
    }
    let width = if threads == 1 { most } else { (side / (3 * threads)).next_multiple_of(least / 2).clamp(least, most) };
    let strips = runs(side, width).map(|strip| match rows > columns {
        true => (total.rows(strip.clone()), a.rows(strip), b.shallow_clone()),
        false => (total.columns(strip.clone()), a.shallow_clone(), b.columns(strip)),
    });
    threads::for_each(strips, |(total, a, b)| whole(&total, &a, &b, adds));
}
