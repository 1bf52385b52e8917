//! Matrix products, which are libtorch's on every device.
//!
//! Most CPUs have no half-precision arithmetic, and libtorch's emulation is up to 100 times slower than fp32. So
//! there the operands are widened and the result is rounded, which is what a GPU's fp32 accumulator gives.

use tch::{Device, Kind, Tensor};

use crate::device::TensorExt;

fn is_emulated(operand: &Tensor) -> bool {
    operand.device() == Device::Cpu && operand.kind() != Kind::Float
}

/// `a b`, plus `bias` on every row.
pub fn product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Tensor {
    if is_emulated(a) {
        return product(&a.fp32(), &b.fp32(), bias.map(Tensor::fp32).as_ref()).to_kind(a.kind());
    }
    bias.map_or_else(|| a.mm(b), |bias| bias.addmm(a, b))
}

/// `total += a b`. `total` has the operands' type, or is fp32, and then the product is never rounded.
pub fn add_product(total: &Tensor, a: &Tensor, b: &Tensor) {
    if is_emulated(a) {
        super::cpu::in_fp32(total, |total| add_product(total, &a.fp32(), &b.fp32()));
    } else if total.kind() == a.kind() {
        drop(total.addmm_out(total, a, b));
    } else {
        // As the result is the first term itself, libtorch copies nothing, and cuBLAS adds in place.
        drop(total.addmm_dtype_out(total, a, b, Kind::Float));
    }
}

/// `total = a b`, for an fp32 `total` whose contents may be anything.
pub fn set_product(total: &Tensor, a: &Tensor, b: &Tensor) {
    if a.device() == Device::Cpu || a.kind() == Kind::Float {
        drop(a.fp32().mm_out(total, &b.fp32()));
    } else {
        drop(a.mm_dtype_out(total, b, Kind::Float));
    }
}
