//! fp32 products for processors with AVX2 or AVX-512.
//!
//! On the shapes of a training step, libtorch's MKL spends a fifth of its time copying operands and waiting for its
//! slowest thread, and the `gemm` and `faer` crates are no faster (docs/performance.md). Here one operand is cut into
//! blocks that fit a core's second-level cache. A thread takes a block, packs it, and runs the other operand past
//! it. So weights are packed once and activations mostly not at all. Each element of the result is summed in one
//! order, whatever the thread count.

mod pack;
mod room;
mod tasks;
mod tile;
mod vector;

use std::cell::RefCell;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Addend;
use crate::device::{TensorExt, empty, threads};
use crate::mesh::runs;
pub use pack::Lines;
pub use room::Room;
use tasks::{depth_runs, tasks};
use tile::ROWS;
pub use tile::{COLUMNS, Panels, Total};
pub use vector::Vectors;

thread_local! {
    /// The packed block that this thread is working on, and its addends'.
    static ROOMS: RefCell<Vec<Room>> = RefCell::default();
}

/// Whether [`multiply`] can do this product.
pub fn suits(total: &Tensor, a: &Tensor, addends: &[Addend]) -> bool {
    let has_rows = |matrix: &Tensor| Lines::rows_of(matrix).depth_stride == 1;
    a.numel() > 0 && has_rows(total) && addends.iter().all(|addend| has_rows(a) && has_rows(&addend.a))
}

/// Sets `total` to `a b` plus the `addends`, or `adds` that to it. All are fp32, and `total` overlaps no other.
pub fn multiply(vectors: Vectors, total: &Tensor, a: &Tensor, b: &Tensor, addends: &[Addend], adds: bool) {
    assert!(suits(total, a, addends));
    let main = Product::new(total, 0..total.column_count(), a, b, adds);
    if main.left.depth_stride != 1 {
        return by_left_blocks(vectors, &main);
    }
    let addends = addends.iter().map(|addend| Product::new(total, addend.columns.clone(), &addend.a, &addend.b, true));
    by_right_blocks(vectors, &main, &addends.collect::<Vec<_>>());
}

/// A product whose shapes have been checked, so that every line of it lies inside a live tensor.
#[derive(Clone, Copy)]
struct Product {
    total: Total,
    left: Lines,
    right: Lines,
    /// Where `total` starts in the whole result.
    first_column: usize,
    adds: bool,
}

impl Product {
    fn new(total: &Tensor, columns: Range<usize>, a: &Tensor, b: &Tensor, adds: bool) -> Self {
        let [total, left, right] = [&total.columns(columns.clone()), a, &b.tr()].map(Lines::rows_of);
        assert!(left.depth == right.depth && [total.count, total.depth] == [left.count, right.count]);
        Self { total: Total::over(total), left, right, first_column: columns.start, adds }
    }

    /// The terms at `depth` of those of the whole result's `rows` and `columns` that this product reaches.
    fn part(&self, rows: Range<usize>, columns: Range<usize>, depth: Range<usize>) -> Self {
        let own = |column: usize| column.saturating_sub(self.first_column).min(self.total.columns);
        let columns = own(columns.start)..own(columns.end);
        Self {
            total: self.total.part(rows.clone(), columns.clone()),
            left: self.left.part(rows, depth.clone()),
            first_column: self.first_column + columns.start,
            adds: self.adds || depth.start > 0,
            right: self.right.part(columns, depth),
        }
    }
}

/// The forward pass and the input's gradient: the left operand's rows are read where they are. The addends join
/// each run of rows while it is in the nearest cache, and so cost no pass over the result.
fn by_right_blocks(vectors: Vectors, main: &Product, addends: &[Product]) {
    let (columns, rows) = ([main.right.count, tile::width(vectors)], [main.left.count, ROWS]);
    threads::for_each(tasks(columns, rows), |[columns, rows]| {
        for depth in depth_runs(main.left.depth) {
            let joining = addends.iter().filter(|_| depth.end == main.left.depth);
            let parts: Vec<_> = std::iter::once((main, depth.clone()))
                .chain(joining.map(|addend| (addend, 0..addend.left.depth)))
                .map(|(product, depth)| product.part(rows.clone(), columns.clone(), depth))
                .collect();
            // SAFETY: each part has a room of its own, and tasks write different tiles.
            ROOMS.with_borrow_mut(|rooms| unsafe {
                rooms.resize_with(rooms.len().max(parts.len()), Room::default);
                let packed = Vec::from_iter(parts.iter().zip(rooms).map(|(part, room)| room.pack(vectors, part.right)));
                for rows in runs(rows.len(), ROWS) {
                    for (Product { total, left, adds, .. }, right) in parts.iter().zip(&packed) {
                        let total = total.part(rows.clone(), 0..total.columns);
                        right.multiply(&total, &left.part(rows.clone(), 0..left.depth), *adds);
                    }
                }
            });
        }
    });
}

/// A weight's gradient: both operands are transposed activations. The right one is packed once for all threads.
fn by_left_blocks(vectors: Vectors, whole: &Product) {
    let (right, all_depth) = (whole.right, whole.right.depth);
    let packed = empty([right.count.div_ceil(COLUMNS), COLUMNS * all_depth], (Kind::Float, Device::Cpu));
    let panels = Panels { vectors, data: packed.data_ptr().cast(), stride: COLUMNS * all_depth };
    // SAFETY: each run of columns has panels of its own.
    threads::for_each(runs(right.count, 3 * COLUMNS), |run| unsafe {
        Panels::pack(vectors, right.part(run.clone(), 0..all_depth), panels.starting_at(0, run.start).data.cast_mut());
    });
    let width = tile::width(vectors);
    threads::for_each(tasks([whole.left.count, ROWS], [right.count, width]), |[rows, columns]| {
        for depth in depth_runs(all_depth) {
            let Product { total, left, adds, .. } = whole.part(rows.clone(), columns.clone(), depth.clone());
            // SAFETY: `vectors` vouches for AVX2, there is room for the block, and tasks write different tiles.
            ROOMS.with_borrow_mut(|rooms| unsafe {
                rooms.resize_with(rooms.len().max(1), Room::default);
                let block = rooms[0].of(left.packed_len(ROWS));
                left.pack::<ROWS>(block);
                for tile_columns in runs(total.columns, width) {
                    let right = panels.starting_at(depth.start, columns.start + tile_columns.start);
                    for rows in runs(total.rows, ROWS) {
                        let data = block.add(rows.start * left.depth);
                        let left = Lines { data, count: ROWS, depth: left.depth, line_stride: 1, depth_stride: ROWS };
                        right.multiply(&total.part(rows, tile_columns.clone()), &left, adds);
                    }
                }
            });
        }
    });
}
