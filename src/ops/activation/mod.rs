//! The MLP's activation function.
//!
//! ```text
//! SwiGLU  y = gate * sigmoid(gate) * up    x = [gate | up]: [tokens, 2 * width]
//! ReLU    y = max(x, 0)                    x: [tokens, width]
//! GELU    y = x * normal_cdf(x)            x: [tokens, width]
//! ```
//!
//! `y` is `[tokens, width]`. The backward pass needs only `x`.

mod cpu;
mod cuda;

use tch::Tensor;

use super::Kernels;
use crate::device::TensorExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// The input has the gate projection's columns and then the up projection's.
    SwiGlu,
    Relu,
    /// The exact form, with the error function.
    Gelu,
}

impl Activation {
    /// How many input columns make one output column.
    pub fn inputs(self) -> usize {
        if self == Self::SwiGlu { 2 } else { 1 }
    }

    pub fn forward(self, kernels: &Kernels, x: &Tensor) -> Tensor {
        match kernels {
            Kernels::Cpu => cpu::forward(self, &x.fp32()).to_kind(x.kind()),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self, x),
            Kernels::Reference => self.reference_forward(&x.fp32()).to_kind(x.kind()),
        }
    }

    /// `x` is the forward pass's input.
    pub fn backward(self, kernels: &Kernels, x: &Tensor, grad: &Tensor) -> Tensor {
        match kernels {
            Kernels::Cpu => cpu::backward(self, &x.fp32(), &grad.fp32()).to_kind(x.kind()),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, x, grad),
            Kernels::Reference => self.reference_backward(&x.fp32(), &grad.fp32()).to_kind(x.kind()),
        }
    }

    fn reference_forward(self, x: &Tensor) -> Tensor {
        match self {
            Self::SwiGlu => {
                let (gate, up) = split_gate_up(x);
                gate.silu() * up
            }
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu("none"),
        }
    }

    fn reference_backward(self, x: &Tensor, grad: &Tensor) -> Tensor {
        match self {
            Self::SwiGlu => {
                let (gate, up) = split_gate_up(x);
                Tensor::cat(&[gate.silu_backward(&(grad * up)), grad * gate.silu()], 1)
            }
            Self::Relu => grad * x.gt(0),
            Self::Gelu => x.gelu_backward(grad, "none"),
        }
    }
}

fn split_gate_up(x: &Tensor) -> (Tensor, Tensor) {
    let width = x.column_count() / 2;
    (x.columns(0..width), x.columns(width..2 * width))
}
