use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use multiversion::multiversion;
use tch::Tensor;

use super::{Activation, Operands};
use crate::device::host::{rows, rows_mut};
use crate::device::{TensorExt, empty, threads};
use crate::ops::cpu::{Fp32Output, Point, exp, sigmoid, silu};

const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// One row of each operand.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub input: &'a [f32],
    pub multiplier: Option<&'a [f32]>,
}

/// One row of the output's gradient, and where the operands' gradients go.
pub struct RowGradients<'a> {
    pub output: &'a [f32],
    pub input: &'a mut [f32],
    pub multiplier: Option<&'a mut [f32]>,
}

fn rows_of(operands: &Operands) -> impl Iterator<Item = Row<'_>> {
    let mut multipliers = operands.multiplier.as_ref().map(rows);
    rows(&operands.input).map(move |input| Row { input, multiplier: multipliers.as_mut().and_then(Iterator::next) })
}

pub fn forward(activation: Activation, operands: &Operands) -> Tensor {
    let input = &operands.input;
    let mut output = empty([input.row_count(), input.column_count()], input.options());
    let tasks = rows_of(operands).zip(rows_mut(&mut output));
    threads::for_each(tasks, |(row, output)| forward_row(activation, row, output));
    output
}

pub fn backward(activation: Activation, operands: &Operands, grad: &Tensor, grads: &Operands) {
    let mut grad_input = Fp32Output::new(&grads.input);
    let mut grad_multiplier = grads.multiplier.as_ref().map(Fp32Output::new);
    let mut multipliers = grad_multiplier.as_mut().map(|output| rows_mut(&mut output.values));
    let gradients = rows(grad).zip(rows_mut(&mut grad_input.values)).map(move |(output, input)| RowGradients {
        output,
        input,
        multiplier: multipliers.as_mut().and_then(Iterator::next),
    });
    threads::for_each(rows_of(operands).zip(gradients), |(row, gradients)| backward_row(activation, row, gradients));
    grad_input.finish();
    if let Some(grad_multiplier) = grad_multiplier {
        grad_multiplier.finish();
    }
}

/// The normal CDF uses Abramowitz and Stegun's formula 7.1.26 for the error function, which is off by at most 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> Point {
    let gaussian = exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * gaussian;
    let cdf = if x < 0.0 { tail } else { 1.0 - tail };
    Point { value: x * cdf, slope: cdf + x * 0.5 * SQRT_2_OVER_PI * gaussian }
}

/// This uses `(1 + tanh(u)) / 2 = sigmoid(2 u)`.
#[inline(always)]
fn gelu_tanh(x: f32) -> Point {
    const CUBIC: f32 = 0.044_715;
    let gate = sigmoid(2.0 * SQRT_2_OVER_PI * x * (1.0 + CUBIC * x * x));
    let inner_slope = 2.0 * SQRT_2_OVER_PI * (1.0 + 3.0 * CUBIC * x * x);
    Point { value: x * gate.value, slope: gate.value + x * gate.slope * inner_slope }
}

#[inline(always)]
fn evaluate(activation: Activation, x: f32) -> Point {
    match activation {
        Activation::Silu => silu(x),
        // `max` would turn a NaN into 0, and so hide an overflow.
        Activation::Relu => Point { value: if x < 0.0 { 0.0 } else { x }, slope: if x > 0.0 { 1.0 } else { 0.0 } },
        Activation::Gelu => gelu(x),
        Activation::GeluTanh => gelu_tanh(x),
        Activation::Sigmoid => sigmoid(x),
    }
}

/// Calls `$loops` with the activation as a constant. Each copy of the loops then has no branch, and is vectorised.
macro_rules! specialised {
    ($loops:ident($activation:expr, $($argument:expr),*)) => {
        match $activation {
            Activation::Silu => $loops(Activation::Silu, $($argument),*),
            Activation::Relu => $loops(Activation::Relu, $($argument),*),
            Activation::Gelu => $loops(Activation::Gelu, $($argument),*),
            Activation::GeluTanh => $loops(Activation::GeluTanh, $($argument),*),
            Activation::Sigmoid => $loops(Activation::Sigmoid, $($argument),*),
        }
    };
}

#[multiversion(targets = "simd")]
pub fn forward_row(activation: Activation, row: Row, output: &mut [f32]) {
    specialised!(forward_loops(activation, row, output));
}

#[multiversion(targets = "simd")]
pub fn backward_row(activation: Activation, row: Row, gradients: RowGradients) {
    specialised!(backward_loops(activation, row, gradients));
}

#[inline(always)]
fn forward_loops(activation: Activation, row: Row, output: &mut [f32]) {
    let elements = output.iter_mut().zip(row.input);
    if let Some(multiplier) = row.multiplier {
        for ((output, &x), multiplier) in elements.zip(multiplier) {
            *output = evaluate(activation, x).value * multiplier;
        }
    } else {
        for (output, &x) in elements {
            *output = evaluate(activation, x).value;
        }
    }
}

#[inline(always)]
fn backward_loops(activation: Activation, row: Row, gradients: RowGradients) {
    let elements = gradients.input.iter_mut().zip(row.input.iter().zip(gradients.output));
    if let Some(multiplier) = row.multiplier
        && let Some(grad_multiplier) = gradients.multiplier
    {
        let multipliers = grad_multiplier.iter_mut().zip(multiplier);
        for ((grad_input, (&x, grad)), (grad_multiplier, multiplier)) in elements.zip(multipliers) {
            let Point { value, slope } = evaluate(activation, x);
            *grad_input = grad * multiplier * slope;
            *grad_multiplier = grad * value;
        }
    } else {
        for (grad_input, (&x, grad)) in elements {
            *grad_input = grad * evaluate(activation, x).slope;
        }
    }
}
