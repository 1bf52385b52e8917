use tch::{Kind, Tensor};

use super::{Buffers, Coefficients};
use crate::device::TensorExt;
use crate::ops::cuda::{Address, Gpu, Grid, Launch, body_and_tail};

#[repr(C)]
struct Arguments {
    master: Address,
    exp_avg: Address,
    exp_avg_sq: Address,
    grad: Address,
    grad_factor: Address,
    copy: Address,
    length: usize,
    coefficients: Coefficients,
}

pub fn update(gpu: &dyn Gpu, coefficients: Coefficients, state: Buffers, grad_factor: &Tensor) {
    for part in body_and_tail(state.master.numel()) {
        let length = part.len();
        let copy = state.copy.as_ref().map(|copy| copy.rows(part.clone()));
        let mut launch = Launch::new(gpu, copy.as_ref().map_or(Kind::Float, Tensor::kind), length);
        let mut part_of = |buffer: &Tensor| launch.floats(&buffer.rows(part.clone()), length);
        let arguments = Arguments {
            master: part_of(&state.master),
            exp_avg: part_of(&state.exp_avg),
            exp_avg_sq: part_of(&state.exp_avg_sq),
            grad: part_of(&state.grad),
            grad_factor: launch.scalars(grad_factor, Kind::Float, 1),
            copy: launch.output(copy.as_ref(), length),
            length,
            coefficients,
        };
        // SAFETY: `Arguments` mirrors the kernel's struct, and the buffers have the size that it states.
        unsafe { launch.run("adamw", Grid::items(launch.packs()), &arguments) };
    }
}
