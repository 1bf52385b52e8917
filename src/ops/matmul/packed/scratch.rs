//! Scratch memory for packed operands, which a thread keeps from one product to the next.

use super::pack::Lines;
use super::simd::Simd;
use super::tile::{COLUMNS, Panels};

#[derive(Default)]
pub struct Scratch {
    buffer: Vec<f32>,
}

impl Scratch {
    /// Returns space for `floats` values that starts at a cache line. What was packed here before is lost.
    pub fn reserve(&mut self, floats: usize) -> *mut f32 {
        self.buffer.resize(self.buffer.len().max(floats + COLUMNS), 0.0);
        let start = self.buffer.as_mut_ptr();
        start.wrapping_add(start.align_offset(COLUMNS * size_of::<f32>()))
    }

    /// The panels last until this buffer is next used.
    ///
    /// # Safety
    /// `right` describes live memory.
    pub unsafe fn pack(&mut self, simd: Simd, right: Lines) -> Panels {
        // SAFETY: the space that is reserved has the packed length.
        unsafe { Panels::pack(simd, right, self.reserve(right.packed_len(COLUMNS))) }
    }
}
