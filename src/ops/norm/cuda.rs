use tch::{Kind, Tensor};

use super::{Gradients, Norm, NormKind, Saved};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch};

/// The rows that one thread sums a parameter's gradient over. libtorch then adds up these partial sums.
const ROWS_PER_CHUNK: usize = 32;

#[repr(C)]
struct Forward {
    x: Address,
    residual: Address,
    weight: Address,
    bias: Address,
    summed: Address,
    output: Address,
    moments: Address,
    rows: usize,
    width: usize,
    eps: f32,
    weight_offset: f32,
    centred: bool,
}

#[repr(C)]
struct Backward {
    input: Address,
    grad: Address,
    grad_residual: Address,
    weight: Address,
    moments: Address,
    grad_input: Address,
    partial_sums: Address,
    rows: usize,
    width: usize,
    rows_per_chunk: usize,
    weight_offset: f32,
    centred: bool,
}

pub fn forward(gpu: &dyn Gpu, norm: &Norm, x: &Tensor, residual: Option<&Tensor>) -> (Tensor, Saved) {
    let x = x.contiguous();
    let rows = x.row_count();
    let width = x.column_count();
    let summed = if residual.is_some() { x.empty_like() } else { x.shallow_clone() };
    let output = x.empty_like();
    let moments = empty([rows, 2], (Kind::Float, x.device()));
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Forward {
        x: launch.input(&x, rows * width),
        residual: launch.input(residual, rows * width),
        weight: launch.input(norm.weight, width),
        bias: launch.input(norm.bias, width),
        summed: launch.output(&summed, rows * width),
        output: launch.output(&output, rows * width),
        moments: launch.scalars(&moments, Kind::Float, 2 * rows),
        rows,
        width,
        eps: norm.eps as f32,
        weight_offset: norm.weight_offset as f32,
        centred: norm.kind == NormKind::Layer,
    };
    // SAFETY: `Forward` mirrors `NormForward`, and the buffers have the sizes that it states.
    unsafe { launch.run("norm_forward", Grid::rows(rows, launch.packs()), &arguments) };
    (output, Saved { input: summed, moments })
}

pub fn backward(
    gpu: &dyn Gpu,
    norm: &Norm,
    saved: &Saved,
    grad: &Tensor,
    grad_residual: Option<&Tensor>,
    trained: bool,
) -> Gradients {
    let rows = grad.row_count();
    let width = grad.column_count();
    let chunks = if trained { rows.div_ceil(ROWS_PER_CHUNK) } else { 0 };
    let grad_input = empty([rows, width], grad.options());
    let partial_sums = empty([chunks, 2, width], (Kind::Float, grad.device()));
    let mut launch = Launch::new(gpu, grad.kind(), width);
    let arguments = Backward {
        input: launch.input(&saved.input, rows * width),
        grad: launch.input(grad, rows * width),
        grad_residual: launch.input(grad_residual, rows * width),
        weight: launch.input(norm.weight, width),
        moments: launch.scalars(&saved.moments, Kind::Float, 2 * rows),
        grad_input: launch.output(&grad_input, rows * width),
        partial_sums: launch.floats(&partial_sums, chunks * 2 * width),
        rows,
        width,
        rows_per_chunk: ROWS_PER_CHUNK,
        weight_offset: norm.weight_offset as f32,
        centred: norm.kind == NormKind::Layer,
    };
    // SAFETY: `Backward` mirrors `NormBackward`, and the buffers have the sizes that it states.
    unsafe {
        launch.run("norm_backward", Grid::rows(rows, launch.packs()), &arguments);
        launch.run("norm_parameters", Grid::items(chunks * launch.packs()), &arguments);
    }
    Gradients { input: grad_input, parameters: trained.then(|| partial_sums.sum_dim_intlist(0, false, Kind::Float)) }
}
