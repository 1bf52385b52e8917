use tch::{Kind, Tensor};

use crate::device::{TensorExt, empty};
use crate::ops::cuda::{Address, Gpu, Launch, TensorList};

#[repr(C)]
struct SquareSum {
    table: Address,
    entries: usize,
    sums: Address,
}

/// Each block sums its elements in fp32, and the blocks' sums are added in fp64.
pub fn add_squares(gpu: &dyn Gpu, total: &Tensor, all: &[Tensor]) {
    let launch = Launch::new(gpu, Kind::Float, 0);
    let mut list = TensorList::default();
    for values in all {
        list.push(values.numel(), &[launch.scalars(values, Kind::Float, values.numel())], false);
    }
    let table = list.upload(gpu.device());
    let sums = empty([list.blocks], (Kind::Float, gpu.device()));
    let arguments = SquareSum {
        table: launch.scalars(&table, Kind::Int64, table.numel()),
        entries: list.entries,
        sums: launch.scalars(&sums, Kind::Float, list.blocks),
    };
    // SAFETY: `SquareSum` and the table mirror the kernel's structs, and the buffers have the sizes that those state.
    unsafe { launch.run("square_sum", list.grid(), &arguments) };
    total.accumulate(&sums.sum(Kind::Double));
}
