//! The innermost loop: one tile of a product, summed in registers.
//!
//! A tile is [`ROWS`] high. With AVX2 it is one panel wide, and its sums take 12 of the 16 registers; with AVX-512 up
//! to four, and they take 24 of 32. Both add the same terms in the same order, and so give the same bits.

use std::arch::x86_64::{__m256, __m512, _MM_HINT_T1, _mm_prefetch};
use std::ops::Range;

use super::pack::Lines;
use super::vector::{Vector, Vectors};
use crate::mesh::runs;

pub const ROWS: usize = 6;
/// The columns in a panel of the right operand: one cache line.
pub const COLUMNS: usize = 16;

/// A matrix whose rows are contiguous.
#[derive(Clone, Copy)]
pub struct Total {
    pub data: *mut f32,
    pub row_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

// SAFETY: threads write to different tiles of it.
unsafe impl Sync for Total {}

impl Total {
    pub fn over(rows: Lines) -> Self {
        assert!(rows.depth_stride == 1 && (rows.line_stride >= rows.depth || rows.count <= 1));
        Self { data: rows.data.cast_mut(), row_stride: rows.line_stride, rows: rows.count, columns: rows.depth }
    }

    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let data = self.data.wrapping_add(rows.start * self.row_stride + columns.start);
        Self { data, rows: rows.len(), columns: columns.len(), ..*self }
    }
}

/// A packed right operand, and the vectors that multiply by it.
#[derive(Clone, Copy)]
pub struct Panels {
    pub(super) vectors: Vectors,
    pub(super) data: *const f32,
    /// The floats from one panel to the next.
    pub(super) stride: usize,
}

// SAFETY: it is only read.
unsafe impl Sync for Panels {}

impl Panels {
    /// # Safety
    /// `right` describes live memory, and `room` has its [`Lines::packed_len`].
    pub(super) unsafe fn pack(vectors: Vectors, right: Lines, room: *mut f32) -> Self {
        // SAFETY: `vectors` vouches for AVX2, and the caller for the rest.
        unsafe { right.pack::<COLUMNS>(room) };
        Self { vectors, data: room, stride: COLUMNS * right.depth }
    }

    /// The operand from this index of the sum, and from this column, which is a multiple of [`COLUMNS`].
    pub fn starting_at(self, index: usize, column: usize) -> Self {
        Self { data: self.at(index, column), ..self }
    }

    #[inline(always)]
    fn at(self, index: usize, column: usize) -> *const f32 {
        self.data.wrapping_add(column / COLUMNS * self.stride + index * COLUMNS + column % COLUMNS)
    }

    /// Sets `total` to `left` times this operand, or `adds` that to it, one row of tiles after another.
    ///
    /// # Safety
    /// All three describe live memory. `left` has `total`'s rows, and this operand has its columns and `left`'s depth.
    pub unsafe fn multiply(self, total: &Total, left: &Lines, adds: bool) {
        // SAFETY: the caller's promise. The usual strides get code of their own, in which they are constants.
        unsafe {
            match left.depth_stride {
                1 => self.by_tiles::<1>(total, left, adds),
                ROWS => self.by_tiles::<ROWS>(total, left, adds),
                _ => self.by_tiles::<0>(total, left, adds),
            }
        }
    }

    /// `STEP` is `left`'s depth stride, or 0 for any.
    unsafe fn by_tiles<const STEP: usize>(self, total: &Total, left: &Lines, adds: bool) {
        for rows in runs(total.rows, ROWS) {
            let left = left.part(rows.clone(), 0..left.depth);
            for columns in runs(total.columns, width(self.vectors)) {
                let tile = match (self.vectors.are_avx512(), columns.len().div_ceil(COLUMNS)) {
                    (false, _) => avx2_tile::<STEP>,
                    (true, 1) => avx512_tile::<STEP, 1>,
                    (true, 2) => avx512_tile::<STEP, 2>,
                    (true, 3) => avx512_tile::<STEP, 3>,
                    (true, _) => avx512_tile::<STEP, 4>,
                };
                let right = self.starting_at(0, columns.start);
                // SAFETY: the processor has these vectors, and the tile lies within the caller's operands.
                unsafe { tile(&total.part(rows.clone(), columns), &left, right, adds) };
            }
        }
    }
}

/// The columns in the widest tile.
pub fn width(vectors: Vectors) -> usize {
    if vectors.are_avx512() { 4 * COLUMNS } else { COLUMNS }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn avx2_tile<const STEP: usize>(total: &Total, left: &Lines, right: Panels, adds: bool) {
    // SAFETY: as for `Panels::multiply`.
    unsafe { tile::<__m256, STEP, 2>(total, left, right, adds) }
}

#[target_feature(enable = "avx512f")]
unsafe fn avx512_tile<const STEP: usize, const PANELS: usize>(total: &Total, left: &Lines, right: Panels, adds: bool) {
    // SAFETY: as for `Panels::multiply`.
    unsafe { tile::<__m512, STEP, PANELS>(total, left, right, adds) }
}

/// A `total` of at most [`ROWS`] rows and `WIDTH` vectors. It has no closure around a vector instruction, since that
/// would not be compiled for the caller's instruction set.
#[inline(always)]
unsafe fn tile<V: Vector, const STEP: usize, const WIDTH: usize>(
    total: &Total,
    left: &Lines,
    mut right: Panels,
    adds: bool,
) {
    let (depth, step) = (left.depth, if STEP == 0 { left.depth_stride } else { STEP });
    // Past the end the last row is read again, and those sums are not stored.
    let mut left: [_; ROWS] = std::array::from_fn(|row| left.at(row.min(total.rows - 1), 0));
    // SAFETY: the operands are the caller's promise. A prefetch may name any address.
    unsafe {
        for row in 0..ROWS {
            // A row that starts within a cache line ends within one more.
            for line in 0..WIDTH * V::LANES / COLUMNS + 1 {
                let column = (line * COLUMNS).min(WIDTH * V::LANES - 1);
                _mm_prefetch::<_MM_HINT_T1>(total.data.wrapping_add(row * total.row_stride + column).cast());
            }
        }
        let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
        // Unrolled, so that counting takes few of the processor's slots.
        for _ in 0..depth / 4 {
            add_terms(&mut sums, &left, step, right, 0);
            add_terms(&mut sums, &left, step, right, 1);
            add_terms(&mut sums, &left, step, right, 2);
            add_terms(&mut sums, &left, step, right, 3);
            (left, right) = (left.map(|row| row.wrapping_add(4 * step)), right.starting_at(4, 0));
        }
        for index in 0..depth % 4 {
            add_terms(&mut sums, &left, step, right, index);
        }

        if total.rows == ROWS && total.columns == WIDTH * V::LANES {
            for (row, sums) in sums.iter().enumerate() {
                for (vector, sum) in sums.iter().enumerate() {
                    let place = total.data.add(row * total.row_stride + vector * V::LANES);
                    if adds { sum.plus(V::load(place)) } else { *sum }.store(place);
                }
            }
        } else {
            // A copy, so that `sums` needs no address and stays in registers.
            let spilled = sums;
            for (row, sums) in spilled.iter().enumerate().take(total.rows) {
                let places = std::slice::from_raw_parts_mut(total.data.add(row * total.row_stride), total.columns);
                for (place, &sum) in
                    places.iter_mut().zip(std::slice::from_raw_parts(sums.as_ptr().cast::<f32>(), total.columns))
                {
                    *place = if adds { sum + *place } else { sum };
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
                *sum = sum.plus_product(left, columns);
            }
        }
    }
}
