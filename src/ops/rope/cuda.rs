use tch::Tensor;

use super::{Angles, Direction};
use crate::device::TensorExt;
use crate::ops::cuda::{Address, Gpu, Grid, Launch};

#[repr(C)]
struct Rope {
    heads: Address,
    cos: Address,
    sin: Address,
    rows: usize,
    stride: usize,
    heads_per_row: usize,
    half: usize,
    sign: f32,
}

pub fn rotate(gpu: &dyn Gpu, angles: &Angles, heads: &Tensor, direction: Direction) {
    let rows = heads.row_count();
    let half = angles.cos.column_count();
    let heads_per_row = heads.column_count() / (2 * half);
    let mut launch = Launch::new(gpu, heads.kind(), half);
    let (heads, stride) = launch.strided(heads);
    let cos = launch.floats(&angles.cos, rows * half);
    let sin = launch.floats(&angles.sin, rows * half);
    let arguments = Rope { heads, cos, sin, rows, stride, heads_per_row, half, sign: direction.sign() };
    // SAFETY: `Rope` mirrors the kernel's struct, and the buffers have the sizes that it states.
    unsafe { launch.run("rope", Grid::items(rows * heads_per_row * launch.packs()), &arguments) };
}
