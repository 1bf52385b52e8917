//! The sum of squares, from which the gradient norm is computed.
//!
//! ```text
//! total += sum(values^2)    values: [length] in fp32; total: one value in fp64
//! ```

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::TensorExt;

/// Adds the squares of a flat fp32 tensor to `total`, one fp64 value on the same device.
pub fn add_squares(kernels: &Kernels, total: &Tensor, values: &Tensor) {
    match kernels {
        Kernels::Cpu => cpu::add_squares(total, values),
        Kernels::Cuda(gpu) => cuda::add_squares(&**gpu, total, values),
        Kernels::Reference => total.accumulate(&values.square().sum(Kind::Double)),
    }
}
