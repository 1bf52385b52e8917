use std::cell::RefCell;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{Clamp, ExpertActivation, Gating, Gradients};
use crate::device::{TensorExt, empty, host, threads};
use crate::ops::activation::cpu::{self as activation, RowGradients};
use crate::ops::cpu::{add_scaled, sum_pairs};

const HOST_FP32: (Kind, Device) = (Kind::Float, Device::Cpu);

thread_local! {
    /// A row after its bias and its clamp.
    static OPERANDS: RefCell<Vec<f32>> = RefCell::default();
}

/// One row of the inputs. Each slice has the gate and then what it multiplies.
#[derive(Clone, Copy)]
struct Row<'a> {
    projected: &'a [f32],
    bias: Option<&'a [f32]>,
    weight: f32,
}

/// Runs `work` on each row of the inputs, with the next of `outputs`.
fn for_each_row<T: Send>(op: &ExpertActivation, outputs: impl Iterator<Item = T>, work: impl Fn(Row, T) + Sync) {
    let projected = op.projected.fp32();
    let bias_values = op.bias.as_ref().map(|bias| bias.values.fp32());
    let biases = bias_values.as_ref().map_or_else(Vec::new, |values| host::rows(values).collect());
    let experts = op.bias.as_ref().map(|bias| host::slice::<i64>(&bias.experts));
    let weights = host::slice::<f32>(op.weights);
    let rows = host::rows(&projected).enumerate().map(|(index, projected)| Row {
        projected,
        bias: experts.map(|experts| biases[experts[index] as usize]),
        weight: weights[index],
    });
    threads::for_each(rows.zip(outputs), |(row, output)| work(row, output));
}

pub fn forward(op: &ExpertActivation) -> Tensor {
    let gating = op.gating;
    let mut output = empty([op.projected.row_count(), op.width()], HOST_FP32);
    for_each_row(op, host::rows_mut(&mut output), |row, output| {
        OPERANDS.with_borrow_mut(|scratch| forward_row(gating, row, scratch, output));
    });
    output
}

pub fn backward(op: &ExpertActivation, grad: &Tensor) -> Gradients {
    let gating = op.gating;
    let mut projected = empty([grad.row_count(), 2 * op.width()], HOST_FP32);
    let mut weights = empty([grad.row_count()], HOST_FP32);
    let gradients = host::rows(grad).zip(host::rows_mut(&mut projected)).zip(host::slice_mut::<f32>(&mut weights));
    for_each_row(op, gradients, |row, ((grad, grad_projected), grad_weight)| {
        *grad_weight = OPERANDS.with_borrow_mut(|scratch| backward_row(gating, row, scratch, grad, grad_projected));
    });
    Gradients { projected, weights }
}

/// Copies the row to `scratch`, with its bias added.
#[inline(always)]
fn biased<'a>(row: Row, scratch: &'a mut Vec<f32>) -> (&'a mut [f32], &'a mut [f32]) {
    scratch.clear();
    scratch.extend_from_slice(row.projected);
    if let Some(bias) = row.bias {
        add_scaled(scratch, bias, 1.0);
    }
    scratch.split_at_mut(row.projected.len() / 2)
}

/// The function's input and its multiplier.
#[inline(always)]
fn operands<'a>(gating: Gating, row: Row, scratch: &'a mut Vec<f32>) -> (&'a [f32], &'a [f32]) {
    let (gates, ups) = biased(row, scratch);
    if let Some(Clamp { alpha, limit }) = gating.clamp {
        for (gate, up) in gates.iter_mut().zip(ups.iter_mut()) {
            // `min` would turn a NaN into the limit, and so hide an overflow.
            *gate = alpha * if *gate > limit { limit } else { *gate };
            *up = (up.clamp(-limit, limit) + 1.0) / alpha;
        }
    }
    (gates, ups)
}

#[multiversion(targets = "simd")]
fn forward_row(gating: Gating, row: Row, scratch: &mut Vec<f32>, output: &mut [f32]) {
    let (input, multiplier) = operands(gating, row, scratch);
    activation::forward_row(gating.function, activation::Row { input, multiplier: Some(multiplier) }, output);
    for value in output {
        *value *= row.weight;
    }
}

/// Returns the weight's gradient.
#[multiversion(targets = "simd")]
fn backward_row(gating: Gating, row: Row, scratch: &mut Vec<f32>, grad: &[f32], grad_projected: &mut [f32]) -> f32 {
    let (input, multiplier) = operands(gating, row, scratch);
    let (grad_gates, grad_ups) = grad_projected.split_at_mut(grad.len());
    activation::backward_row(
        gating.function,
        activation::Row { input, multiplier: Some(multiplier) },
        RowGradients { output: grad, input: grad_gates, multiplier: Some(grad_ups) },
    );
    let grad_weight = sum_pairs(grad_ups, multiplier, |grad_up, up| grad_up * up);
    if let Some(Clamp { alpha, limit }) = gating.clamp {
        let (gates, ups) = biased(row, scratch);
        for (grad_gate, gate) in grad_gates.iter_mut().zip(gates) {
            *grad_gate *= if *gate <= limit { alpha } else { 0.0 };
        }
        for (grad_up, up) in grad_ups.iter_mut().zip(ups) {
            *grad_up *= if up.abs() <= limit { 1.0 / alpha } else { 0.0 };
        }
    }
    for value in grad_projected {
        *value *= row.weight;
    }
    grad_weight
}
