//! Memory for packed operands, which a thread keeps from product to product.

use super::pack::Lines;
use super::tile::{COLUMNS, Panels};
use super::vector::Vectors;

#[derive(Default)]
pub struct Room(Vec<f32>);

impl Room {
    /// Starts at a cache line. What was packed here before is lost.
    pub fn of(&mut self, floats: usize) -> *mut f32 {
        self.0.resize(self.0.len().max(floats + COLUMNS), 0.0);
        let start = self.0.as_mut_ptr();
        start.wrapping_add(start.align_offset(COLUMNS * size_of::<f32>()))
    }

    /// The panels last until this room is next used.
    ///
    /// # Safety
    /// `right` describes live memory.
    pub unsafe fn pack(&mut self, vectors: Vectors, right: Lines) -> Panels {
        // SAFETY: there is room.
        unsafe { Panels::pack(vectors, right, self.of(right.packed_len(COLUMNS))) }
    }
}
