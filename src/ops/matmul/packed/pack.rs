//! Copies an operand into panels, in the order in which a tile reads it.

use std::arch::x86_64::*;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

/// A strided view of an operand as `count` lines, which are the left operand's rows or the right one's columns. Each
/// line has `depth` elements, one for each term of a dot product.
#[derive(Clone, Copy)]
pub struct Lines {
    pub data: *const f32,
    pub count: usize,
    pub depth: usize,
    pub line_stride: usize,
    pub depth_stride: usize,
}

// SAFETY: it is only read.
unsafe impl Sync for Lines {}

/// How many indices ahead memory is prefetched, since the hardware's prefetcher does not follow long strides.
const PREFETCH_DISTANCE: usize = 8;
const FLOATS_PER_CACHE_LINE: usize = 16;

impl Lines {
    pub fn rows_of(matrix: &Tensor) -> Self {
        assert!(matrix.kind() == Kind::Float && matrix.device() == Device::Cpu);
        let pair = |sizes: Vec<i64>| <[i64; 2]>::try_from(sizes).expect("a matrix").map(|size| size as usize);
        let [count, depth] = pair(matrix.size());
        let [line_stride, depth_stride] = pair(matrix.stride());
        // The stride of a single element may be anything.
        let depth_stride = if depth <= 1 { 1 } else { depth_stride };
        Self { data: matrix.data_ptr().cast(), count, depth, line_stride, depth_stride }
    }

    pub fn at(&self, line: usize, index: usize) -> *const f32 {
        self.data.wrapping_add(line * self.line_stride + index * self.depth_stride)
    }

    pub fn part(&self, lines: Range<usize>, depth: Range<usize>) -> Self {
        Self { data: self.at(lines.start, depth.start), count: lines.len(), depth: depth.len(), ..*self }
    }

    pub fn transposed(&self) -> Self {
        let Self { data, count, depth, line_stride, depth_stride } = *self;
        Self { data, count: depth, depth: count, line_stride: depth_stride, depth_stride: line_stride }
    }

    pub fn packed_len(&self, width: usize) -> usize {
        self.count.next_multiple_of(width) * self.depth
    }

    /// Fills `panels` as `[panel][index][line]`, with `WIDTH` lines in a panel. The last is padded with zeros.
    ///
    /// # Safety
    /// `self` describes live memory, and `panels` has room for [`Lines::packed_len`] elements.
    #[target_feature(enable = "avx2")]
    pub unsafe fn pack<const WIDTH: usize>(&self, panels: *mut f32) {
        let destination = |line: usize, index: usize| {
            panels.wrapping_add(line / WIDTH * WIDTH * self.depth + index * WIDTH + line % WIDTH)
        };
        let full_panel_lines = self.count / WIDTH * WIDTH;
        // SAFETY: every line and index is within the counts.
        unsafe {
            let copied_depth = if self.line_stride == 1 {
                for index in 0..self.depth {
                    for line in (0..full_panel_lines).step_by(FLOATS_PER_CACHE_LINE) {
                        _mm_prefetch::<_MM_HINT_T0>(self.at(line, index + PREFETCH_DISTANCE).cast());
                    }
                    for line in (0..full_panel_lines).step_by(WIDTH) {
                        destination(line, index).copy_from_nonoverlapping(self.at(line, index), WIDTH);
                    }
                }
                self.depth
            } else if self.depth_stride == 1 && WIDTH.is_multiple_of(8) {
                for line in (0..full_panel_lines).step_by(8) {
                    for index in (0..self.depth / 4).map(|quarter| 4 * quarter) {
                        if index % FLOATS_PER_CACHE_LINE == 0 {
                            for next in 8..16 {
                                _mm_prefetch::<_MM_HINT_T0>(self.at(line + next, index).cast());
                            }
                        }
                        for (offset, elements) in self.transpose_8x4(line, index).into_iter().enumerate() {
                            _mm256_storeu_ps(destination(line, index + offset), elements);
                        }
                    }
                }
                self.depth / 4 * 4
            } else {
                0
            };
            // What the fast paths have left is copied one element at a time.
            for line in 0..self.count.next_multiple_of(WIDTH) {
                let first_index = if line < full_panel_lines { copied_depth } else { 0 };
                for index in first_index..self.depth {
                    *destination(line, index) = if line < self.count { *self.at(line, index) } else { 0.0 };
                }
            }
        }
    }

    /// Transposes four elements of each of eight lines, so that each vector has the eight lines' elements at one index.
    #[target_feature(enable = "avx2")]
    unsafe fn transpose_8x4(&self, line: usize, index: usize) -> [__m256; 4] {
        // SAFETY: the caller has that many lines and indices left.
        let pair =
            |offset| unsafe { _mm256_loadu2_m128(self.at(line + offset + 4, index), self.at(line + offset, index)) };
        let a = pair(0);
        let b = pair(1);
        let c = pair(2);
        let d = pair(3);
        let low_ab = _mm256_unpacklo_ps(a, b);
        let low_cd = _mm256_unpacklo_ps(c, d);
        let high_ab = _mm256_unpackhi_ps(a, b);
        let high_cd = _mm256_unpackhi_ps(c, d);
        [
            _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
            _mm256_shuffle_ps::<0xEE>(low_ab, low_cd),
            _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
            _mm256_shuffle_ps::<0xEE>(high_ab, high_cd),
        ]
    }
}
