//! The innermost loop: one tile of a product, summed in registers.
//!
//! A tile is [`ROWS`] high. With AVX2 it is one panel wide, and its sums take 12 of the 16 registers; with AVX-512 up
//! to four, and they take 24 of 32. Both add the same terms in the same order, and so give the same bits.

use std::arch::x86_64::{__m256, __m512, _MM_HINT_T1, _mm_prefetch};
use std::ops::Range;

use super::pack::Lines;
use super::simd::{Simd, Vector};
use crate::mesh::runs;

pub const ROWS: usize = 6;
/// The columns in a panel of the right operand: one cache line.
pub const COLUMNS: usize = 16;

/// The result of a product, or a part of it. Its rows are contiguous.
#[derive(Clone, Copy)]
pub struct Output {
    pub data: *mut f32,
    pub row_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

// SAFETY: threads write to different tiles of it.
unsafe impl Sync for Output {}

impl Output {
    pub fn new(rows: Lines) -> Self {
        assert!(rows.depth_stride == 1 && (rows.line_stride >= rows.depth || rows.count <= 1));
        Self { data: rows.data.cast_mut(), row_stride: rows.line_stride, rows: rows.count, columns: rows.depth }
    }

    /// # Safety
    /// The memory is live, and nothing else uses that row while the slice does.
    pub unsafe fn row<'a>(&self, index: usize) -> &'a mut [f32] {
        assert!(index < self.rows);
        // SAFETY: the caller guarantees it.
        unsafe { std::slice::from_raw_parts_mut(self.data.add(index * self.row_stride), self.columns) }
    }

    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let data = self.data.wrapping_add(rows.start * self.row_stride + columns.start);
        Self { data, rows: rows.len(), columns: columns.len(), ..*self }
    }
}

/// A packed right operand, and the instruction set that multiplies by it.
#[derive(Clone, Copy)]
pub struct Panels {
    pub(super) simd: Simd,
    pub(super) data: *const f32,
    /// The floats from one panel to the next.
    pub(super) stride: usize,
}

// SAFETY: it is only read.
unsafe impl Sync for Panels {}

impl Panels {
    /// # Safety
    /// `right` describes live memory, and `buffer` has space for its [`Lines::packed_len`].
    pub(super) unsafe fn pack(simd: Simd, right: Lines, buffer: *mut f32) -> Self {
        // SAFETY: `simd` proves that AVX2 is there, and the caller guarantees the rest.
        unsafe { right.pack::<COLUMNS>(buffer) };
        Self { simd, data: buffer, stride: COLUMNS * right.depth }
    }

    /// The part of the operand that starts at this depth and this column. The column is a multiple of [`COLUMNS`].
    pub fn starting_at(self, index: usize, column: usize) -> Self {
        Self { data: self.at(index, column), ..self }
    }

    #[inline(always)]
    fn at(self, index: usize, column: usize) -> *const f32 {
        self.data.wrapping_add(column / COLUMNS * self.stride + index * COLUMNS + column % COLUMNS)
    }

    /// Sets `out` to `left` times this operand, or adds that to it if `accumulate` is set.
    ///
    /// # Safety
    /// All three describe live memory. `left` has `out`'s rows, and this operand has its columns and `left`'s depth.
    pub unsafe fn multiply(self, out: &Output, left: &Lines, accumulate: bool) {
        // SAFETY: the caller guarantees it. Each common stride gets code of its own, in which it is a constant.
        unsafe {
            match left.depth_stride {
                1 => self.by_tiles::<1>(out, left, accumulate),
                ROWS => self.by_tiles::<ROWS>(out, left, accumulate),
                _ => self.by_tiles::<0>(out, left, accumulate),
            }
        }
    }

    /// `STEP` is `left`'s depth stride, or 0 for any.
    unsafe fn by_tiles<const STEP: usize>(self, out: &Output, left: &Lines, accumulate: bool) {
        for rows in runs(out.rows, ROWS) {
            let left = left.part(rows.clone(), 0..left.depth);
            for columns in runs(out.columns, width(self.simd)) {
                let tile = match (self.simd.is_avx512(), columns.len().div_ceil(COLUMNS)) {
                    (false, _) => avx2_tile::<STEP>,
                    (true, 1) => avx512_tile::<STEP, 1>,
                    (true, 2) => avx512_tile::<STEP, 2>,
                    (true, 3) => avx512_tile::<STEP, 3>,
                    (true, _) => avx512_tile::<STEP, 4>,
                };
                let right = self.starting_at(0, columns.start);
                // SAFETY: the processor has this instruction set, and the tile lies within the caller's operands.
                unsafe { tile(&out.part(rows.clone(), columns), &left, right, accumulate) };
            }
        }
    }
}

/// The columns in the widest tile.
pub fn width(simd: Simd) -> usize {
    if simd.is_avx512() { 4 * COLUMNS } else { COLUMNS }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn avx2_tile<const STEP: usize>(out: &Output, left: &Lines, right: Panels, accumulate: bool) {
    // SAFETY: as for `Panels::multiply`.
    unsafe { tile::<__m256, STEP, 2>(out, left, right, accumulate) }
}

#[target_feature(enable = "avx512f")]
unsafe fn avx512_tile<const STEP: usize, const PANELS: usize>(
    out: &Output,
    left: &Lines,
    right: Panels,
    accumulate: bool,
) {
    // SAFETY: as for `Panels::multiply`.
    unsafe { tile::<__m512, STEP, PANELS>(out, left, right, accumulate) }
}

/// Computes a `out` of at most [`ROWS`] rows and `WIDTH` vectors. No vector instruction may be put in a closure here,
/// since a closure would not be compiled for the caller's instruction set.
#[inline(always)]
unsafe fn tile<V: Vector, const STEP: usize, const WIDTH: usize>(
    out: &Output,
    left: &Lines,
    mut right: Panels,
    accumulate: bool,
) {
    let depth = left.depth;
    let step = if STEP == 0 { left.depth_stride } else { STEP };
    // Past the end the last row is read again, and those sums are not stored.
    let mut left: [_; ROWS] = std::array::from_fn(|row| left.at(row.min(out.rows - 1), 0));
    // SAFETY: the caller guarantees the operands. A prefetch may name any address.
    unsafe {
        for row in 0..ROWS {
            // A row that starts within a cache line ends within one more.
            for line in 0..WIDTH * V::LANES / COLUMNS + 1 {
                let column = (line * COLUMNS).min(WIDTH * V::LANES - 1);
                _mm_prefetch::<_MM_HINT_T1>(out.data.wrapping_add(row * out.row_stride + column).cast());
            }
        }
        let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
        // The loop is unrolled, so that its counting takes few instructions.
        for _ in 0..depth / 4 {
            add_terms(&mut sums, &left, step, right, 0);
            add_terms(&mut sums, &left, step, right, 1);
            add_terms(&mut sums, &left, step, right, 2);
            add_terms(&mut sums, &left, step, right, 3);
            left = left.map(|row| row.wrapping_add(4 * step));
            right = right.starting_at(4, 0);
        }
        for index in 0..depth % 4 {
            add_terms(&mut sums, &left, step, right, index);
        }

        if out.rows == ROWS && out.columns == WIDTH * V::LANES {
            for (row, sums) in sums.iter().enumerate() {
                for (vector, sum) in sums.iter().enumerate() {
                    let place = out.data.add(row * out.row_stride + vector * V::LANES);
                    let value = if accumulate { sum.add(V::load(place)) } else { *sum };
                    value.store(place);
                }
            }
        } else {
            // The sums are copied, so that `sums` needs no address and stays in registers.
            let spilled = sums;
            for (row, sums) in spilled.iter().enumerate().take(out.rows) {
                let places = std::slice::from_raw_parts_mut(out.data.add(row * out.row_stride), out.columns);
                let sums = std::slice::from_raw_parts(sums.as_ptr().cast::<f32>(), out.columns);
                for (place, &sum) in places.iter_mut().zip(sums) {
                    *place = if accumulate { sum + *place } else { sum };
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn add_terms<V: Vector, const WIDTH: usize>(
    sums: &mut [[V; WIDTH]; ROWS],
    left: &[*const f32; ROWS],
    step: usize,
    right: Panels,
    index: usize,
) {
    // SAFETY: as for `tile`.
    unsafe {
        let mut columns = [V::splat(0.0); WIDTH];
        for (vector, columns) in columns.iter_mut().enumerate() {
            *columns = V::load(right.at(index, vector * V::LANES));
        }
        for (sums, left) in sums.iter_mut().zip(left) {
            let left = V::splat(*left.add(index * step));
            for (sum, columns) in sums.iter_mut().zip(columns) {
                *sum = sum.add_product(left, columns);
            }
        }
    }
}
