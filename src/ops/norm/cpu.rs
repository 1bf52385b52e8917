use multiversion::multiversion;
use tch::{Kind, Tensor};

use super::{Gradients, Norm, NormKind, Saved};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, empty, threads, zeros};
use crate::ops::cpu::{ROWS_PER_TASK, sum, sum_pairs};

#[derive(Clone, Copy)]
struct Settings<'a> {
    centred: bool,
    eps: f32,
    weight: &'a [f32],
    bias: Option<&'a [f32]>,
}

/// One task's rows.
struct ForwardBlock<'a> {
    x: &'a [f32],
    residual: Option<&'a [f32]>,
    /// Where `x + residual` goes, if there is a residual.
    summed: Option<&'a mut [f32]>,
    output: &'a mut [f32],
    moments: &'a mut [f32],
}

pub fn forward(norm: &Norm, x: &Tensor, residual: Option<&Tensor>) -> (Tensor, Saved) {
    if let Some(residual) = residual
        && x.kind() != Kind::Float
    {
        // The sum must be rounded before it is normalised, as the backward pass will read it.
        return forward(norm, &(x + residual), None);
    }
    let weight = norm.offset_weight();
    let bias = norm.bias.map(Tensor::fp32);
    let x_fp32 = x.fp32();
    let settings = Settings {
        centred: norm.kind == NormKind::Layer,
        eps: norm.eps as f32,
        weight: slice(&weight),
        bias: bias.as_ref().map(slice),
    };
    let mut output = x_fp32.empty_like();
    let mut moments = empty([x.row_count(), 2], x_fp32.options());
    let mut summed = residual.map(Tensor::empty_like);

    let block = ROWS_PER_TASK * settings.weight.len();
    let mut residuals = residual.map(|residual| slice(residual).chunks(block));
    let mut sums = summed.as_mut().map(|summed| slice_mut(summed).chunks_mut(block));
    let outputs = slice_mut(&mut output).chunks_mut(block).zip(slice_mut(&mut moments).chunks_mut(2 * ROWS_PER_TASK));
    let blocks = slice(&x_fp32).chunks(block).zip(outputs).map(|(x, (output, moments))| ForwardBlock {
        x,
        residual: residuals.as_mut().and_then(Iterator::next),
        summed: sums.as_mut().and_then(Iterator::next),
        output,
        moments,
    });
    threads::for_each(blocks, |block| forward_rows(settings, block));
    (output.to_kind(x.kind()), Saved { input: summed.unwrap_or_else(|| x.shallow_clone()), moments })
}

#[multiversion(targets = "simd")]
fn forward_rows(settings: Settings, block: ForwardBlock) {
    let ForwardBlock { x, residual, summed, output, moments } = block;
    let mut input = x;
    if let Some(residual) = residual
        && let Some(summed) = summed
    {
        for ((summed, x), residual) in summed.iter_mut().zip(x).zip(residual) {
            *summed = x + residual;
        }
        input = summed;
    }
    let width = settings.weight.len();
    for ((row, output), moments) in input.chunks(width).zip(output.chunks_mut(width)).zip(moments.chunks_mut(2)) {
        let mean = if settings.centred { sum(row, |x| x) / width as f32 } else { 0.0 };
        let rstd = (sum(row, |x| (x - mean) * (x - mean)) / width as f32 + settings.eps).sqrt().recip();
        moments.copy_from_slice(&[mean, rstd]);
        for ((output, x), weight) in output.iter_mut().zip(row).zip(settings.weight) {
            *output = (x - mean) * rstd * weight;
        }
        if let Some(bias) = settings.bias {
            for (output, bias) in output.iter_mut().zip(bias) {
                *output += bias;
            }
        }
    }
}

/// One task's rows.
struct BackwardBlock<'a> {
    input: &'a [f32],
    moments: &'a [f32],
    grad: &'a [f32],
    grad_residual: Option<&'a [f32]>,
    grad_input: &'a mut [f32],
    /// This block's partial sum of the weight's gradient, and then of the bias's.
    parameters: Option<&'a mut [f32]>,
}

pub fn backward(norm: &Norm, saved: &Saved, grad: &Tensor, grad_residual: Option<&Tensor>, trained: bool) -> Gradients {
    let weight = norm.offset_weight();
    let input = saved.input.fp32();
    let grad_fp32 = grad.fp32();
    let grad_residual = grad_residual.map(Tensor::fp32);
    let weight = slice(&weight);
    let centred = norm.kind == NormKind::Layer;
    let width = weight.len();
    let tasks = grad.row_count().div_ceil(ROWS_PER_TASK);
    let mut grad_input = input.empty_like();
    let mut partial_sums = trained.then(|| zeros([tasks, 2, width], input.options()));

    let block = ROWS_PER_TASK * width;
    let mut grad_residuals = grad_residual.as_ref().map(|grad_residual| slice(grad_residual).chunks(block));
    let mut parameters = partial_sums.as_mut().map(|partial_sums| slice_mut(partial_sums).chunks_mut(2 * width));
    let saved_rows = slice(&input).chunks(block).zip(slice(&saved.moments).chunks(2 * ROWS_PER_TASK));
    let grads = slice(&grad_fp32).chunks(block).zip(slice_mut(&mut grad_input).chunks_mut(block));
    let blocks = saved_rows.zip(grads).map(|((input, moments), (grad, grad_input))| BackwardBlock {
        input,
        moments,
        grad,
        grad_residual: grad_residuals.as_mut().and_then(Iterator::next),
        grad_input,
        parameters: parameters.as_mut().and_then(Iterator::next),
    });
    threads::for_each(blocks, |block| backward_rows(weight, centred, block));
    let parameters = partial_sums.map(|partial_sums| partial_sums.sum_dim_intlist(0, false, Kind::Float));
    Gradients { input: grad_input.to_kind(grad.kind()), parameters }
}

#[multiversion(targets = "simd")]
fn backward_rows(weight: &[f32], centred: bool, mut block: BackwardBlock) {
    let width = weight.len();
    let saved = block.input.chunks(width).zip(block.moments.chunks(2));
    let grads = block.grad.chunks(width).zip(block.grad_input.chunks_mut(width));
    for ((row, moments), (grad, result)) in saved.zip(grads) {
        let mean = moments[0];
        let rstd = moments[1];
        for ((weighted, grad), weight) in result.iter_mut().zip(grad).zip(weight) {
            *weighted = grad * weight;
        }
        let centre = if centred { sum(result, |weighted| weighted) / width as f32 } else { 0.0 };
        let projection = sum_pairs(result, row, |weighted, x| weighted * (x - mean)) * rstd / width as f32;
        for (result, x) in result.iter_mut().zip(row) {
            *result = (*result - centre - (x - mean) * rstd * projection) * rstd;
        }
        if let Some(parameters) = &mut block.parameters {
            let (grad_weight, grad_bias) = parameters.split_at_mut(width);
            let sums = grad_weight.iter_mut().zip(grad_bias);
            for ((grad_weight, grad_bias), (grad, x)) in sums.zip(grad.iter().zip(row)) {
                *grad_weight += grad * (x - mean) * rstd;
                *grad_bias += grad;
            }
        }
    }
    if let Some(grad_residual) = block.grad_residual {
        for (result, grad_residual) in block.grad_input.iter_mut().zip(grad_residual) {
            *result += grad_residual;
        }
    }
}
