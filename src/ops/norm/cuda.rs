use tch::{Kind, Tensor};

use super::{Norm, NormKind, Saved};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch, Strided};

/// The rows that one thread sums a parameter's gradient over. libtorch then adds up these partial sums.
const ROWS_PER_CHUNK: usize = 32;

/// A matrix with `per_token` of the norm's rows in each of its own.
#[repr(C)]
struct Heads {
    matrix: Strided,
    per_token: usize,
}

#[repr(C)]
struct Forward {
    x: Heads,
    output: Heads,
    residual: Address,
    weight: Address,
    bias: Address,
    summed: Address,
    moments: Address,
    rows: usize,
    width: usize,
    eps: f32,
    weight_offset: f32,
    centred: bool,
    saves_sum: bool,
}

#[repr(C)]
struct Backward {
    grad: Heads,
    grad_input: Heads,
    input: Address,
    grad_residual: Address,
    weight: Address,
    moments: Address,
    partial_sums: Address,
    rows: usize,
    width: usize,
    rows_per_chunk: usize,
    weight_offset: f32,
    centred: bool,
}

impl Heads {
    fn new(launch: &mut Launch, matrix: &Tensor, width: usize) -> Self {
        Self { matrix: launch.strided(matrix, matrix.row_count()), per_token: matrix.column_count() / width }
    }
}

/// `output` has the shape of `x`, and may be `x` itself.
pub fn forward(gpu: &dyn Gpu, norm: &Norm, x: &Tensor, residual: Option<&Tensor>, output: &Tensor) -> Saved {
    let width = norm.weight.numel();
    let rows = x.numel() / width;
    let saves_sum = residual.is_some() || x.data_ptr() == output.data_ptr();
    let summed = if saves_sum { empty([rows, width], x.options()) } else { x.shallow_clone() };
    let moments = empty([rows, 2], (Kind::Float, x.device()));
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Forward {
        x: Heads::new(&mut launch, x, width),
        output: Heads::new(&mut launch, output, width),
        residual: launch.input(residual, rows * width),
        weight: launch.input(norm.weight, width),
        bias: launch.input(norm.bias, width),
        summed: launch.output(&summed, rows * width),
        moments: launch.scalars(&moments, Kind::Float, 2 * rows),
        rows,
        width,
        eps: norm.eps as f32,
        weight_offset: norm.weight_offset as f32,
        centred: norm.kind == NormKind::Layer,
        saves_sum,
    };
    // SAFETY: `Forward` mirrors `NormForward`, and the buffers have the sizes that it states.
    unsafe { launch.run("norm_forward", Grid::rows(rows, launch.packs()), &arguments) };
    Saved { input: summed, moments }
}

/// `grad_input` has the shape of `grad`, and may be `grad` itself. Returns the parameters' gradients.
pub fn backward(
    gpu: &dyn Gpu,
    norm: &Norm,
    saved: &Saved,
    [grad, grad_input]: [&Tensor; 2],
    grad_residual: Option<&Tensor>,
    trained: bool,
) -> Option<Tensor> {
    let width = norm.weight.numel();
    let rows = grad.numel() / width;
    let chunks = if trained { rows.div_ceil(ROWS_PER_CHUNK) } else { 0 };
    let partial_sums = empty([chunks, 2, width], (Kind::Float, grad.device()));
    let mut launch = Launch::new(gpu, grad.kind(), width);
    let arguments = Backward {
        grad: Heads::new(&mut launch, grad, width),
        grad_input: Heads::new(&mut launch, grad_input, width),
        input: launch.input(&saved.input, rows * width),
        grad_residual: launch.input(grad_residual, rows * width),
        weight: launch.input(norm.weight, width),
        moments: launch.scalars(&saved.moments, Kind::Float, 2 * rows),
        partial_sums: launch.floats(&partial_sums, chunks * 2 * width),
        rows,
        width,
        rows_per_chunk: ROWS_PER_CHUNK,
        weight_offset: norm.weight_offset as f32,
        centred: norm.kind == NormKind::Layer,
    };
    // SAFETY: `Backward` mirrors `NormBackward`, and the buffers have the sizes that it states.
    unsafe {
        // This one comes first, since the other may overwrite `grad`.
        launch.run("norm_parameters", Grid::items(chunks * launch.packs()), &arguments);
        launch.run("norm_backward", Grid::rows(rows, launch.packs()), &arguments);
    }
    trained.then(|| partial_sums.sum_dim_intlist(0, false, Kind::Float))
}
