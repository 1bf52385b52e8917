use tch::{Kind, Tensor};

use super::{Gradients, Norm, NormKind, Saved};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch};

/// The rows that one thread sums a parameter's gradient over. libtorch then sums the stretches.
const ROWS_PER_STRETCH: usize = 32;

#[repr(C)]
struct Forward {
    x: Address,
    added: Address,
    weight: Address,
    bias: Address,
    total: Address,
    output: Address,
    moments: Address,
    rows: usize,
    width: usize,
    eps: f32,
    centred: bool,
}

#[repr(C)]
struct Backward {
    input: Address,
    grad: Address,
    bypass: Address,
    weight: Address,
    moments: Address,
    grad_input: Address,
    shares: Address,
    rows: usize,
    width: usize,
    rows_per_stretch: usize,
    centred: bool,
}

pub fn forward(gpu: &dyn Gpu, norm: &Norm, x: &Tensor, added: Option<&Tensor>) -> (Tensor, Saved) {
    let (x, rows, width) = (x.contiguous(), x.row_count(), x.column_count());
    let total = added.map_or_else(|| x.shallow_clone(), |_| x.empty_like());
    let (output, moments) = (x.empty_like(), empty([rows, 2], (Kind::Float, x.device())));
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Forward {
        x: launch.input(&x, rows * width),
        added: launch.input(added, rows * width),
        weight: launch.input(norm.weight, width),
        bias: launch.input(norm.bias, width),
        total: launch.output(&total, rows * width),
        output: launch.output(&output, rows * width),
        moments: launch.scalars(&moments, Kind::Float, 2 * rows),
        rows,
        width,
        eps: norm.eps as f32,
        centred: norm.kind == NormKind::Layer,
    };
    // SAFETY: `Forward` mirrors `NormForward`, and the buffers have the sizes that it states.
    unsafe { launch.run("norm_forward", Grid::rows(rows, launch.packs()), &arguments) };
    (output, Saved { input: total, moments })
}

pub fn backward(
    gpu: &dyn Gpu,
    norm: &Norm,
    saved: &Saved,
    grad: &Tensor,
    bypass: Option<&Tensor>,
    trained: bool,
) -> Gradients {
    let (rows, width) = (grad.row_count(), grad.column_count());
    let stretches = if trained { rows.div_ceil(ROWS_PER_STRETCH) } else { 0 };
    let grad_input = empty([rows, width], grad.options());
    let shares = empty([stretches, 2, width], (Kind::Float, grad.device()));
    let mut launch = Launch::new(gpu, grad.kind(), width);
    let arguments = Backward {
        input: launch.input(&saved.input, rows * width),
        grad: launch.input(grad, rows * width),
        bypass: launch.input(bypass, rows * width),
        weight: launch.input(norm.weight, width),
        moments: launch.scalars(&saved.moments, Kind::Float, 2 * rows),
        grad_input: launch.output(&grad_input, rows * width),
        shares: launch.floats(&shares, stretches * 2 * width),
        rows,
        width,
        rows_per_stretch: ROWS_PER_STRETCH,
        centred: norm.kind == NormKind::Layer,
    };
    // SAFETY: `Backward` mirrors `NormBackward`, and the buffers have the sizes that it states.
    unsafe {
        launch.run("norm_backward", Grid::rows(rows, launch.packs()), &arguments);
        launch.run("norm_parameters", Grid::items(stretches * launch.packs()), &arguments);
    }
    Gradients { input: grad_input, parameters: trained.then(|| shares.sum_dim_intlist(0, false, Kind::Float)) }
}
