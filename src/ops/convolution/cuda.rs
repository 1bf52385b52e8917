use tch::{Kind, Tensor};

use super::Convolution;
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch, Strided};

/// The rows that one thread sums the weight's gradient over. libtorch then adds up these partial sums.
const ROWS_PER_CHUNK: usize = 64;

#[repr(C)]
struct Arguments {
    x: Strided,
    /// The output in the forward pass, and its gradient in the backward pass.
    output: Strided,
    grad_x: Strided,
    weight: Address,
    sources: Address,
    readers: Address,
    reader_starts: Address,
    grad_sums: Address,
    partial_sums: Address,
    rows: usize,
    width: usize,
    taps: usize,
    rows_per_chunk: usize,
}

/// The arguments of the forward pass. `weight` is `[taps, width]`.
fn arguments(
    launch: &mut Launch,
    convolution: &Convolution,
    weight: &Tensor,
    x: &Tensor,
    output: &Tensor,
) -> Arguments {
    let windows = convolution.windows;
    let rows = x.row_count();
    let width = x.column_count();
    Arguments {
        x: launch.strided(x, rows),
        output: launch.strided(output, rows),
        grad_x: Strided::NULL,
        weight: launch.floats(weight, windows.taps * width),
        sources: launch.scalars(&windows.sources, Kind::Int64, rows * windows.taps),
        readers: launch.scalars(&windows.readers, Kind::Int64, rows * windows.taps),
        reader_starts: launch.scalars(&windows.reader_starts, Kind::Int64, rows + 1),
        grad_sums: Address::NULL,
        partial_sums: Address::NULL,
        rows,
        width,
        taps: windows.taps,
        rows_per_chunk: ROWS_PER_CHUNK,
    }
}

pub fn forward(gpu: &dyn Gpu, convolution: &Convolution, x: &Tensor) -> Tensor {
    let weight = convolution.weight_by_tap();
    let output = empty([x.row_count(), x.column_count()], x.options());
    let mut launch = Launch::new(gpu, x.kind(), x.column_count());
    let arguments = arguments(&mut launch, convolution, &weight, x, &output);
    // SAFETY: `Arguments` mirrors the kernels' struct, and the buffers have the sizes that it states.
    unsafe { launch.run("convolution_forward", Grid::items(x.row_count() * launch.packs()), &arguments) };
    output
}

/// Returns the weight's gradient as `[taps, width]`.
pub fn backward(gpu: &dyn Gpu, convolution: &Convolution, x: &Tensor, grad: &Tensor, grad_x: &Tensor) -> Tensor {
    let weight = convolution.weight_by_tap();
    let rows = x.row_count();
    let width = x.column_count();
    let chunks = rows.div_ceil(ROWS_PER_CHUNK);
    let taps = convolution.windows.taps;
    let grad_sums = empty([rows, width], weight.options());
    let partial_sums = empty([chunks, taps, width], weight.options());
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Arguments {
        grad_x: launch.strided(grad_x, rows),
        grad_sums: launch.floats(&grad_sums, rows * width),
        partial_sums: launch.floats(&partial_sums, chunks * taps * width),
        ..arguments(&mut launch, convolution, &weight, x, grad)
    };
    // SAFETY: as in `forward`.
    unsafe {
        launch.run("convolution_grad_sums", Grid::items(rows * launch.packs()), &arguments);
        launch.run("convolution_grad_x", Grid::items(rows * launch.packs()), &arguments);
        launch.run("convolution_grad_weight", Grid::items(chunks * taps * launch.packs()), &arguments);
    }
    partial_sums.sum_dim_intlist(0, false, Kind::Float)
}
