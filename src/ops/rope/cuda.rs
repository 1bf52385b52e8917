use tch::Tensor;

use super::{Angles, Direction};
use crate::device::TensorExt;
use crate::ops::cuda::{Address, Gpu, Grid, Launch, Strided};

#[repr(C)]
struct Rope {
    heads: Strided,
    cos: Address,
    sin: Address,
    rows: usize,
    heads_per_row: usize,
    head_dim: usize,
    pairs: usize,
    sign: f32,
}

pub fn rotate(gpu: &dyn Gpu, angles: &Angles, heads: &Tensor, direction: Direction) {
    let rows = heads.row_count();
    let pairs = angles.cos.column_count();
    let head_dim = angles.head_dim;
    let heads_per_row = heads.column_count() / head_dim;
    let mut launch = Launch::new(gpu, heads.kind(), pairs);
    launch.use_scalar_unless_aligned(head_dim);
    let heads = launch.strided(heads, rows);
    let cos = launch.floats(&angles.cos, rows * pairs);
    let sin = launch.floats(&angles.sin, rows * pairs);
    let arguments = Rope { heads, cos, sin, rows, heads_per_row, head_dim, pairs, sign: direction.sign() };
    // SAFETY: `Rope` mirrors the kernel's struct, and the buffers have the sizes that it states.
    unsafe { launch.run("rope", Grid::items(rows * heads_per_row * launch.packs()), &arguments) };
}
