use multiversion::multiversion;
use tch::{Kind, Tensor};

use super::Convolution;
use crate::device::host::{rows, rows_mut, slice, slice_mut};
use crate::device::{TensorExt, empty, threads, zeros};
use crate::ops::cpu::{Fp32Output, add_products, silu};

/// The rows that one task sums the weight's gradient over.
const ROWS_PER_PARTIAL_SUM: usize = 64;

struct Inputs<'a> {
    x: Vec<&'a [f32]>,
    /// One row for each tap.
    weight: Vec<&'a [f32]>,
    sources: &'a [i64],
}

impl<'a> Inputs<'a> {
    fn new(convolution: &Convolution<'a>, x: &'a Tensor, weight_by_tap: &'a Tensor) -> Self {
        Self {
            x: rows(x).collect(),
            weight: rows(weight_by_tap).collect(),
            sources: slice(&convolution.windows.sources),
        }
    }

    /// The row of `x` that one of a token's taps reads, unless that is before the row's start.
    #[inline(always)]
    fn source(&self, token: usize, tap: usize) -> Option<&'a [f32]> {
        self.x.get(self.sources[token * self.weight.len() + tap] as usize).copied()
    }

    #[inline(always)]
    fn write_sums(&self, token: usize, sums: &mut [f32]) {
        sums.fill(0.0);
        for (tap, weight) in self.weight.iter().enumerate() {
            if let Some(x) = self.source(token, tap) {
                add_products(sums, weight, x);
            }
        }
    }
}

pub fn forward(convolution: &Convolution, x: &Tensor) -> Tensor {
    let weight = convolution.weight_by_tap();
    let inputs = Inputs::new(convolution, x, &weight);
    let mut output = empty([x.row_count(), x.column_count()], x.options());
    threads::for_each(rows_mut(&mut output).enumerate(), |(token, output)| forward_row(&inputs, token, output));
    output
}

#[multiversion(targets = "simd")]
fn forward_row(inputs: &Inputs, token: usize, output: &mut [f32]) {
    inputs.write_sums(token, output);
    for sum in output {
        *sum = silu(*sum).value;
    }
}

/// Returns the weight's gradient as `[taps, width]`.
pub fn backward(convolution: &Convolution, x: &Tensor, grad: &Tensor, grad_x: &Tensor) -> Tensor {
    let weight = convolution.weight_by_tap();
    let inputs = Inputs::new(convolution, x, &weight);
    let windows = convolution.windows;
    let width = x.column_count();
    let grad = Vec::from_iter(rows(grad));
    let mut grad_sums = empty([x.row_count(), width], x.options());
    let mut partial_sums = zeros([x.row_count().div_ceil(ROWS_PER_PARTIAL_SUM), windows.taps, width], x.options());
    let blocks = slice_mut(&mut grad_sums).chunks_mut(ROWS_PER_PARTIAL_SUM * width);
    let tasks = blocks.zip(slice_mut(&mut partial_sums).chunks_mut(windows.taps * width)).enumerate();
    threads::for_each(tasks, |(index, (grad_sums, grad_weight))| {
        for (token, grad_sums) in (index * ROWS_PER_PARTIAL_SUM..).zip(grad_sums.chunks_mut(width)) {
            backward_row(&inputs, token, grad[token], grad_sums, grad_weight);
        }
    });

    let grad_sums = Vec::from_iter(rows(&grad_sums));
    let readers: &[i64] = slice(&windows.readers);
    let readers_by_token =
        slice::<i64>(&windows.reader_starts).windows(2).map(|starts| &readers[starts[0] as usize..starts[1] as usize]);
    let mut grad_x = Fp32Output::new(grad_x);
    threads::for_each(rows_mut(&mut grad_x.values).zip(readers_by_token), |(grad_x, readers)| {
        gather_gradient(&inputs.weight, &grad_sums, readers, grad_x);
    });
    grad_x.finish();
    partial_sums.sum_dim_intlist(0, false, Kind::Float)
}

/// Writes the gradient of a token's sums, and adds its term to the weight's gradient.
#[multiversion(targets = "simd")]
fn backward_row(inputs: &Inputs, token: usize, grad: &[f32], grad_sums: &mut [f32], grad_weight: &mut [f32]) {
    inputs.write_sums(token, grad_sums);
    for (sum, grad) in grad_sums.iter_mut().zip(grad) {
        *sum = grad * silu(*sum).slope;
    }
    for (tap, grad_weight) in grad_weight.chunks_mut(grad.len()).enumerate() {
        if let Some(x) = inputs.source(token, tap) {
            add_products(grad_weight, grad_sums, x);
        }
    }
}

#[multiversion(targets = "simd")]
fn gather_gradient(weight: &[&[f32]], grad_sums: &[&[f32]], readers: &[i64], grad_x: &mut [f32]) {
    let taps = weight.len();
    grad_x.fill(0.0);
    for &reader in readers {
        add_products(grad_x, weight[reader as usize % taps], grad_sums[reader as usize / taps]);
    }
}
