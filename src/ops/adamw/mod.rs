//! PyTorch's AdamW update, in one pass over flat buffers.

mod cpu;
mod cuda;

use tch::Tensor;

use super::Kernels;
use crate::device::TensorExt;

#[derive(Clone, Copy)]
pub struct AdamW {
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    /// From 1.
    pub step: u64,
}

/// Flat tensors of one length, all fp32 but `copy`.
pub struct Buffers {
    pub master: Tensor,
    pub grad: Tensor,
    pub mean: Tensor,
    pub variance: Tensor,
    /// The weights that the model computes with, where those are not `master` itself.
    pub copy: Option<Tensor>,
}

/// The update's scalars, worked out in fp64 and rounded once.
#[derive(Clone, Copy)]
#[repr(C)]
struct Coefficients {
    /// What decay leaves of a weight.
    keep: f32,
    /// `1 - beta`, for the mean and the variance.
    blend: [f32; 2],
    /// The rate, over the mean's bias correction.
    step_size: f32,
    /// The reciprocal root of the variance's bias correction.
    deviation_scale: f32,
    eps: f32,
}

impl AdamW {
    /// Updates with `grad * grad_scale`. That is one fp32 value on the tensors' device, so that the host need not
    /// wait for the gradient's norm. If it is NaN, nothing changes.
    pub fn update(&self, kernels: &Kernels, state: Buffers, grad_scale: &Tensor) {
        match kernels {
            Kernels::Cpu => cpu::update(self.coefficients(), state, grad_scale),
            Kernels::Cuda(gpu) => cuda::update(&**gpu, self.coefficients(), state, grad_scale),
            Kernels::Reference => reference_update(self.coefficients(), state, grad_scale),
        }
    }

    fn coefficients(&self) -> Coefficients {
        let [mean_bias, variance_bias] = self.betas.map(|beta| 1.0 - beta.powf(self.step as f64));
        Coefficients {
            keep: (1.0 - self.lr * self.weight_decay) as f32,
            blend: self.betas.map(|beta| (1.0 - beta) as f32),
            step_size: (self.lr / mean_bias) as f32,
            deviation_scale: variance_bias.sqrt().recip() as f32,
            eps: self.eps as f32,
        }
    }
}

fn reference_update(by: Coefficients, state: Buffers, grad_scale: &Tensor) {
    let (grad, skipped) = (&state.grad * grad_scale, grad_scale.isnan());
    let mean = state.mean.lerp(&grad, f64::from(by.blend[0]));
    let variance = state.variance.lerp(&grad.square(), f64::from(by.blend[1]));
    let deviation = variance.sqrt() * f64::from(by.deviation_scale) + f64::from(by.eps);
    let master = &state.master * f64::from(by.keep) - &mean / deviation * f64::from(by.step_size);
    for (old, new) in [(&state.mean, mean), (&state.variance, variance), (&state.master, master)] {
        old.assign(&old.where_self(&skipped, &new));
    }
    if let Some(copy) = state.copy {
        copy.assign(&state.master);
    }
}
