//! Adds up each token's rows, which lie sorted by expert.
//!
//! ```text
//! y[token] = sum over choices of rows[positions[token, choice]]    rows: [tokens * top_k, width]
//! ```
//!
//! This is also the backward pass of copying each token to its experts. It gathers, so its sums have a fixed order.

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::TensorExt;

/// `positions` is `[tokens, top_k]`, and contiguous.
pub fn combine(kernels: &Kernels, rows: &Tensor, positions: &Tensor) -> Tensor {
    let sums = match kernels {
        Kernels::Cpu => cpu::combine(&rows.fp32(), positions),
        Kernels::Cuda(gpu) => cuda::combine(&**gpu, rows, positions),
        Kernels::Reference => {
            let by_token = rows.index_select(0, &positions.view([-1])).unflatten(0, positions.size());
            by_token.sum_dim_intlist(1, false, Kind::Float)
        }
    };
    sums.to_kind(rows.kind())
}
