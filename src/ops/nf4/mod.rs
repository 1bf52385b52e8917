//! NF4, the 4-bit format of QLoRA, as a rank holds it.
//!
//! A weight matrix, counted row by row, is cut into blocks of 64 values. Each block has an fp32 scale, and each value
//! the code of one of 16 levels. Those blocks lie on the whole matrix, so a rank's rows may begin anywhere in one. Each
//! *packed row* therefore says where it begins, and has its own copy of every scale that it needs:
//!
//! ```text
//! packed row    = phase: i32, scales: [f32], codes: two to a byte, the first in the high half
//! value[column] = LEVELS[codes[column]] * scales[(phase + column) / 64]
//! ```
//!
//! So packed rows are a plain matrix of bytes, which can be fused, sharded and gathered like any other.

mod blocks;
mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::{TensorExt, upload};
pub use blocks::Blocks;

pub const BLOCK_VALUES: usize = 64;
/// The quantiles of a normal distribution, from Dettmers et al. (2023). `kernels.cu` has the same.
const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
/// The size of the phase, and of a scale.
const WORD_BYTES: usize = 4;

/// The layout of packed rows that have this many values.
#[derive(Clone, Copy)]
pub struct PackedRow {
    pub columns: usize,
}

impl PackedRow {
    /// The most blocks that a row can touch.
    fn scale_count(self) -> usize {
        (BLOCK_VALUES - 1 + self.columns).div_ceil(BLOCK_VALUES)
    }

    fn codes_start(self) -> usize {
        WORD_BYTES * (1 + self.scale_count())
    }

    pub fn bytes(self) -> usize {
        (self.codes_start() + self.columns.div_ceil(2)).next_multiple_of(WORD_BYTES)
    }
}

fn code_at(codes: &[u8], index: usize) -> u8 {
    if index.is_multiple_of(2) { codes[index / 2] >> 4 } else { codes[index / 2] & 0xf }
}

/// The values of contiguous `packed` rows, as `[rows, columns]`.
pub fn unpack(kernels: &Kernels, packed: &Tensor, columns: usize, kind: Kind) -> Tensor {
    let layout = PackedRow { columns };
    assert_eq!(packed.column_count(), layout.bytes());
    match kernels {
        Kernels::Cpu => cpu::unpack(packed, layout).to_kind(kind),
        Kernels::Cuda(gpu) => cuda::unpack(&**gpu, packed, layout, kind),
        Kernels::Reference => reference(packed, layout).to_kind(kind),
    }
}

fn reference(packed: &Tensor, layout: PackedRow) -> Tensor {
    let device = packed.device();
    let phases = packed.view_dtype(Kind::Int).columns(0..1);
    let scales = packed.view_dtype(Kind::Float).columns(1..1 + layout.scale_count());
    let blocks = (Tensor::arange(layout.columns as i64, (Kind::Int64, device)) + phases)
        .floor_divide_scalar_(BLOCK_VALUES as i64);
    let pairs = packed.columns(layout.codes_start()..layout.bytes());
    let codes = Tensor::stack(&[pairs.floor_divide_scalar(16), pairs.remainder(16)], 2).flatten(1, 2);
    let codes = codes.columns(0..layout.columns).to_kind(Kind::Int).flatten(0, 1);
    upload(&LEVELS, device).index_select(0, &codes).view_as(&blocks) * scales.gather(1, &blocks, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One value at a time, by a search for the nearest level.
    fn rounded(values: &[f32]) -> Vec<f32> {
        let round_block = |block: &[f32]| {
            let scale = block.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
            let nearest = |value: &f32| {
                let distance = |level: &f32| (f64::from(level * scale) - f64::from(*value)).abs();
                LEVELS.into_iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap() * scale
            };
            Vec::from_iter(block.iter().map(nearest))
        };
        values.chunks(BLOCK_VALUES).flat_map(round_block).collect()
    }

    #[test]
    fn any_slice_has_the_values_of_the_whole_matrix() {
        let mut random = fastrand::Rng::with_seed(3);
        for case in 0..200 {
            let rows = random.usize(1..9);
            let inputs = if random.bool() { 64 * random.usize(1..4) } else { random.usize(1..200) };
            let mut values = Vec::from_iter((0..rows * inputs).map(|_| random.f32() - 0.4));
            values.iter_mut().skip(64).take(64).for_each(|value| *value = 0.0);
            let first_column = random.usize(0..inputs);
            let columns = random.usize(1..=inputs - first_column);

            let starts = Vec::from_iter((0..rows).map(|row| row * inputs + first_column));
            let packed = Blocks::quantize(0, &values).pack_rows(&starts, columns);
            let whole = Tensor::from_slice(&rounded(&values)).view([rows as i64, inputs as i64]);
            for kernels in [Kernels::Cpu, Kernels::Reference] {
                let unpacked = unpack(&kernels, &packed, columns, Kind::Float);
                assert!(unpacked.equal(&whole.columns(first_column..first_column + columns)), "case {case}");
            }
        }
    }

    #[test]
    fn a_value_between_two_levels_takes_the_lower() {
        let mut values = [1.0; BLOCK_VALUES];
        values[1] = LEVELS[8] / 2.0;
        values[2] = values[1].next_up();
        assert_eq!(Blocks::quantize(0, &values).codes[..2], [0xf7, 0x8f]);
    }

    #[test]
    fn rows_of_256_values_or_more_take_under_six_tenths_of_a_byte_each() {
        for columns in (256..20_000).step_by(64) {
            assert!((PackedRow { columns }.bytes() as f64) < 0.6 * columns as f64);
        }
    }
}
