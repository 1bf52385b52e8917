use multiversion::multiversion;
use tch::Tensor;

use super::{Buffers, Coefficients};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, threads};
use crate::ops::cpu::ELEMENTS_PER_TASK;

pub fn update(coefficients: Coefficients, mut state: Buffers, grad_scale: &Tensor) {
    let grad_scale = slice::<f32>(grad_scale)[0];
    if grad_scale.is_nan() {
        return;
    }
    let masters = slice_mut(&mut state.master).chunks_mut(ELEMENTS_PER_TASK);
    let means = slice_mut(&mut state.mean).chunks_mut(ELEMENTS_PER_TASK);
    let variances = slice_mut(&mut state.variance).chunks_mut(ELEMENTS_PER_TASK);
    let grads = slice(&state.grad).chunks(ELEMENTS_PER_TASK);
    let blocks = masters.zip(grads).zip(means.zip(variances));
    threads::for_each(blocks, |((master, grad), (mean, variance))| {
        update_block(coefficients, grad_scale, master, grad, mean, variance)
    });
    if let Some(copy) = state.copy {
        copy.assign(&state.master);
    }
}

#[multiversion(targets = "simd")]
fn update_block(
    coefficients: Coefficients,
    grad_scale: f32,
    master: &mut [f32],
    grad: &[f32],
    mean: &mut [f32],
    variance: &mut [f32],
) {
    for ((master, grad), (mean, variance)) in master.iter_mut().zip(grad).zip(mean.iter_mut().zip(variance)) {
        let grad = grad * grad_scale;
        *mean += coefficients.one_minus_beta1 * (grad - *mean);
        *variance += coefficients.one_minus_beta2 * (grad * grad - *variance);
        let denominator = variance.sqrt() * coefficients.std_correction + coefficients.eps;
        *master = *master * coefficients.decay_factor - coefficients.step_size * *mean / denominator;
    }
}
