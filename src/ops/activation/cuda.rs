use tch::Tensor;

use super::Activation;
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch};

#[repr(C)]
struct Arguments {
    x: Address,
    grad: Address,
    result: Address,
    rows: usize,
    width: usize,
    gelu: bool,
}

pub fn forward(gpu: &dyn Gpu, activation: Activation, x: &Tensor) -> Tensor {
    let kernel = if activation == Activation::SwiGlu { "gated_forward" } else { "plain_forward" };
    run(gpu, kernel, activation, x, None)
}

pub fn backward(gpu: &dyn Gpu, activation: Activation, x: &Tensor, grad: &Tensor) -> Tensor {
    let kernel = if activation == Activation::SwiGlu { "gated_backward" } else { "plain_backward" };
    run(gpu, kernel, activation, x, Some(grad))
}

fn run(gpu: &dyn Gpu, kernel: &str, activation: Activation, x: &Tensor, grad: Option<&Tensor>) -> Tensor {
    let rows = x.row_count();
    let width = x.column_count() / activation.inputs();
    let result = empty([rows, if grad.is_some() { x.column_count() } else { width }], x.options());
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Arguments {
        x: launch.input(x, rows * width * activation.inputs()),
        grad: launch.input(grad, rows * width),
        result: launch.output(&result, result.numel()),
        rows,
        width,
        gelu: activation == Activation::Gelu,
    };
    // SAFETY: `Arguments` mirrors the kernels' struct, and the buffers have the sizes that it states.
    unsafe { launch.run(kernel, Grid::items(rows * launch.packs()), &arguments) };
    result
}
