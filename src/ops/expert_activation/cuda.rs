use tch::{Kind, Tensor};

use super::{ExpertActivation, Gradients};
use crate::device::{TensorExt, empty};
use crate::ops::activation::Activation;
use crate::ops::cuda::{Address, Gpu, Grid, Launch, Strided};

#[repr(C)]
struct Arguments {
    projected: Strided,
    bias: Strided,
    experts: Address,
    weights: Address,
    /// The output in the forward pass, and its gradient in the backward pass.
    output: Strided,
    grad_projected: Strided,
    grad_weights: Address,
    rows: usize,
    width: usize,
    function: Activation,
    /// It is 0 where there is no clamp.
    alpha: f32,
    limit: f32,
}

fn prepare<'a>(
    gpu: &'a dyn Gpu,
    op: &ExpertActivation,
    output: &Tensor,
    grads: Option<&Gradients>,
) -> (Launch<'a>, Arguments) {
    let rows = op.projected.row_count();
    let mut launch = Launch::new(gpu, op.projected.kind(), op.width());
    let bias = op.bias.as_ref();
    let arguments = Arguments {
        projected: launch.strided(op.projected, rows),
        bias: bias.map_or(Strided::NULL, |bias| launch.strided(&bias.values, bias.values.row_count())),
        experts: bias.map_or(Address::NULL, |bias| launch.scalars(&bias.experts, Kind::Int64, rows)),
        weights: launch.scalars(op.weights, Kind::Float, rows),
        output: launch.strided(output, rows),
        grad_projected: launch.strided(grads.map(|grads| &grads.projected), rows),
        grad_weights: grads.map_or(Address::NULL, |grads| launch.scalars(&grads.weights, Kind::Float, rows)),
        rows,
        width: op.width(),
        function: op.gating.function,
        alpha: op.gating.clamp.map_or(0.0, |clamp| clamp.alpha),
        limit: op.gating.clamp.map_or(0.0, |clamp| clamp.limit),
    };
    (launch, arguments)
}

pub fn forward(gpu: &dyn Gpu, op: &ExpertActivation) -> Tensor {
    let output = empty([op.projected.row_count(), op.width()], op.projected.options());
    let (launch, arguments) = prepare(gpu, op, &output, None);
    // SAFETY: `Arguments` mirrors the kernels' struct, and the buffers have the sizes that it states.
    unsafe { launch.run("expert_activation_forward", Grid::items(arguments.rows * launch.packs()), &arguments) };
    output
}

pub fn backward(gpu: &dyn Gpu, op: &ExpertActivation, grad: &Tensor) -> Gradients {
    let grads = Gradients { projected: op.projected.empty_like(), weights: op.weights.empty_like() };
    let (launch, arguments) = prepare(gpu, op, grad, Some(&grads));
    // SAFETY: as in `forward`.
    unsafe { launch.run("expert_activation_backward", Grid::rows(arguments.rows, launch.packs()), &arguments) };
    grads
}
