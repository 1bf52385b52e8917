//! Attention from [`Panels`]' products, a block of queries at a time, with a thread for each KV head of each tile.
//!
//! libtorch's CPU kernel computes up to 512 masked keys for each query, which doubles the work on rows of the usual
//! length. Here a block stops at its last query's key. Nothing is saved: the backward pass takes the softmax again.

use std::cmp::Reverse;
use std::ops::Range;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::rows::Tile;
use super::{Attention, Heads, Saved};
use crate::device::{TensorExt, empty, threads, zeros};
use crate::mesh::runs;
use crate::ops::cpu::{exp, in_fp32, largest, sum, sum_pairs};
use crate::ops::matmul::avx2::{self, Lines, Panels, Room, Total};

const BLOCK_QUERIES: usize = 48;
const HOST_FP32: (Kind, Device) = (Kind::Float, Device::Cpu);

/// With fewer tasks than threads, libtorch's kernel divides the work better.
pub fn suits(attention: &Attention, heads: &Heads) -> bool {
    avx2::is_fastest()
        && attention.rows.tiles(attention.window, false).len() * heads.key.column_count() >= threads::count()
}

/// Each head's tokens, of an fp32 `[tokens, heads, head_dim]`.
fn by_head(tokens: &Tensor) -> Vec<Lines> {
    tokens.unbind(1).iter().map(Lines::rows_of).collect()
}

/// One KV head of one tile.
struct Task {
    tile: Tile,
    kv_head: usize,
    query_heads: Range<usize>,
    window: Option<usize>,
    dim: usize,
}

/// Some of a task's queries, with the keys that any of them sees. Both count from the tile's first.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Task {
    /// The largest first, so that the threads finish together.
    fn all(attention: &Attention, heads: &Heads) -> Vec<Self> {
        let (kv_heads, dim, window) = (heads.key.column_count(), heads.key.size()[2] as usize, attention.window);
        let group = heads.query.column_count() / kv_heads;
        let mut tiles = attention.rows.tiles(window, false);
        tiles.sort_by_key(|tile| Reverse(tile.queries.len() * tile.keys.len()));
        let of_tile = |tile: Tile| {
            let query_heads = move |kv_head| kv_head * group..(kv_head + 1) * group;
            (0..kv_heads).map(move |kv_head| Self {
                tile: tile.clone(),
                kv_head,
                query_heads: query_heads(kv_head),
                window,
                dim,
            })
        };
        tiles.into_iter().flat_map(of_tile).collect()
    }

    fn seen_by(&self, query: usize) -> Range<usize> {
        let end = self.tile.keys.len() - self.tile.queries.len() + query + 1;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        runs(self.tile.queries.len(), BLOCK_QUERIES).map(|queries| {
            let first_key = self.seen_by(queries.start).start / Panels::WIDTH * Panels::WIDTH;
            Block { keys: first_key..self.seen_by(queries.end - 1).end, queries }
        })
    }

    fn keys_of(&self, heads: &[Lines]) -> Lines {
        heads[self.kv_head].part(self.tile.keys.clone(), 0..self.dim)
    }

    fn queries_of(&self, head: Lines, block: &Block) -> Lines {
        let first = self.tile.queries.start;
        head.part(first + block.queries.start..first + block.queries.end, 0..self.dim)
    }

    fn scale(&self) -> f32 {
        (self.dim as f32).sqrt().recip()
    }

    /// Turns a block's products of queries and keys into probabilities.
    fn normalise(&self, block: &Block, scores: &mut Scores) {
        for (query, row) in block.queries.clone().zip(scores.rows_mut()) {
            let seen = self.seen_by(query);
            let (start, end) = (seen.start - block.keys.start, seen.end - block.keys.start);
            row[..start].fill(0.0);
            softmax(&mut row[start..end], self.scale());
            row[end..].fill(0.0);
        }
    }
}

/// A number for each query and key of a block.
#[derive(Default)]
struct Scores {
    values: Vec<f32>,
    queries: usize,
    keys: usize,
}

impl Scores {
    /// Sets them to `rows` times the block's part of `keys`.
    unsafe fn compute(&mut self, block: &Block, rows: Lines, keys: &Panels) {
        (self.queries, self.keys) = (block.queries.len(), block.keys.len());
        self.values.resize(self.values.len().max(self.queries * self.keys), 0.0);
        let total =
            Total { data: self.values.as_mut_ptr(), row_stride: self.keys, rows: self.queries, columns: self.keys };
        // SAFETY: there is room, and the caller's `keys` are the tile's.
        unsafe { keys.multiply(&total, rows, [0, block.keys.start], false) };
    }

    fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_mut(self.keys).take(self.queries)
    }

    fn lines(&self) -> Lines {
        Lines {
            data: self.values.as_ptr(),
            count: self.queries,
            depth: self.keys,
            line_stride: self.keys,
            depth_stride: 1,
        }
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

/// Turns the gradient of a row of probabilities into that of its products.
#[multiversion(targets = "simd")]
fn softmax_backward(grads: &mut [f32], probabilities: &[f32], scale: f32) {
    let mean = sum_pairs(grads, probabilities, |grad, probability| grad * probability);
    for (grad, probability) in grads.iter_mut().zip(probabilities) {
        *grad = (*grad - mean) * probability * scale;
    }
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let wide = [&heads.query, &heads.key, &heads.value].map(Tensor::fp32);
    let output = Tensor::empty(heads.query.size(), HOST_FP32);
    let ([queries, keys, values], outputs) = (wide.each_ref().map(by_head), by_head(&output));
    // SAFETY: the processor suits, every view lies in a tensor above, and tasks write different parts of the output.
    threads::for_each(Task::all(attention, heads).into_iter(), |task| unsafe {
        let ([for_keys, for_values], mut scores) = (&mut <[Room; 2]>::default(), Scores::default());
        let keys = Panels::pack(task.keys_of(&keys), for_keys);
        let values = Panels::pack(task.keys_of(&values).transposed(), for_values);
        for block in task.blocks() {
            for head in task.query_heads.clone() {
                scores.compute(&block, task.queries_of(queries[head], &block), &keys);
                task.normalise(&block, &mut scores);
                let output = Total::over(task.queries_of(outputs[head], &block));
                values.multiply(&output, scores.lines(), [block.keys.start, 0], false);
            }
        }
    });
    Saved { output: output.to_kind(heads.query.kind()), extras: Vec::new() }
}

pub fn backward(attention: &Attention, heads: &Heads, grad: &Tensor, grads: &Heads) {
    let wide = [&heads.query, &heads.key, &heads.value, grad].map(Tensor::fp32);
    let ([queries, keys, values, grad_outputs], tasks) = (wide.each_ref().map(by_head), Task::all(attention, heads));
    // Tiles may overlap in their keys, so each task has gradients of its own for them.
    let parts = Vec::from_iter(tasks.iter().map(|task| empty([2, task.tile.keys.len(), task.dim], HOST_FP32)));
    in_fp32(&grads.query, |grad_queries| {
        let grad_queries = by_head(grad_queries);
        // SAFETY: as in `forward`.
        threads::for_each(tasks.iter().zip(parts.iter().map(Tensor::shallow_clone)), |(task, mut part)| unsafe {
            let [grad_keys, grad_values] = [part.zero_().get(0), part.get(1)].map(|grads| Lines::rows_of(&grads));
            let [for_keys, for_key_columns, for_values, for_block] = &mut <[Room; 4]>::default();
            let [mut probabilities, mut grad_scores] = <[Scores; 2]>::default();
            let key_columns = Panels::pack(task.keys_of(&keys).transposed(), for_key_columns);
            let keys = Panels::pack(task.keys_of(&keys), for_keys);
            let values = Panels::pack(task.keys_of(&values), for_values);
            for block in task.blocks() {
                for head in task.query_heads.clone() {
                    let [query, grad_output, grad_query] =
                        [&queries, &grad_outputs, &grad_queries].map(|heads| task.queries_of(heads[head], &block));
                    probabilities.compute(&block, query, &keys);
                    task.normalise(&block, &mut probabilities);
                    grad_scores.compute(&block, grad_output, &values);
                    for (grads, probabilities) in grad_scores.rows_mut().zip(probabilities.rows_mut()) {
                        softmax_backward(grads, probabilities, task.scale());
                    }
                    key_columns.multiply(&Total::over(grad_query), grad_scores.lines(), [block.keys.start, 0], false);
                    for (grads, scores, rows) in
                        [(grad_keys, &grad_scores, query), (grad_values, &probabilities, grad_output)]
                    {
                        let total = Total::over(grads.part(block.keys.clone(), 0..task.dim));
                        Panels::pack(rows.transposed(), for_block).multiply(
                            &total,
                            scores.lines().transposed(),
                            [0, 0],
                            true,
                        );
                    }
                }
            }
        });
    });
    let (sums, shape) =
        (zeros([2, heads.key.row_count(), heads.key.numel() / heads.key.row_count()], HOST_FP32), heads.key.size());
    for (task, part) in tasks.iter().zip(parts) {
        sums.columns(task.tile.keys.clone())
            .narrow(2, (task.kv_head * task.dim) as i64, task.dim as i64)
            .accumulate(&part);
    }
    grads.key.assign(&sums.get(0).view(&shape[..]));
    grads.value.assign(&sums.get(1).view(&shape[..]));
}
