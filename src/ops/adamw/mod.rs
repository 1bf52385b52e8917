//! PyTorch's AdamW update, in one pass over flat buffers.
//!
//! ```text
//! g        = grad * grad_scale
//! mean     = beta1 * mean + (1 - beta1) * g
//! variance = beta2 * variance + (1 - beta2) * g^2
//! master   = (1 - lr * weight_decay) * master
//!            - lr * (mean / (1 - beta1^step)) / (sqrt(variance / (1 - beta2^step)) + eps)
//! ```

mod cpu;
mod cuda;

use tch::Tensor;

use super::Kernels;
use crate::device::TensorExt;

#[derive(Clone, Copy)]
pub struct AdamW {
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    /// The number of this update, counting from 1.
    pub step: u64,
}

/// Flat tensors of one length. All are fp32, except `copy`.
pub struct Buffers {
    pub master: Tensor,
    pub grad: Tensor,
    pub mean: Tensor,
    pub variance: Tensor,
    /// The weights that the model computes with, where those are not `master` itself.
    pub copy: Option<Tensor>,
}

/// The update's scalars, computed in fp64 and rounded once.
#[derive(Clone, Copy)]
#[repr(C)]
struct Coefficients {
    /// `1 - lr * weight_decay`.
    decay_factor: f32,
    one_minus_beta1: f32,
    one_minus_beta2: f32,
    /// `lr / (1 - beta1^step)`.
    step_size: f32,
    /// `1 / sqrt(1 - beta2^step)`.
    std_correction: f32,
    eps: f32,
}

impl AdamW {
    /// Updates with `grad * grad_scale`. The scale is one fp32 value on the tensors' device, so that the host need not
    /// wait for the gradient's norm. If it is NaN, nothing changes.
    pub fn update(&self, kernels: &Kernels, state: Buffers, grad_scale: &Tensor) {
        match kernels {
            Kernels::Cpu => cpu::update(self.coefficients(), state, grad_scale),
            Kernels::Cuda(gpu) => cuda::update(&**gpu, self.coefficients(), state, grad_scale),
            Kernels::Reference => reference_update(self.coefficients(), state, grad_scale),
        }
    }

    fn coefficients(&self) -> Coefficients {
        let Self { beta1, beta2, .. } = *self;
        let bias_correction1 = 1.0 - beta1.powf(self.step as f64);
        let bias_correction2 = 1.0 - beta2.powf(self.step as f64);
        Coefficients {
            decay_factor: (1.0 - self.lr * self.weight_decay) as f32,
            one_minus_beta1: (1.0 - beta1) as f32,
            one_minus_beta2: (1.0 - beta2) as f32,
            step_size: (self.lr / bias_correction1) as f32,
            std_correction: bias_correction2.sqrt().recip() as f32,
            eps: self.eps as f32,
        }
    }
}

fn reference_update(coefficients: Coefficients, state: Buffers, grad_scale: &Tensor) {
    let grad = &state.grad * grad_scale;
    let skipped = grad_scale.isnan();
    let mean = state.mean.lerp(&grad, f64::from(coefficients.one_minus_beta1));
    let variance = state.variance.lerp(&grad.square(), f64::from(coefficients.one_minus_beta2));
    let denominator = variance.sqrt() * f64::from(coefficients.std_correction) + f64::from(coefficients.eps);
    let master =
        &state.master * f64::from(coefficients.decay_factor) - &mean / denominator * f64::from(coefficients.step_size);
    for (old, new) in [(&state.mean, mean), (&state.variance, variance), (&state.master, master)] {
        old.assign(&old.where_self(&skipped, &new));
    }
    if let Some(copy) = state.copy {
        copy.assign(&state.master);
    }
}
