use tch::{Kind, Tensor};

use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Grid, Launch, body_and_tail};

/// The elements that a block sums in fp32. The blocks' sums are added in fp64.
const PER_BLOCK: usize = 1 << 14;

#[repr(C)]
struct SquareSum {
    values: Address,
    sums: Address,
    length: usize,
    per_block: usize,
}

pub fn add_squares(gpu: &dyn Gpu, total: &Tensor, values: &Tensor) {
    for part in body_and_tail(values.numel()) {
        let length = part.len();
        let blocks = part.len().div_ceil(PER_BLOCK);
        let sums = empty([blocks], values.options());
        let mut launch = Launch::new(gpu, Kind::Float, length);
        let arguments = SquareSum {
            values: launch.floats(&values.rows(part), length),
            sums: launch.scalars(&sums, Kind::Float, blocks),
            length,
            per_block: PER_BLOCK,
        };
        // SAFETY: `SquareSum` mirrors the kernel's struct, and the buffers have the sizes that it states.
        unsafe { launch.run("square_sum", Grid::blocks(blocks), &arguments) };
        total.accumulate(&sums.sum(Kind::Double));
    }
}
