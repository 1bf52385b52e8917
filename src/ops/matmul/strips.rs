//! libtorch's fp32 product on a CPU, cut into strips. Each thread takes another strip when it is free.
//!
//! Left to itself, MKL gives each thread a fixed part and waits for the slowest, and is slow on a result as wide as
//! a vocabulary. MKL still divides the work where there would be too few strips for all the threads.

use tch::Tensor;

use super::{Addend, torch_product};
use crate::device::{TensorExt, threads};
use crate::mesh::runs;

/// The bounds on a strip's rows or columns. Narrower strips would repack the other operand too often.
const MIN_STRIP: usize = 96;
const MAX_STRIP: usize = 768;
/// Multiply-adds below which a product is not worth cutting up.
const MIN_WORK: usize = 1 << 20;

/// Some rows or columns of the result, and the operands that give them.
struct Strip {
    out: Tensor,
    a: Tensor,
    b: Tensor,
}

/// Sets `out` to `a b` plus the `addends`, or adds that to it if `accumulate` is set.
pub fn multiply(out: &Tensor, a: &Tensor, b: &Tensor, addends: &[Addend], accumulate: bool) {
    multiply_one(out, a, b, accumulate);
    for Addend { columns, a, b } in addends {
        multiply_one(&out.columns(columns.clone()), a, b, true);
    }
}

fn multiply_one(out: &Tensor, a: &Tensor, b: &Tensor, accumulate: bool) {
    let rows = a.row_count();
    let columns = b.column_count();
    let threads = threads::count();
    let side = rows.max(columns);
    if rows * columns * a.column_count() < MIN_WORK || side < 2 * threads * MIN_STRIP {
        return torch_product(out, a, b, accumulate);
    }
    let width = if threads == 1 {
        MAX_STRIP
    } else {
        (side / (3 * threads)).next_multiple_of(MIN_STRIP / 2).clamp(MIN_STRIP, MAX_STRIP)
    };
    let strips = runs(side, width).map(|strip| {
        if rows > columns {
            Strip { out: out.rows(strip.clone()), a: a.rows(strip), b: b.shallow_clone() }
        } else {
            Strip { out: out.columns(strip.clone()), a: a.shallow_clone(), b: b.columns(strip) }
        }
    });
    threads::for_each(strips, |strip| torch_product(&strip.out, &strip.a, &strip.b, accumulate));
}
