//! A block's scores: the products of its queries and keys, their softmax, and their gradients.

use std::ops::Range;

use multiversion::multiversion;

use crate::ops::cpu::{exp, max, sum};
use crate::ops::matmul::packed::{Lines, Output, Panels};

/// A matrix with a row for each query, and a column for each key.
#[derive(Default)]
pub struct Scores {
    values: Vec<f32>,
    queries: usize,
    keys: usize,
}

/// One query's softmax over the keys so far. Its weights, and so its output, are relative to the largest score.
#[derive(Clone, Copy)]
pub struct RunningSoftmax {
    max_score: f32,
    weight_sum: f32,
}

impl RunningSoftmax {
    pub const EMPTY: Self = Self { max_score: f32::NEG_INFINITY, weight_sum: 0.0 };

    /// Normalises the query's `output`, and returns its log-sum-exp.
    pub fn finish(self, output: &mut [f32]) -> f32 {
        multiply(output, self.weight_sum.recip());
        self.max_score + self.weight_sum.ln()
    }
}

impl Scores {
    /// Sets the scores to the product of `rows` and the first `keys` columns of `panels`.
    ///
    /// # Safety
    /// As for [`Panels::multiply`].
    pub unsafe fn compute(&mut self, rows: Lines, panels: Panels, keys: usize) {
        self.values.resize(self.values.len().max(rows.count * keys), 0.0);
        let out = Output { data: self.values.as_mut_ptr(), row_stride: keys, rows: rows.count, columns: keys };
        // SAFETY: `values` has just been made large enough for the result.
        unsafe { panels.multiply(&out, &rows, false) };
        self.queries = rows.count;
        self.keys = keys;
    }

    /// Turns the products into weights of each query's softmax, and rescales its `outputs` so far to match.
    ///
    /// # Safety
    /// No other thread uses `outputs`, which has a live row for each query.
    pub unsafe fn add_to_softmaxes(
        &mut self,
        visible: impl Iterator<Item = Range<usize>>,
        scale: f32,
        softmaxes: &mut [RunningSoftmax],
        outputs: &Output,
    ) {
        for (query, (products, softmax)) in self.masked_rows(visible).zip(softmaxes).enumerate() {
            if !products.is_empty() {
                // SAFETY: the caller guarantees it.
                add_to_softmax(products, scale, softmax, unsafe { outputs.row(query) });
            }
        }
    }

    /// Turns the products into probabilities.
    pub fn normalise(
        &mut self,
        visible: impl Iterator<Item = Range<usize>>,
        scale: f32,
        logsumexps: impl Iterator<Item = f32>,
    ) {
        for (products, logsumexp) in self.masked_rows(visible).zip(logsumexps) {
            exponentiate(products, scale, logsumexp);
        }
    }

    /// Turns the gradients of `probabilities` into those of their products.
    pub fn normalise_backward(
        &mut self,
        probabilities: &Self,
        scale: f32,
        grad_dot_outputs: impl Iterator<Item = f32>,
    ) {
        let rows = self.rows_mut().zip(probabilities.values.chunks(probabilities.keys));
        for ((grads, probabilities), grad_dot_output) in rows.zip(grad_dot_outputs) {
            softmax_backward(grads, probabilities, scale, grad_dot_output);
        }
    }

    pub fn lines(&self) -> Lines {
        let depth = self.keys;
        Lines { data: self.values.as_ptr(), count: self.queries, depth, line_stride: depth, depth_stride: 1 }
    }

    fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_mut(self.keys).take(self.queries)
    }

    /// Zeroes what each query does not see, and yields the rest of its row.
    fn masked_rows(&mut self, visible: impl Iterator<Item = Range<usize>>) -> impl Iterator<Item = &mut [f32]> {
        self.rows_mut().zip(visible).map(|(row, visible)| {
            row[..visible.start].fill(0.0);
            row[visible.end..].fill(0.0);
            &mut row[visible]
        })
    }
}

#[multiversion(targets = "simd")]
fn add_to_softmax(products: &mut [f32], scale: f32, softmax: &mut RunningSoftmax, output: &mut [f32]) {
    let max_score = max(products) * scale;
    if max_score > softmax.max_score {
        let factor = exp(softmax.max_score - max_score);
        multiply(output, factor);
        *softmax = RunningSoftmax { max_score, weight_sum: softmax.weight_sum * factor };
    }
    exponentiate(products, scale, softmax.max_score);
    softmax.weight_sum += sum(products, |weight| weight);
}

#[multiversion(targets = "simd")]
fn exponentiate(products: &mut [f32], scale: f32, offset: f32) {
    for product in products {
        *product = exp(*product * scale - offset);
    }
}

#[inline(always)]
fn multiply(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[multiversion(targets = "simd")]
fn softmax_backward(grads: &mut [f32], probabilities: &[f32], scale: f32, grad_dot_output: f32) {
    for (grad, probability) in grads.iter_mut().zip(probabilities) {
        *grad = (*grad - grad_dot_output) * probability * scale;
    }
}
