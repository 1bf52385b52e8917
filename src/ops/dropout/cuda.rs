use tch::{Kind, Tensor};

use super::{Dropout, FIRST_MULTIPLIER, SECOND_MULTIPLIER};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch};

#[repr(C)]
struct Arguments {
    x: Address,
    token_keys: Address,
    output: Address,
    rows: usize,
    width: usize,
    first_key: u32,
    threshold: u32,
    first_multiplier: u32,
    second_multiplier: u32,
    scale: f32,
}

pub fn apply(gpu: &dyn Gpu, dropout: &Dropout, x: &Tensor) -> Tensor {
    let rows = x.row_count();
    let width = x.column_count();
    let output = empty([rows, width], x.options());
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Arguments {
        x: launch.input(x, rows * width),
        token_keys: launch.scalars(dropout.token_keys, Kind::Int64, rows),
        output: launch.output(&output, rows * width),
        rows,
        width,
        first_key: dropout.site.wrapping_add(dropout.first_column as u32),
        threshold: dropout.threshold(),
        first_multiplier: FIRST_MULTIPLIER,
        second_multiplier: SECOND_MULTIPLIER,
        scale: dropout.scale(),
    };
    // SAFETY: `Arguments` mirrors the kernel's struct, and the buffers have the sizes that it states.
    unsafe { launch.run("dropout", Grid::items(rows * launch.packs()), &arguments) };
    output
}
