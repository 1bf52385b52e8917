use multiversion::multiversion;
use tch::Tensor;

use super::{Buffers, Coefficients};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, threads};
use crate::ops::cpu::ELEMENTS_PER_TASK;

pub fn update(by: Coefficients, mut state: Buffers, grad_scale: &Tensor) {
    let grad_scale = slice::<f32>(grad_scale)[0];
    if grad_scale.is_nan() {
        return;
    }
    let [masters, means, variances] = [&mut state.master, &mut state.mean, &mut state.variance]
        .map(|tensor| slice_mut(tensor).chunks_mut(ELEMENTS_PER_TASK));
    let blocks = masters.zip(slice(&state.grad).chunks(ELEMENTS_PER_TASK)).zip(means.zip(variances));
    threads::for_each(blocks, |((master, grad), (mean, variance))| {
        update_block(by, grad_scale, master, grad, mean, variance)
    });
    if let Some(copy) = state.copy {
        copy.assign(&state.master);
    }
}

#[multiversion(targets = "simd")]
fn update_block(
    by: Coefficients,
    grad_scale: f32,
    master: &mut [f32],
    grad: &[f32],
    mean: &mut [f32],
    variance: &mut [f32],
) {
    for ((master, grad), (mean, variance)) in master.iter_mut().zip(grad).zip(mean.iter_mut().zip(variance)) {
        let grad = grad * grad_scale;
        *mean += by.blend[0] * (grad - *mean);
        *variance += by.blend[1] * (grad * grad - *variance);
        *master = *master * by.keep - by.step_size * *mean / (variance.sqrt() * by.deviation_scale + by.eps);
    }
}
