use multiversion::multiversion;
use tch::Tensor;

use super::{Dropout, hash};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, threads};

pub fn apply(dropout: &Dropout, x: &Tensor) -> Tensor {
    let mut output = x.empty_like();
    let width = x.column_count();
    let columns = dropout.first_column..dropout.first_column + width;
    let column_keys: Vec<_> = columns.map(|column| hash(dropout.site.wrapping_add(column as u32))).collect();
    let threshold = dropout.threshold();
    let scale = dropout.scale();
    let rows = slice(x).chunks(width).zip(slice_mut(&mut output).chunks_mut(width));
    threads::for_each(rows.zip(slice::<i64>(dropout.token_keys)), |((x, output), &token_key)| {
        apply_row(x, output, token_key as u32, &column_keys, threshold, scale);
    });
    output
}

#[multiversion(targets = "simd")]
fn apply_row(x: &[f32], output: &mut [f32], token_key: u32, column_keys: &[u32], threshold: u32, scale: f32) {
    for ((output, x), column_key) in output.iter_mut().zip(x).zip(column_keys) {
        *output = x * if hash(token_key ^ column_key) >= threshold { scale } else { 0.0 };
    }
}
