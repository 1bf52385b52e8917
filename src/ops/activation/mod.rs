//! Activation functions, on their own or as gates.
//!
//! ```text
//! y = function(input) * multiplier    all three: [tokens, width]
//! ```
//!
//! Without a multiplier this is a plain activation. With SiLU and the up projection as the multiplier, it is SwiGLU.
//! The backward pass needs only the operands.

pub(super) mod cpu;
mod cuda;

use tch::Tensor;

use super::Kernels;
use crate::device::TensorExt;

/// `kernels.cu` has the same variants, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(i32)]
pub enum Activation {
    Silu,
    Relu,
    /// The exact form, with the error function.
    Gelu,
    /// The approximation with tanh, which GPT-2 and Gemma use.
    GeluTanh,
    Sigmoid,
}

/// The op's operands, or where their gradients go. Each may be some of the columns of a wider matrix.
pub struct Operands {
    pub input: Tensor,
    pub multiplier: Option<Tensor>,
}

impl Operands {
    pub fn gated(gate: &Tensor, multiplier: &Tensor) -> Self {
        Self { input: gate.shallow_clone(), multiplier: Some(multiplier.shallow_clone()) }
    }

    /// Views a matrix that has the input's columns and then, if it `is_gated`, as many of the multiplier.
    pub fn side_by_side(matrix: &Tensor, is_gated: bool) -> Self {
        if !is_gated {
            return Self { input: matrix.shallow_clone(), multiplier: None };
        }
        let width = matrix.column_count() / 2;
        Self::gated(&matrix.columns(0..width), &matrix.columns(width..2 * width))
    }

    fn fp32(&self) -> Self {
        Self { input: self.input.fp32(), multiplier: self.multiplier.as_ref().map(Tensor::fp32) }
    }

    fn multiply(&self, values: Tensor) -> Tensor {
        match &self.multiplier {
            Some(multiplier) => values * multiplier,
            None => values,
        }
    }
}

impl Activation {
    pub fn forward(self, kernels: &Kernels, operands: &Operands) -> Tensor {
        let output = match kernels {
            Kernels::Cpu => cpu::forward(self, &operands.fp32()),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self, operands),
            Kernels::Reference => operands.multiply(self.reference_function(&operands.input.fp32())),
        };
        output.to_kind(operands.input.kind())
    }

    /// Fills `grads` from `grad`, the gradient of the output.
    pub fn backward(self, kernels: &Kernels, operands: &Operands, grad: &Tensor, grads: &Operands) {
        match kernels {
            Kernels::Cpu => cpu::backward(self, &operands.fp32(), &grad.fp32(), grads),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, operands, grad, grads),
            Kernels::Reference => {
                let input = operands.input.fp32();
                grads.input.assign(&self.reference_backward(&input, &operands.multiply(grad.fp32())));
                if let Some(grad_multiplier) = &grads.multiplier {
                    grad_multiplier.assign(&(self.reference_function(&input) * grad));
                }
            }
        }
    }

    fn reference_function(self, x: &Tensor) -> Tensor {
        match self {
            Self::Silu => x.silu(),
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu("none"),
            Self::GeluTanh => x.gelu("tanh"),
            Self::Sigmoid => x.sigmoid(),
        }
    }

    fn reference_backward(self, x: &Tensor, grad: &Tensor) -> Tensor {
        match self {
            Self::Silu => x.silu_backward(grad),
            Self::Relu => grad * x.gt(0),
            Self::Gelu => x.gelu_backward(grad, "none"),
            Self::GeluTanh => x.gelu_backward(grad, "tanh"),
            Self::Sigmoid => Tensor::sigmoid_backward(grad, &x.sigmoid()),
        }
    }
}
