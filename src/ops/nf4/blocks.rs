//! Quantising, with the same results as bitsandbytes.

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::{BLOCK_VALUES, LEVELS, PackedRow, WORD_BYTES, code_at};
use crate::device::{host, threads, zeros};

/// A thread takes this many blocks at a time.
const BLOCKS_PER_TASK: usize = 1024;
const MIN_DIVISOR: f32 = 1e-38;

/// Consecutive blocks of a matrix, as bitsandbytes stores them.
pub struct Blocks {
    /// The index of the first among all the matrix's blocks.
    pub first: usize,
    pub scales: Vec<f32>,
    pub codes: Vec<u8>,
}

impl Blocks {
    /// `values` begin with the block `first`, and end with a block or with the matrix.
    pub fn quantize(first: usize, values: &[f32]) -> Self {
        let mut scales = vec![0.0; values.len().div_ceil(BLOCK_VALUES)];
        let mut codes = vec![0; scales.len() * BLOCK_VALUES / 2];
        let outputs = scales.chunks_mut(BLOCKS_PER_TASK).zip(codes.chunks_mut(BLOCKS_PER_TASK * BLOCK_VALUES / 2));
        threads::for_each(values.chunks(BLOCKS_PER_TASK * BLOCK_VALUES).zip(outputs), |(values, (scales, codes))| {
            quantize_blocks(values, scales, codes);
        });
        Self { first, scales, codes }
    }

    /// Packed rows of this many `columns`. Each begins at one of the `starts`, which count the whole matrix's values.
    pub fn pack_rows(&self, starts: &[usize], columns: usize) -> Tensor {
        let layout = PackedRow { columns };
        let mut packed = zeros([starts.len(), layout.bytes()], (Kind::Uint8, Device::Cpu));
        for (start, row) in starts.iter().zip(host::bytes_mut(&mut packed).chunks_mut(layout.bytes())) {
            let start = start - self.first * BLOCK_VALUES;
            let (words, codes) = row.split_at_mut(layout.codes_start());
            let (words, _) = words.as_chunks_mut::<WORD_BYTES>();
            words[0] = ((start % BLOCK_VALUES) as i32).to_ne_bytes();
            let scales = &self.scales[start / BLOCK_VALUES..(start + columns).div_ceil(BLOCK_VALUES)];
            for (word, scale) in words[1..].iter_mut().zip(scales) {
                *word = scale.to_ne_bytes();
            }
            if start.is_multiple_of(2) {
                codes[..columns.div_ceil(2)].copy_from_slice(&self.codes[start / 2..][..columns.div_ceil(2)]);
                continue;
            }
            for column in 0..columns {
                codes[column / 2] |= code_at(&self.codes, start + column) << (4 * (1 - column % 2));
            }
        }
        packed
    }
}

#[multiversion(targets = "simd")]
fn quantize_blocks(values: &[f32], scales: &mut [f32], codes: &mut [u8]) {
    let outputs = scales.iter_mut().zip(codes.chunks_mut(BLOCK_VALUES / 2));
    for (block, (scale, codes)) in values.chunks(BLOCK_VALUES).zip(outputs) {
        // As integers, magnitudes keep their order, and a NaN is the largest. So a damaged weight stays damaged.
        *scale = f32::from_bits(block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        let divisor = scale.max(MIN_DIVISOR);
        let mut scaled = [0.0; BLOCK_VALUES];
        // bitsandbytes divides only in a matrix's short last block, and the two ways may round differently.
        let is_short = block.len() < BLOCK_VALUES;
        for (scaled, value) in scaled.iter_mut().zip(block) {
            *scaled = if is_short { value / divisor } else { value * divisor.recip() };
        }
        let mut levels_below = [0_u32; BLOCK_VALUES];
        for neighbours in LEVELS.windows(2) {
            let middle = (neighbours[0] + neighbours[1]) / 2.0;
            for (count, &value) in levels_below.iter_mut().zip(&scaled) {
                *count += u32::from(value > middle);
            }
        }
        for (byte, pair) in codes.iter_mut().zip(levels_below.chunks_exact(2)) {
            *byte = (pair[0] << 4 | pair[1]) as u8;
        }
    }
}
