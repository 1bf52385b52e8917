//! A weight gradient that is not computed yet.

use tch::{Kind, Tensor};

use crate::device::TensorExt;
use crate::ops::{Kernels, matmul};

/// One term of a local parameter's gradient, as the tensors to compute it from.
///
/// This lets ZeRO compute it straight into a bucket, and lets a zero-bubble schedule defer it until the rank would
/// otherwise be idle.
pub enum WeightGradient {
    /// `grad_output^T input`.
    Product { kernels: Kernels, grad_output: Tensor, input: Tensor },
    /// The sum of a matrix's rows.
    RowSum(Tensor),
    /// Each row of `values`, added to the row that `rows` names.
    Scatter { rows: Tensor, values: Tensor },
}

impl WeightGradient {
    /// Adds this term to an fp32 gradient.
    pub fn add_to(self, mut gradient: Tensor) {
        match self {
            Self::Product { kernels, grad_output, input } => {
                matmul::add_product(&kernels, &gradient, &grad_output.tr(), &input);
            }
            Self::RowSum(rows) => gradient.accumulate(&rows.sum_dim_intlist(0, false, Kind::Float)),
            Self::Scatter { rows, values } => drop(gradient.index_add_(0, &rows, &values.fp32())),
        }
    }

    /// Overwrites an uninitialised fp32 gradient with this term. A product then needs no pass to zero it first.
    pub fn write_to(self, mut gradient: Tensor) {
        match self {
            Self::Product { kernels, grad_output, input } => {
                matmul::set_product(&kernels, &gradient, &grad_output.tr(), &input);
            }
            Self::RowSum(_) | Self::Scatter { .. } => self.add_to(gradient.zero_()),
        }
    }
}
