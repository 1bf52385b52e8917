//! Small products on one thread, with a right operand that is packed once and used many times.

use super::pack::Lines;
use super::tile::{self, COLUMNS, ROWS, Total};

/// Room for packed panels, which starts at a cache line.
#[derive(Default)]
pub struct Room(Vec<f32>);

impl Room {
    pub fn of(&mut self, floats: usize) -> *mut f32 {
        self.0.resize(self.0.len().max(floats + COLUMNS), 0.0);
        let start = self.0.as_mut_ptr();
        start.wrapping_add(start.align_offset(COLUMNS * size_of::<f32>()))
    }
}

pub struct Panels<'a> {
    data: *const f32,
    depth: usize,
    _room: &'a mut Room,
}

impl<'a> Panels<'a> {
    /// A product starts at a column that is a multiple of this.
    pub const WIDTH: usize = COLUMNS;

    /// # Safety
    /// The processor has AVX2, and `right` describes live memory.
    pub unsafe fn pack(right: Lines, room: &'a mut Room) -> Self {
        let data = room.of(right.packed_len(COLUMNS));
        // SAFETY: there is room.
        unsafe { right.pack::<COLUMNS>(data) };
        Self { data, depth: right.depth, _room: room }
    }

    /// Sets `total` to `left` times the part of this operand from `first_index` and `first_column`, or `adds` that.
    ///
    /// # Safety
    /// That part lies within the operand, and `total` and `left` describe live memory with as many rows each.
    pub unsafe fn multiply(&self, total: &Total, left: Lines, [first_index, first_column]: [usize; 2], adds: bool) {
        for row in (0..total.rows).step_by(ROWS) {
            for column in (0..total.columns).step_by(COLUMNS) {
                let panel = self.data.wrapping_add((first_column + column) * self.depth + first_index * COLUMNS);
                // SAFETY: the caller's promise.
                unsafe {
                    tile::multiply(total, [row, column], &left.part(row..left.count, 0..left.depth), panel, adds)
                };
            }
        }
    }
}
