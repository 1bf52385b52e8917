use multiversion::multiversion;
use tch::Tensor;

use super::{Angles, Direction};
use crate::device::host::{rows_mut, slice};
use crate::device::{TensorExt, threads};
use crate::ops::cpu::in_fp32;

pub fn rotate(angles: &Angles, heads: &Tensor, direction: Direction) {
    let pairs = angles.cos.column_count();
    let head_dim = angles.head_dim;
    let rotations = slice(&angles.cos).chunks(pairs).zip(slice(&angles.sin).chunks(pairs));
    in_fp32(heads, |heads| {
        threads::for_each(rows_mut(heads).zip(rotations), |(row, (cos, sin))| {
            rotate_row(row, head_dim, cos, sin, direction.sign())
        });
    });
}

#[multiversion(targets = "simd")]
fn rotate_row(row: &mut [f32], head_dim: usize, cos: &[f32], sin: &[f32], sign: f32) {
    for head in row.chunks_mut(head_dim) {
        let (firsts, seconds) = head.split_at_mut(cos.len());
        for ((first, second), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cos.iter().zip(sin)) {
            let x = *first;
            let y = *second;
            *first = x * cos - y * sin * sign;
            *second = y * cos + x * sin * sign;
        }
    }
}
