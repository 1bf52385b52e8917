//! The cases of unpacking NF4.

use tch::{Device, Tensor};

use super::{Case, Inputs};
use crate::device::host;
use crate::ops::Kernels;
use crate::ops::nf4::{Blocks, unpack};

const ROWS: usize = 37;

pub fn cases() -> Vec<Case> {
    let case = |(inputs, columns): (usize, usize)| {
        let name = format!("unpacking NF4, {columns} of {inputs} columns");
        Case::new(name, move |kernels, made| vec![last_columns(kernels, made, inputs, columns)])
    };
    // In the first two, rows begin inside blocks.
    [(13, 7), (203, 136), (1536, 1536)].map(case).into()
}

fn last_columns(kernels: &Kernels, made: Inputs, inputs: usize, columns: usize) -> Tensor {
    let matrix = Inputs { device: Device::Cpu, ..made }.fp32("matrix", &[(ROWS * inputs) as i64]);
    let starts = Vec::from_iter((1..=ROWS).map(|end| end * inputs - columns));
    let packed = Blocks::quantize(0, host::slice(&matrix)).pack_rows(&starts, columns);
    unpack(kernels, &packed.to_device(made.device), columns, made.kind)
}
