use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use multiversion::multiversion;
use tch::Tensor;

use super::Activation;
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, empty, threads};
use crate::ops::cpu::exp;

pub fn forward(activation: Activation, x: &Tensor) -> Tensor {
    let width = x.column_count() / activation.inputs();
    let mut output = empty([x.row_count(), width], x.options());
    let rows = slice(x).chunks(x.column_count()).zip(slice_mut(&mut output).chunks_mut(width));
    threads::for_each(rows, |(x, output)| forward_row(activation, x, output));
    output
}

pub fn backward(activation: Activation, x: &Tensor, grad: &Tensor) -> Tensor {
    let mut result = x.empty_like();
    let width = x.column_count();
    let inputs = slice(x).chunks(width).zip(slice(grad).chunks(grad.column_count()));
    let rows = inputs.zip(slice_mut(&mut result).chunks_mut(width));
    threads::for_each(rows, |((x, grad), result)| backward_row(activation, x, grad, result));
    result
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The standard normal distribution at one point.
struct Normal {
    cdf: f32,
    pdf: f32,
}

/// The CDF uses Abramowitz and Stegun's formula 7.1.26 for the error function, which is off by at most 1.5e-7.
#[inline(always)]
fn normal(x: f32) -> Normal {
    let gaussian = exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * gaussian;
    Normal { cdf: if x < 0.0 { tail } else { 1.0 - tail }, pdf: 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * gaussian }
}

#[multiversion(targets = "simd")]
fn forward_row(activation: Activation, x: &[f32], output: &mut [f32]) {
    match activation {
        Activation::SwiGlu => {
            let (gates, ups) = x.split_at(output.len());
            for ((output, &gate), up) in output.iter_mut().zip(gates).zip(ups) {
                *output = gate * sigmoid(gate) * up;
            }
        }
        Activation::Relu => {
            for (output, &x) in output.iter_mut().zip(x) {
                // `max` would turn a NaN into 0, and so hide an overflow.
                *output = if x < 0.0 { 0.0 } else { x };
            }
        }
        Activation::Gelu => {
            for (output, &x) in output.iter_mut().zip(x) {
                *output = x * normal(x).cdf;
            }
        }
    }
}

#[multiversion(targets = "simd")]
fn backward_row(activation: Activation, x: &[f32], grad: &[f32], result: &mut [f32]) {
    match activation {
        Activation::SwiGlu => {
            let (gates, ups) = x.split_at(grad.len());
            let (grad_gates, grad_ups) = result.split_at_mut(grad.len());
            let inputs = gates.iter().zip(ups).zip(grad);
            for (((&gate, up), grad), (grad_gate, grad_up)) in inputs.zip(grad_gates.iter_mut().zip(grad_ups)) {
                let sig = sigmoid(gate);
                *grad_gate = grad * up * sig * (1.0 + gate * (1.0 - sig));
                *grad_up = grad * gate * sig;
            }
        }
        Activation::Relu => {
            for ((result, &x), &grad) in result.iter_mut().zip(x).zip(grad) {
                *result = if x > 0.0 { grad } else { 0.0 };
            }
        }
        Activation::Gelu => {
            for ((result, &x), grad) in result.iter_mut().zip(x).zip(grad) {
                let Normal { cdf, pdf } = normal(x);
                *result = grad * (cdf + x * pdf);
            }
        }
    }
}
