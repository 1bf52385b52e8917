use multiversion::multiversion;
use tch::Tensor;

use super::{Logits, SUMMARY_WIDTH};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, empty, threads};
use crate::ops::cpu::{exp, in_fp32, largest, sum};

/// Each target's column. One below the slice wraps round, and so lies past the row's end like one above it.
fn target_columns<'a>(logits: &Logits<'a>) -> impl Iterator<Item = usize> + 'a {
    let first_id = logits.first_id;
    slice::<i64>(logits.targets).iter().map(move |&id| (id as usize).wrapping_sub(first_id))
}

pub fn summarise(logits: &Logits) -> Tensor {
    let (values, first_id) = (logits.values.fp32(), logits.first_id);
    let mut summaries = empty([values.row_count(), SUMMARY_WIDTH], values.options());
    let rows = slice(&values).chunks(values.column_count()).zip(target_columns(logits));
    threads::for_each(rows.zip(slice_mut(&mut summaries).chunks_mut(SUMMARY_WIDTH)), |((row, target), summary)| {
        let (largest, column, total) = scan_row(row);
        summary.copy_from_slice(&[largest, total, row.get(target).copied().unwrap_or(0.0), (first_id + column) as f32]);
    });
    summaries
}

#[multiversion(targets = "simd")]
fn scan_row(row: &[f32]) -> (f32, usize, f32) {
    let largest = largest(row);
    let column = row.iter().position(|&logit| logit == largest).unwrap_or(0);
    // Summed in stretches: one long fp32 sum would lose the many tiny terms beside the largest.
    let mut total = 0.0;
    for stretch in row.chunks(1024) {
        total += f64::from(sum(stretch, |logit| exp(logit - largest)));
    }
    (largest, column, total as f32)
}

pub fn into_gradient(logits: &Logits, logsumexp: &Tensor, weights: &Tensor) {
    let width = logits.values.column_count();
    in_fp32(logits.values, |values| {
        let rows = slice_mut(values).chunks_mut(width).zip(target_columns(logits)).zip(slice(logsumexp));
        threads::for_each(rows.zip(slice(weights)), |(((row, target), &logsumexp), &weight)| {
            gradient_row(row, target, logsumexp, weight)
        });
    });
}

#[multiversion(targets = "simd")]
fn gradient_row(row: &mut [f32], target: usize, logsumexp: f32, weight: f32) {
    for logit in row.iter_mut() {
        *logit = exp(*logit - logsumexp) * weight;
    }
    if let Some(gradient) = row.get_mut(target) {
        *gradient -= weight;
    }
}
