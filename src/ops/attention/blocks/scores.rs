//! A block's scores: the products of its queries and keys, their softmax, and their gradients.

use std::ops::Range;

use multiversion::multiversion;

use crate::ops::cpu::{exp, max, sum, sum_pairs};
use crate::ops::matmul::packed::{Lines, Output, Panels};

/// A matrix with a row for each query, and a column for each key.
#[derive(Default)]
pub struct Scores {
    values: Vec<f32>,
    queries: usize,
    keys: Range<usize>,
}

impl Scores {
    /// Sets the scores to the product of `rows` and the columns `keys` of `panels`.
    ///
    /// # Safety
    /// As for [`Panels::multiply`].
    pub unsafe fn compute(&mut self, rows: Lines, panels: Panels, keys: Range<usize>) {
        self.values.resize(self.values.len().max(rows.count * keys.len()), 0.0);
        let out =
            Output { data: self.values.as_mut_ptr(), row_stride: keys.len(), rows: rows.count, columns: keys.len() };
        // SAFETY: `values` has just been made large enough for the result.
        unsafe { panels.starting_at(0, keys.start).multiply(&out, &rows, false) };
        self.queries = rows.count;
        self.keys = keys;
    }

    /// Turns products into probabilities over each query's `visible` keys.
    pub fn normalise(&mut self, visible: impl Iterator<Item = Range<usize>>, scale: f32) {
        let first = self.keys.start;
        for (row, visible) in self.rows_mut().zip(visible) {
            row[..visible.start - first].fill(0.0);
            softmax(&mut row[visible.start - first..visible.end - first], scale);
            row[visible.end - first..].fill(0.0);
        }
    }

    /// Turns the gradients of `probabilities` into those of their products.
    pub fn normalise_backward(&mut self, probabilities: &Self, scale: f32) {
        for (grads, probabilities) in self.rows_mut().zip(probabilities.values.chunks(probabilities.keys.len())) {
            softmax_backward(grads, probabilities, scale);
        }
    }

    pub fn lines(&self) -> Lines {
        let depth = self.keys.len();
        Lines { data: self.values.as_ptr(), count: self.queries, depth, line_stride: depth, depth_stride: 1 }
    }

    fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_mut(self.keys.len()).take(self.queries)
    }
}

#[multiversion(targets = "simd")]
fn softmax(row: &mut [f32], scale: f32) {
    let row_max = max(row);
    for score in row.iter_mut() {
        *score = exp((*score - row_max) * scale);
    }
    let inverse_sum = sum(row, |weight| weight).recip();
    for weight in row {
        *weight *= inverse_sum;
    }
}

#[multiversion(targets = "simd")]
fn softmax_backward(grads: &mut [f32], probabilities: &[f32], scale: f32) {
    let mean = sum_pairs(grads, probabilities, |grad, probability| grad * probability);
    for (grad, probability) in grads.iter_mut().zip(probabilities) {
        *grad = (*grad - mean) * probability * scale;
    }
}
