//! RMS norm and layer norm, fused with the residual add that comes before them.
//!
//! ```text
//! input      = x + residual                          [tokens, width]
//! mean       = row_mean(input), or 0 for RMS norm    [tokens]
//! rstd       = 1 / sqrt(row_mean((input - mean)^2) + eps)
//! normalised = (input - mean) * rstd
//! output     = normalised * (offset + weight) + bias    weight, bias: [width]
//!
//! weighted    = grad * (offset + weight)
//! centre      = row_mean(weighted), or 0 for RMS norm
//! projection  = row_mean(weighted * normalised)
//! grad_input  = (weighted - centre - normalised * projection) * rstd + grad_residual
//! grad_weight = sum over tokens of grad * normalised
//! grad_bias   = sum over tokens of grad
//! ```

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use super::cpu::ROWS_PER_TASK;
use crate::device::{TensorExt, empty};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// Layer norm also subtracts the mean, and has a bias.
    Layer,
}

pub struct Norm<'a> {
    pub kind: NormKind,
    pub eps: f64,
    pub weight: &'a Tensor,
    /// It is added to the weight in fp32, since half precision would lose most of a small weight beside a 1.
    pub weight_offset: f64,
    pub bias: Option<&'a Tensor>,
}

pub struct Saved {
    /// What was normalised: `x + residual`, rounded to their precision.
    pub input: Tensor,
    /// `[tokens, 2]` in fp32: each row's mean (0 for RMS) and `rstd`.
    pub moments: Tensor,
}

pub struct Gradients {
    pub input: Tensor,
    /// `[2, width]` in fp32: the weight's gradient and the bias's. It is None unless the norm is trained.
    pub parameters: Option<Tensor>,
}

/// The most partial sums of the parameters' gradients that a kernel holds for this many `rows`.
pub fn max_partial_sums(rows: usize) -> usize {
    rows.div_ceil(ROWS_PER_TASK)
}

impl Norm<'_> {
    /// Normalises `x + residual`.
    pub fn forward(&self, kernels: &Kernels, x: &Tensor, residual: Option<&Tensor>) -> (Tensor, Saved) {
        match kernels {
            // A rank may hold none of a short micro-batch's tokens.
            Kernels::Cpu if x.numel() > 0 => cpu::forward(self, x, residual),
            Kernels::Cuda(gpu) => {
                let x = x.contiguous();
                let output = x.empty_like();
                let saved = cuda::forward(&**gpu, self, &x, residual, &output);
                (output, saved)
            }
            _ => self.reference_forward(x, residual),
        }
    }

    /// Returns the gradient of `x + residual`. That includes `grad_residual`, which comes by the residual path.
    pub fn backward(
        &self,
        kernels: &Kernels,
        saved: &Saved,
        grad: &Tensor,
        grad_residual: Option<&Tensor>,
        trained: bool,
    ) -> Gradients {
        match kernels {
            Kernels::Cpu if grad.numel() > 0 => cpu::backward(self, saved, grad, grad_residual, trained),
            Kernels::Cuda(gpu) => {
                let grad = grad.contiguous();
                let input = grad.empty_like();
                let parameters = cuda::backward(&**gpu, self, saved, [&grad, &input], grad_residual, trained);
                Gradients { input, parameters }
            }
            _ => self.reference_backward(saved, grad, grad_residual, trained),
        }
    }

    /// Normalises each head of `[tokens, heads * width]`, which may be some of the columns of a wider matrix.
    pub fn forward_in_place(&self, kernels: &Kernels, heads: &Tensor) -> Saved {
        if let Kernels::Cuda(gpu) = kernels {
            return cuda::forward(&**gpu, self, heads, None, heads);
        }
        let (output, saved) = self.forward(kernels, &self.copy_by_head(heads), None);
        heads.assign(&output.view_as(heads));
        saved
    }

    /// Replaces the gradient of the normalised heads with that of the input. Returns [`Gradients::parameters`].
    pub fn backward_in_place(&self, kernels: &Kernels, saved: &Saved, grad: &Tensor, trained: bool) -> Option<Tensor> {
        if let Kernels::Cuda(gpu) = kernels {
            return cuda::backward(&**gpu, self, saved, [grad, grad], None, trained);
        }
        let Gradients { input, parameters } = self.backward(kernels, saved, &self.copy_by_head(grad), None, trained);
        grad.assign(&input.view_as(grad));
        parameters
    }

    fn copy_by_head(&self, heads: &Tensor) -> Tensor {
        let width = self.weight.numel();
        let copy = empty([heads.numel() / width, width], heads.options());
        copy.view_as(heads).assign(heads);
        copy
    }

    fn offset_weight(&self) -> Tensor {
        if self.weight_offset == 0.0 { self.weight.fp32() } else { self.weight.fp32() + self.weight_offset }
    }

    /// What layer norm subtracts from each row, and RMS norm does not.
    fn centre(&self, rows: &Tensor) -> Tensor {
        let mean = rows.mean_dim(1, true, Kind::Float);
        if self.kind == NormKind::Layer { mean } else { mean.zeros_like() }
    }

    fn reference_forward(&self, x: &Tensor, residual: Option<&Tensor>) -> (Tensor, Saved) {
        let input = residual.map_or_else(|| x.shallow_clone(), |residual| x + residual);
        let mean = self.centre(&input.fp32());
        let centred = input.fp32() - &mean;
        let rstd = (centred.square().mean_dim(1, true, Kind::Float) + self.eps).rsqrt();
        let mut output = centred * &rstd * self.offset_weight();
        if let Some(bias) = self.bias {
            output += bias;
        }
        (output.to_kind(x.kind()), Saved { input, moments: Tensor::cat(&[mean, rstd], 1) })
    }

    fn reference_backward(
        &self,
        saved: &Saved,
        grad: &Tensor,
        grad_residual: Option<&Tensor>,
        trained: bool,
    ) -> Gradients {
        let mean = saved.moments.columns(0..1);
        let rstd = saved.moments.columns(1..2);
        let normalised = (saved.input.fp32() - mean) * &rstd;
        let weighted = grad.fp32() * self.offset_weight();
        let projection = (&weighted * &normalised).mean_dim(1, true, Kind::Float);
        let mut input = (&weighted - self.centre(&weighted) - &normalised * projection) * rstd;
        if let Some(grad_residual) = grad_residual {
            input += grad_residual;
        }
        let parameters =
            trained.then(|| Tensor::stack(&[normalised * grad, grad.fp32()], 0).sum_dim_intlist(1, false, Kind::Float));
        Gradients { input: input.to_kind(grad.kind()), parameters }
    }
}
