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

pub fn forward(norm: &Norm, x: &Tensor, added: Option<&Tensor>) -> (Tensor, Saved) {
    if let Some(added) = added.filter(|_| x.kind() != Kind::Float) {
        // The sum must be rounded before it is normalised, as the backward pass will read it.
        return forward(norm, &(x + added), None);
    }
    let (weight, bias, wide) = (norm.weight.fp32(), norm.bias.map(Tensor::fp32), x.fp32());
    let (weight, bias) = (slice(&weight), bias.as_ref().map(slice));
    let settings = Settings { centred: norm.kind == NormKind::Layer, eps: norm.eps as f32, weight, bias };
    let (mut output, mut moments) = (wide.empty_like(), empty([x.row_count(), 2], wide.options()));
    let mut total = added.map(Tensor::empty_like);

    let block = ROWS_PER_TASK * weight.len();
    let mut sums = added
        .zip(total.as_mut())
        .map(|(added, total)| slice(added).chunks(block).zip(slice_mut(total).chunks_mut(block)));
    let inputs = slice(&wide).chunks(block).map(|x| (x, sums.as_mut().and_then(Iterator::next)));
    let outputs = slice_mut(&mut output).chunks_mut(block).zip(slice_mut(&mut moments).chunks_mut(2 * ROWS_PER_TASK));
    threads::for_each(inputs.zip(outputs), |((x, sum), (output, moments))| {
        forward_rows(settings, x, sum, output, moments)
    });
    (output.to_kind(x.kind()), Saved { input: total.unwrap_or_else(|| x.shallow_clone()), moments })
}

/// `residual` is what to add to `x`, and where the sum goes.
#[multiversion(targets = "simd")]
fn forward_rows(
    settings: Settings,
    x: &[f32],
    residual: Option<(&[f32], &mut [f32])>,
    output: &mut [f32],
    moments: &mut [f32],
) {
    let input = match residual {
        None => x,
        Some((added, total)) => {
            for ((total, x), added) in total.iter_mut().zip(x).zip(added) {
                *total = x + added;
            }
            total
        }
    };
    let width = settings.weight.len();
    for ((row, output), moments) in input.chunks(width).zip(output.chunks_mut(width)).zip(moments.chunks_mut(2)) {
        let mean = if settings.centred { sum(row, |x| x) / width as f32 } else { 0.0 };
        let scale = (sum(row, |x| (x - mean) * (x - mean)) / width as f32 + settings.eps).sqrt().recip();
        moments.copy_from_slice(&[mean, scale]);
        for ((output, x), weight) in output.iter_mut().zip(row).zip(settings.weight) {
            *output = (x - mean) * scale * weight;
        }
        for (output, bias) in output.iter_mut().zip(settings.bias.unwrap_or_default()) {
            *output += bias;
        }
    }
}

struct BackwardBlock<'a> {
    input: &'a [f32],
    moments: &'a [f32],
    grad: &'a [f32],
    bypass: Option<&'a [f32]>,
    grad_input: &'a mut [f32],
    /// This block's share of the weight's gradient, then of the bias's.
    parameters: Option<&'a mut [f32]>,
}

pub fn backward(norm: &Norm, saved: &Saved, grad: &Tensor, bypass: Option<&Tensor>, trained: bool) -> Gradients {
    let (weight, input, wide_grad, bypass) =
        (norm.weight.fp32(), saved.input.fp32(), grad.fp32(), bypass.map(Tensor::fp32));
    let (weight, centred) = (slice(&weight), norm.kind == NormKind::Layer);
    let (width, tasks) = (weight.len(), grad.row_count().div_ceil(ROWS_PER_TASK));
    let mut grad_input = input.empty_like();
    let mut shares = trained.then(|| zeros([tasks, 2, width], input.options()));

    let block = ROWS_PER_TASK * width;
    let mut bypasses = bypass.as_ref().map(|bypass| slice(bypass).chunks(block));
    let mut parameters = shares.as_mut().map(|shares| slice_mut(shares).chunks_mut(2 * width));
    let saved_rows = slice(&input).chunks(block).zip(slice(&saved.moments).chunks(2 * ROWS_PER_TASK));
    let grads = slice(&wide_grad).chunks(block).zip(slice_mut(&mut grad_input).chunks_mut(block));
    let blocks = saved_rows.zip(grads).map(|((input, moments), (grad, grad_input))| BackwardBlock {
        input,
        moments,
        grad,
        bypass: bypasses.as_mut().and_then(Iterator::next),
        grad_input,
        parameters: parameters.as_mut().and_then(Iterator::next),
    });
    threads::for_each(blocks, |block| backward_rows(weight, centred, block));
    let parameters = shares.map(|shares| shares.sum_dim_intlist(0, false, Kind::Float));
    Gradients { input: grad_input.to_kind(grad.kind()), parameters }
}

#[multiversion(targets = "simd")]
fn backward_rows(weight: &[f32], centred: bool, mut block: BackwardBlock) {
    let width = weight.len();
    let saved = block.input.chunks(width).zip(block.moments.chunks(2));
    for ((row, moments), (grad, result)) in saved.zip(block.grad.chunks(width).zip(block.grad_input.chunks_mut(width)))
    {
        let (mean, scale) = (moments[0], moments[1]);
        for ((weighted, grad), weight) in result.iter_mut().zip(grad).zip(weight) {
            *weighted = grad * weight;
        }
        let centre = if centred { sum(result, |weighted| weighted) / width as f32 } else { 0.0 };
        let along_unit = sum_pairs(result, row, |weighted, x| weighted * (x - mean)) * scale / width as f32;
        for (result, x) in result.iter_mut().zip(row) {
            *result = (*result - centre - (x - mean) * scale * along_unit) * scale;
        }
        if let Some(parameters) = &mut block.parameters {
            let (grad_weight, grad_bias) = parameters.split_at_mut(width);
            for ((grad_weight, grad_bias), (grad, x)) in grad_weight.iter_mut().zip(grad_bias).zip(grad.iter().zip(row))
            {
                *grad_weight += grad * (x - mean) * scale;
                *grad_bias += grad;
            }
        }
    }
    for (result, bypass) in block.grad_input.iter_mut().zip(block.bypass.unwrap_or_default()) {
        *result += bypass;
    }
}
