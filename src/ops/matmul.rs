//! Matrix products, which are libtorch's on every device.
//!
//! Most CPUs have no half-precision arithmetic, and libtorch's emulation is up to 100 times slower than fp32. So
//! there the operands are widened and the result is rounded, which is what a GPU's fp32 accumulator gives.

use tch::{Device, Kind, Tensor};

use crate::device::{TensorExt, empty, threads};
use crate::mesh::runs;

/// The least and the most lines in a strip of a CPU's product. Narrower ones repack the other operand too often.
const STRIP: [usize; 2] = [96, 768];
/// Multiply-adds below which a product is not worth cutting up.
const LEAST_WORK: usize = 1 << 20;

fn is_emulated(operand: &Tensor) -> bool {
    operand.device() == Device::Cpu && operand.kind() != Kind::Float
}

/// `a b`, plus `bias` on every row.
pub fn product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Tensor {
    if is_emulated(a) {
        return product(&a.fp32(), &b.fp32(), bias.map(Tensor::fp32).as_ref()).to_kind(a.kind());
    }
    if a.device() == Device::Cpu {
        let total = empty([a.row_count(), b.column_count()], a.options());
        bias.into_iter().for_each(|bias| total.assign(bias));
        on_cpu(&total, a, b, bias.is_some());
        return total;
    }
    bias.map_or_else(|| a.mm(b), |bias| bias.addmm(a, b))
}

/// `total += a b`. `total` has the operands' type, or is fp32, and then the product is never rounded.
pub fn add_product(total: &Tensor, a: &Tensor, b: &Tensor) {
    if is_emulated(a) {
        super::cpu::in_fp32(total, |total| add_product(total, &a.fp32(), &b.fp32()));
    } else if a.device() == Device::Cpu {
        on_cpu(total, a, b, true);
    } else if total.kind() == a.kind() {
        drop(total.addmm_out(total, a, b));
    } else {
        // As the result is the first term itself, libtorch copies nothing, and cuBLAS adds in place.
        drop(total.addmm_dtype_out(total, a, b, Kind::Float));
    }
}

/// `total = a b`, for an fp32 `total` whose contents may be anything.
pub fn set_product(total: &Tensor, a: &Tensor, b: &Tensor) {
    if a.device() == Device::Cpu {
        on_cpu(total, &a.fp32(), &b.fp32(), false);
    } else if a.kind() == Kind::Float {
        drop(a.mm_out(total, b));
    } else {
        drop(a.mm_dtype_out(total, b, Kind::Float));
    }
}

/// Cuts the result's longer side into strips, which threads take as they come free.
///
/// Left to itself, MKL gives each thread a fixed share and waits for the slowest, and is slow on a result as wide as
/// a vocabulary. It still does the dividing where there would be too few strips to go round.
fn on_cpu(total: &Tensor, a: &Tensor, b: &Tensor, adds: bool) {
    let multiply = |total: &Tensor, a: &Tensor, b: &Tensor| {
        drop(if adds { total.addmm_out(total, a, b) } else { a.mm_out(total, b) })
    };
    let (rows, columns, threads) = (a.row_count(), b.column_count(), threads::count());
    let (side, [least, most]) = (rows.max(columns), STRIP);
    if rows * columns * a.column_count() < LEAST_WORK || side < 2 * threads * least {
        return multiply(total, a, b);
    }
    let width = if threads == 1 { most } else { (side / (3 * threads)).next_multiple_of(least / 2).clamp(least, most) };
    let strips = runs(side, width).map(|strip| match rows > columns {
        true => (total.rows(strip.clone()), a.rows(strip), b.shallow_clone()),
        false => (total.columns(strip.clone()), a.shallow_clone(), b.columns(strip)),
    });
    threads::for_each(strips, |(total, a, b)| multiply(&total, &a, &b));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cases::{Inputs, relative_error};

    #[test]
    fn strips_add_up_to_the_whole_product() {
        let (inputs, long) =
            (Inputs { kind: Kind::Float, device: Device::Cpu }, 3001 + 2 * (threads::count() * STRIP[0]) as i64);
        for (rows, columns) in [(long, 13), (13, long)] {
            let (a, b, bias) = (
                inputs.normal("a", &[40, rows]).tr(),
                inputs.normal("b", &[40, columns]),
                inputs.normal("bias", &[columns]),
            );
            let (want, wider) = (a.mm(&b), Tensor::full([rows, columns + 2], f64::NAN, a.options()));
            let total = wider.narrow(1, 1, columns);
            set_product(&total, &a, &b);
            add_product(&total, &a, &b);
            assert!(relative_error(&total, &(&want * 2)) < 1e-6);
            assert_eq!(wider.isnan().sum(Kind::Int64).int64_value(&[]), 2 * rows);
            assert!(relative_error(&product(&a, &b, Some(&bias)), &(want + bias)) < 1e-6);
        }
    }
}
