use tch::{Kind, Tensor};

use super::{Buffers, Coefficients};
use crate::ops::cuda::{Address, Gpu, Launch, TensorList};

#[repr(C)]
struct Arguments {
    table: Address,
    entries: usize,
    grad_factor: Address,
    coefficients: Coefficients,
}

pub fn update(gpu: &dyn Gpu, coefficients: Coefficients, all: &[Buffers], grad_factor: &Tensor) {
    let kind = all.iter().find_map(|buffers| buffers.copy.as_ref()).map_or(Kind::Float, Tensor::kind);
    let launch = Launch::new(gpu, kind, 0);
    let mut list = TensorList::default();
    for Buffers { master, grad, exp_avg, exp_avg_sq, copy, has_weight_decay } in all {
        let length = master.numel();
        let [master, exp_avg, exp_avg_sq, grad] =
            [master, exp_avg, exp_avg_sq, grad].map(|buffer| launch.scalars(buffer, Kind::Float, length));
        let copy = copy.as_ref().map_or(Address::NULL, |copy| launch.scalars(copy, kind, length));
        list.push(length, &[master, exp_avg, exp_avg_sq, grad, copy], *has_weight_decay);
    }
    let table = list.upload(gpu.device());
    let arguments = Arguments {
        table: launch.scalars(&table, Kind::Int64, table.numel()),
        entries: list.entries,
        grad_factor: launch.scalars(grad_factor, Kind::Float, 1),
        coefficients,
    };
    // SAFETY: `Arguments` and the table mirror the kernel's structs, and the buffers have the sizes that those state.
    unsafe { launch.run("adamw", list.grid(), &arguments) };
}
