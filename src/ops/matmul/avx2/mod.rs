//! fp32 products for processors whose widest vectors are AVX2's.
//!
//! On the shapes of a training step, libtorch's MKL spends a fifth of its time copying operands and waiting for its
//! slowest thread, and the `gemm` and `faer` crates are no faster (docs/performance.md). Here one operand is cut into
//! blocks that fit a core's second-level cache. A thread takes a block, packs it, and runs the other operand past
//! it. So weights are packed once and activations mostly not at all. Each element of the result is summed in one
//! order, whatever the thread count.

mod pack;
mod panels;
mod tasks;
mod tile;

use std::cell::RefCell;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Addend;
use crate::device::{TensorExt, empty, threads};
use crate::mesh::runs;
pub use pack::Lines;
pub use panels::{Panels, Room};
use tasks::{depth_runs, tasks};
pub use tile::Total;
use tile::{COLUMNS, ROWS};

thread_local! {
    /// The packed block that this thread is working on.
    static BLOCK: RefCell<Room> = RefCell::default();
}

fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Where there is AVX-512, MKL's kernels are twice as wide as these.
pub fn is_fastest() -> bool {
    is_supported() && !is_x86_feature_detected!("avx512f")
}

/// Whether [`multiply`] can do this product on this processor.
pub fn suits(total: &Tensor, a: &Tensor, addends: &[Addend]) -> bool {
    let has_rows = |matrix: &Tensor| Lines::rows_of(matrix).depth_stride == 1;
    is_supported()
        && a.numel() > 0
        && has_rows(total)
        && addends.iter().all(|addend| has_rows(a) && has_rows(&addend.a))
}

/// Sets `total` to `a b` plus the `addends`, or `adds` that to it. All are fp32, and `total` overlaps no other.
pub fn multiply(total: &Tensor, a: &Tensor, b: &Tensor, addends: &[Addend], adds: bool) {
    assert!(suits(total, a, addends));
    let main = Product::new(total, 0..total.column_count(), a, b, adds);
    if main.left.depth_stride != 1 {
        return by_left_blocks(&main);
    }
    let addends = addends.iter().map(|addend| Product::new(total, addend.columns.clone(), &addend.a, &addend.b, true));
    by_right_blocks(&main, &addends.collect::<Vec<_>>());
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

/// Runs `work` with this thread's room for a block of `floats`.
fn with_block(floats: usize, work: impl FnOnce(*mut f32)) {
    BLOCK.with_borrow_mut(|room| work(room.of(floats)));
}

/// The forward pass and the input's gradient: the left operand's rows are read where they are. The addends join
/// each run of rows while it is in the nearest cache, and so cost no pass over the result.
fn by_right_blocks(main: &Product, addends: &[Product]) {
    threads::for_each(tasks([main.right.count, COLUMNS], [main.left.count, ROWS]), |[columns, rows]| {
        for depth in depth_runs(main.left.depth) {
            let joining = addends.iter().filter(|_| depth.end == main.left.depth);
            let parts: Vec<_> = std::iter::once((main, depth.clone()))
                .chain(joining.map(|addend| (addend, 0..addend.left.depth)))
                .map(|(product, depth)| product.part(rows.clone(), columns.clone(), depth))
                .collect();
            // SAFETY: the processor has AVX2, the block has room for all parts, and tasks write different tiles.
            with_block(parts.iter().map(|part| part.right.packed_len(COLUMNS)).sum(), |block| unsafe {
                let mut next = block;
                for part in &parts {
                    part.right.pack::<COLUMNS>(next);
                    next = next.add(part.right.packed_len(COLUMNS));
                }
                for row in (0..rows.len()).step_by(ROWS) {
                    let mut panel = block;
                    for Product { total, left, adds, .. } in &parts {
                        let left = left.part(row..left.count, 0..left.depth);
                        for column in (0..total.columns).step_by(COLUMNS) {
                            tile::multiply(total, [row, column], &left, panel, *adds);
                            panel = panel.add(COLUMNS * left.depth);
                        }
                    }
                }
            });
        }
    });
}

/// A weight's gradient: both operands are transposed activations. The right one is packed once for all threads.
fn by_left_blocks(whole: &Product) {
    let (right, all_depth) = (whole.right, whole.right.depth);
    let packed = empty([right.count.div_ceil(COLUMNS), COLUMNS * all_depth], (Kind::Float, Device::Cpu));
    let panels = Lines::rows_of(&packed);
    // SAFETY: the processor has AVX2, and each run of columns has panels of its own.
    threads::for_each(runs(right.count, 3 * COLUMNS), |run| unsafe {
        right.part(run.clone(), 0..all_depth).pack::<COLUMNS>(panels.at(run.start / COLUMNS, 0).cast_mut());
    });
    threads::for_each(tasks([whole.left.count, ROWS], [right.count, COLUMNS]), |[rows, columns]| {
        for depth in depth_runs(all_depth) {
            let Product { total, left, adds, .. } = whole.part(rows.clone(), columns.clone(), depth.clone());
            // SAFETY: as in `by_right_blocks`.
            with_block(left.packed_len(ROWS), |block| unsafe {
                left.pack::<ROWS>(block);
                for column in (0..total.columns).step_by(COLUMNS) {
                    let panel = panels.at((columns.start + column) / COLUMNS, depth.start * COLUMNS);
                    for row in (0..total.rows).step_by(ROWS) {
                        let rows = Lines {
                            data: block.add(row * left.depth),
                            count: ROWS,
                            depth: left.depth,
                            line_stride: 1,
                            depth_stride: ROWS,
                        };
                        tile::multiply(&total, [row, column], &rows, panel, adds);
                    }
                }
            });
        }
    });
}
