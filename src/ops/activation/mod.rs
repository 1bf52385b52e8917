//! The MLP's non-linearity.

mod cpu;
mod cuda;

use tch::Tensor;

use super::Kernels;
use crate::device::TensorExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`, of an input whose columns are the gate's and then up's.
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
                let (gate, up) = halves(x);
                gate.silu() * up
            }
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu("none"),
        }
    }

    fn reference_backward(self, x: &Tensor, grad: &Tensor) -> Tensor {
        match self {
            Self::SwiGlu => {
                let (gate, up) = halves(x);
                Tensor::cat(&[gate.silu_backward(&(grad * up)), grad * gate.silu()], 1)
            }
            Self::Relu => grad * x.gt(0),
            Self::Gelu => x.gelu_backward(grad, "none"),
        }
    }
}

fn halves(x: &Tensor) -> (Tensor, Tensor) {
    let width = x.column_count() / 2;
    (x.columns(0..width), x.columns(width..2 * width))
}
