//! The innermost loop: one tile of a product, summed in registers.

use std::arch::x86_64::*;
use std::ops::Range;

use super::pack::Lines;

/// Twelve vectors of sums leave four of the sixteen registers for the operands.
pub const ROWS: usize = 6;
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

/// Writes the tile that starts at `row` and `column`, or adds to it, as far as it lies within `total`.
///
/// # Safety
/// `left` starts at the tile's first row, and `right` is a packed panel as deep. All three describe live memory.
#[inline]
pub unsafe fn multiply(total: &Total, corner: [usize; 2], left: &Lines, right: *const f32, adds: bool) {
    // SAFETY: the caller's promise. The usual strides get code of their own, in which they are constants.
    unsafe {
        match left.depth_stride {
            1 => multiply_by_step::<1>(total, corner, left, right, adds),
            ROWS => multiply_by_step::<ROWS>(total, corner, left, right, adds),
            _ => multiply_by_step::<0>(total, corner, left, right, adds),
        }
    }
}

/// `STEP` is `left`'s depth stride, or 0 for any.
#[target_feature(enable = "avx2,fma")]
unsafe fn multiply_by_step<const STEP: usize>(
    total: &Total,
    [row, column]: [usize; 2],
    left: &Lines,
    right: *const f32,
    adds: bool,
) {
    let (depth, step) = (left.depth, if STEP == 0 { left.depth_stride } else { STEP });
    // Past the end the last row is read again, and those sums are not stored.
    let left: [_; ROWS] = std::array::from_fn(|row| left.at(row.min(left.count - 1), 0));
    // SAFETY: the operands are the caller's promise. A prefetch may name any address.
    unsafe {
        let corner = total.data.add(row * total.row_stride + column);
        for row in 0..ROWS {
            for column in [0, COLUMNS - 1] {
                _mm_prefetch::<_MM_HINT_T1>(corner.wrapping_add(row * total.row_stride + column).cast());
            }
        }
        let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
        let mut add_terms = |index: usize| {
            let right = [0, 8].map(|half| _mm256_loadu_ps(right.add(index * COLUMNS + half)));
            for (sums, left) in sums.iter_mut().zip(left) {
                let left = _mm256_set1_ps(*left.add(index * step));
                *sums = [_mm256_fmadd_ps(left, right[0], sums[0]), _mm256_fmadd_ps(left, right[1], sums[1])];
            }
        };
        // Unrolled, so that counting takes few of the processor's slots.
        for quarter in 0..depth / 4 {
            add_terms(4 * quarter);
            add_terms(4 * quarter + 1);
            add_terms(4 * quarter + 2);
            add_terms(4 * quarter + 3);
        }
        (depth / 4 * 4..depth).for_each(add_terms);

        if row + ROWS <= total.rows && column + COLUMNS <= total.columns {
            for (row, sums) in sums.into_iter().enumerate() {
                for (half, sum) in sums.into_iter().enumerate() {
                    let place = corner.add(row * total.row_stride + 8 * half);
                    _mm256_storeu_ps(place, if adds { _mm256_add_ps(sum, _mm256_loadu_ps(place)) } else { sum });
                }
            }
        } else {
            let sums: [[f32; COLUMNS]; ROWS] = std::mem::transmute(sums);
            for (row, sums) in sums.iter().enumerate().take(total.rows - row) {
                for (column, &sum) in sums.iter().enumerate().take(total.columns - column) {
                    let place = corner.add(row * total.row_stride + column);
                    *place = if adds { sum + *place } else { sum };
                }
            }
        }
    }
}
