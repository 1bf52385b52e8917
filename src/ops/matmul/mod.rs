//! Matrix products. They are libtorch's, except on the CPUs where [`packed`] is faster.
//!
//! Most CPUs have no half-precision arithmetic, and libtorch's emulation is up to 100 times slower than fp32. So
//! there the operands are widened and the result is rounded, which is what a GPU's fp32 accumulator gives.

#[cfg(target_arch = "x86_64")]
pub(super) mod packed;
mod strips;
#[cfg(test)]
mod tests;

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Kernels;
use crate::device::{TensorExt, empty};

/// A narrow product that is added to some of a wide one's columns, as a LoRA adapter's is.
pub struct Addend {
    pub columns: Range<usize>,
    pub a: Tensor,
    pub b: Tensor,
}

/// `a b`, plus `bias` on every row, plus the `addends`.
pub fn product(kernels: &Kernels, a: &Tensor, b: &Tensor, bias: Option<&Tensor>, addends: &[Addend]) -> Tensor {
    let shape = [a.row_count(), b.column_count()];
    if a.device() == Device::Cpu {
        let total = empty(shape, (Kind::Float, Device::Cpu));
        bias.into_iter().for_each(|bias| total.assign(bias));
        on_cpu(kernels, &total, a, b, addends, bias.is_some());
        return total.to_kind(a.kind());
    }
    if tile_all_columns(addends, shape[1]) {
        return after_addends(a, b, bias, addends);
    }
    let total = bias.map_or_else(|| a.mm(b), |bias| bias.addmm(a, b));
    addends.iter().for_each(|Addend { columns, a, b }| whole(&total.columns(columns.clone()), a, b, true));
    total
}

/// `total += a b`, for an fp32 `total`. The product is never rounded to the operands' type.
pub fn add_product(kernels: &Kernels, total: &Tensor, a: &Tensor, b: &Tensor) {
    if a.device() == Device::Cpu { on_cpu(kernels, total, a, b, &[], true) } else { whole(total, a, b, true) }
}

/// `total = a b`, for an fp32 `total` whose contents may be anything.
pub fn set_product(kernels: &Kernels, total: &Tensor, a: &Tensor, b: &Tensor) {
    if a.device() == Device::Cpu { on_cpu(kernels, total, a, b, &[], false) } else { whole(total, a, b, false) }
}

/// One call of libtorch's. Only a GPU takes a `total` that is wider than the operands.
fn whole(total: &Tensor, a: &Tensor, b: &Tensor, adds: bool) {
    // As the result is the first term itself, libtorch copies nothing, and the product is added in place.
    drop(match (adds, total.kind() == a.kind()) {
        (true, true) => total.addmm_out(total, a, b),
        (true, false) => total.addmm_dtype_out(total, a, b, Kind::Float),
        (false, true) => a.mm_out(total, b),
        (false, false) => a.mm_dtype_out(total, b, Kind::Float),
    });
}

fn tile_all_columns(addends: &[Addend], width: usize) -> bool {
    let end = addends.iter().try_fold(0, |end, addend| (addend.columns.start == end).then_some(addend.columns.end));
    !addends.is_empty() && end == Some(width)
}

/// A narrow product is bound by memory, and a wide one by arithmetic. So the addends only write the result, and the
/// reading is left to the wide product, where it costs nothing.
fn after_addends(a: &Tensor, b: &Tensor, bias: Option<&Tensor>, addends: &[Addend]) -> Tensor {
    let total = empty([a.row_count(), b.column_count()], a.options());
    for Addend { columns, a, b } in addends {
        let place = total.columns(columns.clone());
        match bias {
            Some(bias) => drop(bias.rows(columns.clone()).addmm_out(&place, a, b)),
            None => whole(&place, a, b, false),
        }
    }
    whole(&total, a, b, true);
    total
}

#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn on_cpu(kernels: &Kernels, total: &Tensor, a: &Tensor, b: &Tensor, addends: &[Addend], adds: bool) {
    let widened = |Addend { columns, a, b }: &Addend| Addend { columns: columns.clone(), a: a.fp32(), b: b.fp32() };
    let (a, b, addends) = (a.fp32(), b.fp32(), Vec::from_iter(addends.iter().map(widened)));
    #[cfg(target_arch = "x86_64")]
    if matches!(kernels, Kernels::Cpu)
        && let Some(vectors) = packed::Vectors::widest()
        && packed::suits(total, &a, &addends)
    {
        return packed::multiply(vectors, total, &a, &b, &addends, adds);
    }
    strips::multiply(total, &a, &b, &addends, adds);
}
