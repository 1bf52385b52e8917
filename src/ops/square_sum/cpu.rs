use multiversion::multiversion;
use tch::Tensor;

use crate::device::host::{slice, slice_mut};
use crate::device::threads;
use crate::ops::cpu::{ELEMENTS_PER_TASK, sum};

pub fn add_squares(total: &Tensor, values: &Tensor) {
    let blocks = slice(values).chunks(ELEMENTS_PER_TASK);
    let mut sums = vec![0.0; blocks.len()];
    threads::for_each(blocks.zip(&mut sums), |(block, sum)| *sum = square_sum(block));
    slice_mut::<f64>(&mut total.shallow_clone())[0] += sums.iter().sum::<f64>();
}

#[multiversion(targets = "simd")]
fn square_sum(values: &[f32]) -> f64 {
    let mut total = 0.0;
    for chunk in values.chunks(1024) {
        total += f64::from(sum(chunk, |value| value * value));
    }
    total
}
