use tch::{Kind, Tensor};

use super::{Buffers, Coefficients};
use crate::device::TensorExt;
use crate::ops::cuda::{Address, Gpu, Grid, Launch, body_and_tail};

#[repr(C)]
struct Arguments {
    master: Address,
    mean: Address,
    variance: Address,
    grad: Address,
    grad_scale: Address,
    copy: Address,
    length: usize,
    by: Coefficients,
}

pub fn update(gpu: &dyn Gpu, by: Coefficients, state: Buffers, grad_scale: &Tensor) {
    for part in body_and_tail(state.master.numel()) {
        let (length, copy) = (part.len(), state.copy.as_ref().map(|copy| copy.rows(part.clone())));
        let mut launch = Launch::new(gpu, copy.as_ref().map_or(Kind::Float, Tensor::kind), length);
        let [master, mean, variance, grad] = [&state.master, &state.mean, &state.variance, &state.grad]
            .map(|buffer| launch.floats(&buffer.rows(part.clone()), length));
        let (grad_scale, copy) = (launch.scalars(grad_scale, Kind::Float, 1), launch.output(copy.as_ref(), length));
        let arguments = Arguments { master, mean, variance, grad, grad_scale, copy, length, by };
        // SAFETY: `Arguments` mirrors the kernel's struct, and the buffers have the size that it states.
        unsafe { launch.run("adamw", Grid::items(launch.packs()), &arguments) };
    }
}
