use multiversion::multiversion;
use tch::Tensor;

use crate::device::{TensorExt, empty, host, threads};
use crate::ops::cpu::add_scaled;

pub fn combine(rows: &Tensor, positions: &Tensor) -> Tensor {
    let mut sums = empty([positions.row_count(), rows.column_count()], rows.options());
    let rows = Vec::from_iter(host::rows(rows));
    let tokens = host::slice::<i64>(positions).chunks(positions.column_count());
    threads::for_each(tokens.zip(host::rows_mut(&mut sums)), |(positions, sum)| sum_rows(&rows, positions, sum));
    sums
}

#[multiversion(targets = "simd")]
fn sum_rows(rows: &[&[f32]], positions: &[i64], sum: &mut [f32]) {
    sum.fill(0.0);
    for &position in positions {
        add_scaled(sum, rows[position as usize], 1.0);
    }
}
