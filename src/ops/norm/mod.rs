//! RMS norm and layer norm, fused with the residual add that comes before them.

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::TensorExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// Also subtracts the mean, and has a bias.
    Layer,
}

pub struct Norm<'a> {
    pub kind: NormKind,
    pub eps: f64,
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
}

pub struct Saved {
    /// `x + added`, rounded to their precision: what was normalised.
    pub input: Tensor,
    /// `[tokens, 2]` in fp32: each row's mean (0 for RMS) and reciprocal deviation.
    pub moments: Tensor,
}

pub struct Gradients {
    pub input: Tensor,
    /// `[2, width]` in fp32: the weight's gradient and the bias's. Absent unless asked for.
    pub parameters: Option<Tensor>,
}

impl Norm<'_> {
    /// Normalises `x + added`.
    pub fn forward(&self, kernels: &Kernels, x: &Tensor, added: Option<&Tensor>) -> (Tensor, Saved) {
        match kernels {
            // A rank may hold none of a short micro-batch's tokens.
            Kernels::Cpu if x.numel() > 0 => cpu::forward(self, x, added),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self, x, added),
            _ => self.reference_forward(x, added),
        }
    }

    /// The gradient of `x + added`, with `bypass` added: the gradient that reaches that sum by the residual path.
    pub fn backward(
        &self,
        kernels: &Kernels,
        saved: &Saved,
        grad: &Tensor,
        bypass: Option<&Tensor>,
        trained: bool,
    ) -> Gradients {
        match kernels {
            Kernels::Cpu if grad.numel() > 0 => cpu::backward(self, saved, grad, bypass, trained),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, saved, grad, bypass, trained),
            _ => self.reference_backward(saved, grad, bypass, trained),
        }
    }

    /// What layer norm subtracts from each row, and RMS norm does not.
    fn centre(&self, rows: &Tensor) -> Tensor {
        let mean = rows.mean_dim(1, true, Kind::Float);
        if self.kind == NormKind::Layer { mean } else { mean.zeros_like() }
    }

    fn reference_forward(&self, x: &Tensor, added: Option<&Tensor>) -> (Tensor, Saved) {
        let input = added.map_or_else(|| x.shallow_clone(), |added| x + added);
        let mean = self.centre(&input.fp32());
        let centred = input.fp32() - &mean;
        let scale = (centred.square().mean_dim(1, true, Kind::Float) + self.eps).rsqrt();
        let mut output = centred * &scale * self.weight;
        if let Some(bias) = self.bias {
            output += bias;
        }
        (output.to_kind(x.kind()), Saved { input, moments: Tensor::cat(&[mean, scale], 1) })
    }

    fn reference_backward(&self, saved: &Saved, grad: &Tensor, bypass: Option<&Tensor>, trained: bool) -> Gradients {
        let (mean, scale) = (saved.moments.columns(0..1), saved.moments.columns(1..2));
        let unit = (saved.input.fp32() - mean) * &scale;
        let weighted = grad.fp32() * self.weight;
        let along_unit = (&weighted * &unit).mean_dim(1, true, Kind::Float);
        let mut input = (&weighted - self.centre(&weighted) - &unit * along_unit) * scale;
        if let Some(bypass) = bypass {
            input += bypass;
        }
        let parameters =
            trained.then(|| Tensor::stack(&[unit * grad, grad.fp32()], 0).sum_dim_intlist(1, false, Kind::Float));
        Gradients { input: input.to_kind(grad.kind()), parameters }
    }
}
