//! The right operand of a grouped product, which may be quantised.

use tch::{Kind, Tensor};

use crate::ops::{Kernels, nf4};

/// One matrix, or a stack that has one for each group.
pub enum Matrices {
    Plain(Tensor),
    /// Packed rows of this many `columns`. They are unpacked only for the product that needs them.
    Nf4 {
        packed: Tensor,
        columns: usize,
        is_transposed: bool,
    },
}

impl From<&Tensor> for Matrices {
    fn from(stack: &Tensor) -> Self {
        Self::Plain(stack.shallow_clone())
    }
}

impl Matrices {
    pub fn transposed(self) -> Self {
        match self {
            Self::Plain(stack) => Self::Plain(stack.mt()),
            Self::Nf4 { packed, columns, is_transposed } => {
                Self::Nf4 { packed, columns, is_transposed: !is_transposed }
            }
        }
    }

    pub(super) fn of_group(&self, group: i64) -> Self {
        match *self {
            Self::Plain(ref stack) => Self::Plain(stack.get(group)),
            Self::Nf4 { ref packed, columns, is_transposed } => {
                Self::Nf4 { packed: packed.get(group), columns, is_transposed }
            }
        }
    }

    /// The columns of each matrix in a stack.
    pub(super) fn column_count(&self) -> usize {
        match self {
            Self::Plain(stack) => stack.size()[2] as usize,
            Self::Nf4 { packed, is_transposed: true, .. } => packed.size()[1] as usize,
            Self::Nf4 { columns, .. } => *columns,
        }
    }

    pub(super) fn values(self, kernels: &Kernels, kind: Kind) -> Tensor {
        match self {
            Self::Plain(values) => values,
            Self::Nf4 { packed, columns, is_transposed } => {
                let values = nf4::unpack(kernels, &packed.flatten(0, -2), columns, kind);
                let values = values.unflatten(0, &packed.size()[..packed.dim() - 1]);
                if is_transposed { values.mt() } else { values }
            }
        }
    }
}
