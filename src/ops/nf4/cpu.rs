use tch::{Device, Kind, Tensor};

use super::{BLOCK_VALUES, LEVELS, PackedRow, WORD_BYTES, code_at};
use crate::device::{TensorExt, empty, host, threads};

const VALUES_PER_TASK: usize = 1 << 15;
/// The two levels that each byte of codes stands for.
const LEVEL_PAIRS: [[f32; 2]; 256] = {
    let mut pairs = [[0.0; 2]; 256];
    let mut byte = 0;
    while byte < pairs.len() {
        pairs[byte] = [LEVELS[byte >> 4], LEVELS[byte & 0xf]];
        byte += 1;
    }
    pairs
};

pub fn unpack(packed: &Tensor, layout: PackedRow) -> Tensor {
    let mut values = empty([packed.row_count(), layout.columns], (Kind::Float, Device::Cpu));
    let rows_per_task = VALUES_PER_TASK.div_ceil(layout.columns);
    let inputs = host::bytes(packed).chunks(rows_per_task * layout.bytes());
    let outputs = host::slice_mut::<f32>(&mut values).chunks_mut(rows_per_task * layout.columns);
    threads::for_each(inputs.zip(outputs), |(rows, values)| {
        for (row, values) in rows.chunks(layout.bytes()).zip(values.chunks_mut(layout.columns)) {
            unpack_row(row, layout, values);
        }
    });
    values
}

fn unpack_row(row: &[u8], layout: PackedRow, values: &mut [f32]) {
    let (words, codes) = row.split_at(layout.codes_start());
    let (words, _) = words.as_chunks::<WORD_BYTES>();
    let (pairs, last) = values.as_chunks_mut::<2>();
    for (pair, &byte) in pairs.iter_mut().zip(codes) {
        *pair = LEVEL_PAIRS[usize::from(byte)];
    }
    if let [last] = last {
        *last = LEVELS[usize::from(code_at(codes, layout.columns - 1))];
    }
    let phase = i32::from_ne_bytes(words[0]) as usize;
    let (first_block, rest) = values.split_at_mut(layout.columns.min(BLOCK_VALUES - phase));
    for (block, &scale) in std::iter::once(first_block).chain(rest.chunks_mut(BLOCK_VALUES)).zip(&words[1..]) {
        let scale = f32::from_ne_bytes(scale);
        block.iter_mut().for_each(|value| *value *= scale);
    }
}
