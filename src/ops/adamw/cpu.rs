use multiversion::multiversion;
use tch::Tensor;

use super::{Buffers, Coefficients};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, threads};
use crate::ops::cpu::ELEMENTS_PER_TASK;

pub fn update(coefficients: Coefficients, mut state: Buffers, grad_factor: &Tensor) {
    let grad_factor = slice::<f32>(grad_factor)[0];
    if grad_factor.is_nan() {
        return;
    }
    let masters = slice_mut(&mut state.master).chunks_mut(ELEMENTS_PER_TASK);
    let exp_avgs = slice_mut(&mut state.exp_avg).chunks_mut(ELEMENTS_PER_TASK);
    let exp_avg_sqs = slice_mut(&mut state.exp_avg_sq).chunks_mut(ELEMENTS_PER_TASK);
    let grads = slice(&state.grad).chunks(ELEMENTS_PER_TASK);
    let blocks = masters.zip(grads).zip(exp_avgs.zip(exp_avg_sqs));
    threads::for_each(blocks, |((master, grad), (exp_avg, exp_avg_sq))| {
        update_block(coefficients, grad_factor, master, grad, exp_avg, exp_avg_sq)
    });
    if let Some(copy) = state.copy {
        copy.assign(&state.master);
    }
}

#[multiversion(targets = "simd")]
fn update_block(
    coefficients: Coefficients,
    grad_factor: f32,
    master: &mut [f32],
    grad: &[f32],
    exp_avg: &mut [f32],
    exp_avg_sq: &mut [f32],
) {
    for ((master, grad), (exp_avg, exp_avg_sq)) in master.iter_mut().zip(grad).zip(exp_avg.iter_mut().zip(exp_avg_sq)) {
        let grad = grad * grad_factor;
        *exp_avg += coefficients.one_minus_beta1 * (grad - *exp_avg);
        *exp_avg_sq += coefficients.one_minus_beta2 * (grad * grad - *exp_avg_sq);
        let denominator = exp_avg_sq.sqrt() * coefficients.std_correction + coefficients.eps;
        *master = *master * coefficients.decay_factor - coefficients.step_size * *exp_avg / denominator;
    }
}
