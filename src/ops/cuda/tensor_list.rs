//! Lets one launch work on any number of flat tensors, through a table on the device. Each block of the grid finds its
//! tensor there, and takes a run of its elements. `common.cuh` has the other side.

use tch::{Device, Tensor};

use super::launch::{Address, Grid};
use crate::device::upload;

/// `common.cuh` has the same constant.
const ELEMENTS_PER_BLOCK: usize = 1 << 14;

#[derive(Default)]
pub struct TensorList {
    table: Vec<i64>,
    pub entries: usize,
    pub blocks: usize,
}

impl TensorList {
    /// Adds an entry of `buffers` that all have `length` elements, and of one `flag` for the kernel's own use.
    pub fn push(&mut self, length: usize, buffers: &[Address], flag: bool) {
        let is_aligned = buffers.iter().all(|buffer| buffer.is_vector_aligned());
        self.table.extend([self.blocks as i64, length as i64, is_aligned.into(), flag.into()]);
        self.table.extend(buffers.iter().map(|buffer| buffer.0 as i64));
        self.entries += 1;
        self.blocks += length.div_ceil(ELEMENTS_PER_BLOCK);
    }

    pub fn upload(&self, device: Device) -> Tensor {
        upload(&self.table, device)
    }

    pub fn grid(&self) -> Grid {
        Grid::blocks(self.blocks)
    }
}
