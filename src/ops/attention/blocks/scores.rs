//! A block's scores: the products of its queries and keys, their softmax, and their gradients.

use std::ops::Range;

use multiversion::multiversion;

use crate::ops::cpu::{exp, largest, sum, sum_pairs};
use crate::ops::matmul::packed::{Lines, Panels, Total};

/// A row for each query, and a column for each key.
#[derive(Default)]
pub struct Scores {
    values: Vec<f32>,
    queries: usize,
    keys: Range<usize>,
}

impl Scores {
    /// Sets them to `rows` times these `keys` of `panels`.
    ///
    /// # Safety
    /// As for [`Panels::multiply`].
    pub unsafe fn compute(&mut self, rows: Lines, panels: Panels, keys: Range<usize>) {
        self.values.resize(self.values.len().max(rows.count * keys.len()), 0.0);
        let total =
            Total { data: self.values.as_mut_ptr(), row_stride: keys.len(), rows: rows.count, columns: keys.len() };
        // SAFETY: there is room for the total.
        unsafe { panels.starting_at(0, keys.start).multiply(&total, &rows, false) };
        (self.queries, self.keys) = (rows.count, keys);
    }

    /// Turns products into probabilities over the keys that each query has `seen`.
    pub fn normalise(&mut self, seen: impl Iterator<Item = Range<usize>>, scale: f32) {
        let first = self.keys.start;
        for (row, seen) in self.rows_mut().zip(seen) {
            row[..seen.start - first].fill(0.0);
            softmax(&mut row[seen.start - first..seen.end - first], scale);
            row[seen.end - first..].fill(0.0);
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
    let most = largest(row);
    for score in row.iter_mut() {
        *score = exp((*score - most) * scale);
    }
    let share = sum(row, |weight| weight).recip();
    for weight in row {
        *weight *= share;
    }
}

#[multiversion(targets = "simd")]
fn softmax_backward(grads: &mut [f32], probabilities: &[f32], scale: f32) {
    let mean = sum_pairs(grads, probabilities, |grad, probability| grad * probability);
    for (grad, probability) in grads.iter_mut().zip(probabilities) {
        *grad = (*grad - mean) * probability * scale;
    }
}
