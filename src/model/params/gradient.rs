//! A weight gradient that is not computed yet.

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::device::TensorExt;
use crate::ops::matmul::grouped::{self, RowGroups};
use crate::ops::{Kernels, matmul};

/// One term of a local parameter's gradient, as the tensors to compute it from.
///
/// This lets ZeRO compute it straight into a bucket, and lets a zero-bubble schedule defer it until the rank would
/// otherwise be idle.
pub enum WeightGradient {
    /// `grad_output^T input`.
    Product { kernels: Kernels, grad_output: Tensor, input: Tensor },
    /// The same for each expert, from that expert's group of rows.
    GroupedProduct { kernels: Kernels, groups: Rc<RowGroups>, grad_output: Tensor, input: Tensor },
    /// The sum of a tensor's rows, which may be matrices.
    RowSum(Tensor),
    /// Each row of `values`, added to the row that `rows` names. A vector is cut into rows of that width.
    Scatter { rows: Tensor, values: Tensor },
    /// A term that no schedule may defer, because no memory was planned for its tensors.
    NonDeferrable(Box<Self>),
}

impl WeightGradient {
    /// Adds this term to an fp32 gradient.
    pub fn add_to(self, gradient: Tensor) {
        match self {
            Self::Product { kernels, grad_output, input } => {
                matmul::add_product(&kernels, &gradient, &grad_output.tr(), &input);
            }
            Self::GroupedProduct { kernels, groups, grad_output, input } => {
                grouped::matrix_gradient(&kernels, &groups, &gradient, &grad_output, &input, true);
            }
            Self::RowSum(rows) => gradient.accumulate(&rows.sum_dim_intlist(0, false, Kind::Float)),
            Self::Scatter { rows, values } => {
                drop(gradient.view([-1, values.column_count() as i64]).index_add_(0, &rows, &values.fp32()));
            }
            Self::NonDeferrable(term) => term.add_to(gradient),
        }
    }

    /// Overwrites an uninitialised fp32 gradient with this term. A product then needs no pass to zero it first.
    pub fn write_to(self, mut gradient: Tensor) {
        match self {
            Self::Product { kernels, grad_output, input } => {
                matmul::set_product(&kernels, &gradient, &grad_output.tr(), &input);
            }
            Self::GroupedProduct { kernels, groups, grad_output, input } => {
                grouped::matrix_gradient(&kernels, &groups, &gradient, &grad_output, &input, false);
            }
            Self::RowSum(_) | Self::Scatter { .. } => self.add_to(gradient.zero_()),
            Self::NonDeferrable(term) => term.write_to(gradient),
        }
    }
}
