use tch::Tensor;

use super::{Activation, Operands};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Gpu, Grid, Launch, Strided};

#[repr(C)]
struct Arguments {
    input: Strided,
    multiplier: Strided,
    /// The output in the forward pass, and its gradient in the backward pass.
    output: Strided,
    grad_input: Strided,
    grad_multiplier: Strided,
    rows: usize,
    width: usize,
    function: Activation,
}

pub fn forward(gpu: &dyn Gpu, activation: Activation, operands: &Operands) -> Tensor {
    let input = &operands.input;
    let output = empty([input.row_count(), input.column_count()], input.options());
    run(gpu, activation, operands, &output, None);
    output
}

pub fn backward(gpu: &dyn Gpu, activation: Activation, operands: &Operands, grad: &Tensor, grads: &Operands) {
    run(gpu, activation, operands, grad, Some(grads));
}

fn run(gpu: &dyn Gpu, function: Activation, operands: &Operands, output: &Tensor, grads: Option<&Operands>) {
    let rows = output.row_count();
    let width = output.column_count();
    let mut launch = Launch::new(gpu, output.kind(), width);
    let arguments = Arguments {
        input: launch.strided(&operands.input, rows),
        multiplier: launch.strided(&operands.multiplier, rows),
        output: launch.strided(output, rows),
        grad_input: launch.strided(grads.map(|grads| &grads.input), rows),
        grad_multiplier: launch.strided(grads.and_then(|grads| grads.multiplier.as_ref()), rows),
        rows,
        width,
        function,
    };
    let kernel = if grads.is_some() { "activation_backward" } else { "activation_forward" };
    // SAFETY: `Arguments` mirrors the kernels' struct, and the buffers have the sizes that it states.
    unsafe { launch.run(kernel, Grid::items(rows * launch.packs()), &arguments) };
}
