use tch::{Kind, Tensor};

use super::{Dropout, FIRST_MULTIPLIER, SECOND_MULTIPLIER};
use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch};

/// A dropout, as the kernels take it.
#[repr(C)]
pub struct Mask {
    token_keys: Address,
    first_key: u32,
    threshold: u32,
    first_multiplier: u32,
    second_multiplier: u32,
    scale: f32,
}

#[repr(C)]
struct Arguments {
    x: Address,
    output: Address,
    rows: usize,
    width: usize,
    mask: Mask,
}

impl Mask {
    pub fn new(dropout: &Dropout, launch: &Launch, rows: usize) -> Self {
        Self {
            token_keys: launch.scalars(dropout.token_keys, Kind::Int64, rows),
            first_key: dropout.site.wrapping_add(dropout.first_column as u32),
            threshold: dropout.threshold(),
            first_multiplier: FIRST_MULTIPLIER,
            second_multiplier: SECOND_MULTIPLIER,
            scale: dropout.scale(),
        }
    }
}

pub fn apply(gpu: &dyn Gpu, dropout: &Dropout, x: &Tensor) -> Tensor {
    let rows = x.row_count();
    let width = x.column_count();
    let output = empty([rows, width], x.options());
    let mut launch = Launch::new(gpu, x.kind(), width);
    let arguments = Arguments {
        x: launch.input(x, rows * width),
        output: launch.output(&output, rows * width),
        rows,
        width,
        mask: Mask::new(dropout, &launch, rows),
    };
    // SAFETY: `Arguments` mirrors the kernel's struct, and the buffers have the sizes that it states.
    unsafe { launch.run("dropout", Grid::items(rows * launch.packs()), &arguments) };
    output
}
