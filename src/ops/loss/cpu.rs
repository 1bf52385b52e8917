use multiversion::multiversion;
use tch::Tensor;

use super::{ARGMAX, Logits, MAX_LOGIT, SUM_EXP, SUMMARY_WIDTH, TARGET_LOGIT};
use crate::device::host::{slice, slice_mut};
use crate::device::{TensorExt, empty, threads};
use crate::ops::cpu::{Point, exp, in_fp32, max, sum};

/// Each target's column. An id below the slice wraps around, so any id outside it gives a column past the row's end.
fn target_columns<'a>(logits: &Logits<'a>) -> impl Iterator<Item = usize> + 'a {
    let first_id = logits.first_id;
    slice::<i64>(logits.targets).iter().map(move |&id| (id as usize).wrapping_sub(first_id))
}

pub fn summarise(logits: &Logits) -> Tensor {
    let values = logits.values.fp32();
    let first_id = logits.first_id;
    let cap = logits.soft_cap.map(|cap| cap as f32);
    let mut summaries = empty([values.row_count(), SUMMARY_WIDTH], values.options());
    let rows = slice(&values).chunks(values.column_count()).zip(target_columns(logits));
    threads::for_each(rows.zip(slice_mut(&mut summaries).chunks_mut(SUMMARY_WIDTH)), |((row, target), summary)| {
        let scan = scan_row(row, cap);
        summary[MAX_LOGIT] = scan.max_logit;
        summary[SUM_EXP] = scan.sum_exp;
        summary[TARGET_LOGIT] = row.get(target).map_or(0.0, |&value| capped(value, cap).value);
        summary[ARGMAX] = (first_id + scan.max_column) as f32;
    });
    summaries
}

/// A logit, and its derivative by the value that it is made from.
#[inline(always)]
fn capped(value: f32, cap: Option<f32>) -> Point {
    let Some(cap) = cap else { return Point { value, slope: 1.0 } };
    let tanh = 1.0 - 2.0 / (exp(value * (2.0 / cap)) + 1.0);
    Point { value: cap * tanh, slope: 1.0 - tanh * tanh }
}

struct RowScan {
    max_logit: f32,
    max_column: usize,
    sum_exp: f32,
}

#[multiversion(targets = "simd")]
fn scan_row(row: &[f32], cap: Option<f32>) -> RowScan {
    // A cap keeps the values' order.
    let max_value = max(row);
    let max_logit = capped(max_value, cap).value;
    let max_column = row.iter().position(|&value| value == max_value).unwrap_or(0);
    // The row is summed in chunks, because one long fp32 sum would lose the many tiny terms beside the largest.
    let mut sum_exp = 0.0;
    for chunk in row.chunks(1024) {
        sum_exp += f64::from(match cap {
            None => sum(chunk, |logit| exp(logit - max_logit)),
            Some(cap) => sum(chunk, |value| exp(capped(value, Some(cap)).value - max_logit)),
        });
    }
    RowScan { max_logit, max_column, sum_exp: sum_exp as f32 }
}

pub fn into_gradient(logits: &Logits, logsumexp: &Tensor, weights: &Tensor) {
    let width = logits.values.column_count();
    let cap = logits.soft_cap.map(|cap| cap as f32);
    in_fp32(logits.values, |values| {
        let rows = slice_mut(values).chunks_mut(width).zip(target_columns(logits)).zip(slice(logsumexp));
        threads::for_each(rows.zip(slice(weights)), |(((row, target), &logsumexp), &weight)| {
            gradient_row(row, target, logsumexp, weight, cap)
        });
    });
}

#[multiversion(targets = "simd")]
fn gradient_row(row: &mut [f32], target: usize, logsumexp: f32, weight: f32, cap: Option<f32>) {
    let target_slope = row.get(target).map_or(0.0, |&value| capped(value, cap).slope);
    if let Some(cap) = cap {
        for value in row.iter_mut() {
            let logit = capped(*value, Some(cap));
            *value = exp(logit.value - logsumexp) * weight * logit.slope;
        }
    } else {
        for logit in row.iter_mut() {
            *logit = exp(*logit - logsumexp) * weight;
        }
    }
    if let Some(gradient) = row.get_mut(target) {
        *gradient -= weight * target_slope;
    }
}
