//! The gated activation between an expert's two products, with its bias and its routing weight fused in.
//!
//! ```text
//! gate, up = projected + bias[expert]       projected: [rows, 2 * width]
//! y        = weight * function(gate) * up   y: [rows, width]; weight: [rows]
//! ```
//!
//! The weight is applied here and not to the expert's output, so its gradient needs no saved copy of that output.

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use super::activation::{Activation, Operands};
use crate::device::TensorExt;

#[derive(Clone, Copy, Debug)]
pub struct Gating {
    pub function: Activation,
    pub clamp: Option<Clamp>,
}

/// gpt-oss's variant. The function gets `alpha * min(gate, limit)`, and multiplies `(clamp(up, ±limit) + 1) / alpha`.
#[derive(Clone, Copy, Debug)]
pub struct Clamp {
    pub alpha: f32,
    pub limit: f32,
}

pub struct ExpertActivation<'a> {
    pub gating: Gating,
    pub projected: &'a Tensor,
    /// In fp32.
    pub weights: &'a Tensor,
    pub bias: Option<ExpertBias>,
}

pub struct ExpertBias {
    /// `[experts, 2 * width]`.
    pub values: Tensor,
    /// The expert of each row.
    pub experts: Tensor,
}

pub struct Gradients {
    pub projected: Tensor,
    pub weights: Tensor,
}

impl ExpertActivation<'_> {
    pub fn forward(&self, kernels: &Kernels) -> Tensor {
        let output = match kernels {
            Kernels::Cpu => cpu::forward(self),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self),
            Kernels::Reference => {
                self.gating.function.forward(kernels, &self.clamped(self.biased())) * self.weights.unsqueeze(1)
            }
        };
        output.to_kind(self.projected.kind())
    }

    pub fn backward(&self, kernels: &Kernels, grad: &Tensor) -> Gradients {
        let grads = match kernels {
            Kernels::Cpu => cpu::backward(self, &grad.fp32()),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, grad),
            Kernels::Reference => self.reference_backward(&grad.fp32()),
        };
        Gradients { projected: grads.projected.to_kind(self.projected.kind()), ..grads }
    }

    fn width(&self) -> usize {
        self.projected.column_count() / 2
    }

    fn biased(&self) -> Operands {
        let biased = match &self.bias {
            Some(ExpertBias { values, experts }) => self.projected.fp32() + values.index_select(0, experts),
            None => self.projected.fp32(),
        };
        Operands::side_by_side(&biased, true)
    }

    fn clamped(&self, operands: Operands) -> Operands {
        let Some(Clamp { alpha, limit }) = self.gating.clamp else { return operands };
        let alpha = f64::from(alpha);
        let limit = f64::from(limit);
        Operands {
            input: operands.input.clamp_max(limit) * alpha,
            multiplier: operands.multiplier.map(|up| (up.clamp(-limit, limit) + 1.0) / alpha),
        }
    }

    fn reference_backward(&self, grad: &Tensor) -> Gradients {
        let function = self.gating.function;
        let operands = self.clamped(self.biased());
        let weights = (function.forward(&Kernels::Reference, &operands) * grad).sum_dim_intlist(1, false, Kind::Float);
        let mut projected = self.projected.fp32().empty_like();
        let grads = Operands::side_by_side(&projected, true);
        function.backward(&Kernels::Reference, &operands, &(grad * self.weights.unsqueeze(1)), &grads);
        if let Some(Clamp { alpha, limit }) = self.gating.clamp {
            let Operands { input: gate, multiplier: up } = self.biased();
            let gate_slopes = gate.le(f64::from(limit)) * f64::from(alpha);
            let up_slopes = up.expect("it is gated").abs().le(f64::from(limit)) / f64::from(alpha);
            projected *= Tensor::cat(&[gate_slopes, up_slopes], 1);
        }
        Gradients { projected, weights }
    }
}
