//! Attention from [`Panels`]' products, a block of queries at a time, with a thread for each KV head of each tile.
//!
//! libtorch's CPU kernel computes up to 512 masked keys for each query, which doubles the work on rows of the usual
//! length. Here a block stops at its last query's key. Nothing is saved: the backward pass takes the softmax again.

mod scores;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::cpu::HeadGroup;
use super::rows::Tile;
use super::{Attention, Heads, Saved};
use crate::device::{TensorExt, threads, zeros};
use crate::mesh::runs;
use crate::ops::cpu::in_fp32;
use crate::ops::matmul::packed::{COLUMNS, Lines, Panels, Room, Total, Vectors};
use scores::Scores;

const BLOCK_QUERIES: usize = 48;
const HOST_FP32: (Kind, Device) = (Kind::Float, Device::Cpu);

/// A thread's buffers, kept from task to task.
#[derive(Default)]
struct Workspace {
    keys: Room,
    key_columns: Room,
    values: Room,
    block: Room,
    probabilities: Scores,
    grad_scores: Scores,
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// Each head's tokens, of an fp32 `[tokens, heads, head_dim]`.
fn by_head(tokens: &Tensor) -> Vec<Lines> {
    tokens.unbind(1).iter().map(Lines::rows_of).collect()
}

/// A [`HeadGroup`], with what it takes to compute it.
struct Task {
    vectors: Vectors,
    tile: Tile,
    kv_head: usize,
    query_heads: Range<usize>,
    window: Option<usize>,
    dim: usize,
}

/// Some of a task's queries, with the keys that any of them sees. Both count from the tile's first.
#[derive(Clone)]
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Task {
    /// The largest first, so that the threads finish together.
    fn all(vectors: Vectors, attention: &Attention, mut groups: Vec<HeadGroup>, heads: &Heads) -> Vec<Self> {
        let (window, dim) = (attention.window, heads.key.size()[2] as usize);
        groups.sort_by_key(|HeadGroup { tile, .. }| Reverse(tile.queries.len() * tile.keys.len()));
        let task = |HeadGroup { tile, kv_head, query_heads }| Self { vectors, tile, kv_head, query_heads, window, dim };
        groups.into_iter().map(task).collect()
    }

    fn seen_by(&self, query: usize) -> Range<usize> {
        let end = self.tile.keys.len() - self.tile.queries.len() + query + 1;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// Each block, for each query head.
    fn blocks(&self) -> impl Iterator<Item = (usize, Block)> {
        runs(self.tile.queries.len(), BLOCK_QUERIES).flat_map(|queries| {
            let first_key = self.seen_by(queries.start).start / COLUMNS * COLUMNS;
            let block = Block { keys: first_key..self.seen_by(queries.end - 1).end, queries };
            self.query_heads.clone().map(move |head| (head, block.clone()))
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

    /// # Safety
    /// `keys` are the tile's, and `query` is the block's.
    unsafe fn probabilities(&self, block: &Block, query: Lines, keys: Panels, scores: &mut Scores) {
        // SAFETY: the block's keys lie within the tile's.
        unsafe { scores.compute(query, keys, block.keys.clone()) };
        scores.normalise(block.queries.clone().map(|query| self.seen_by(query)), self.scale());
    }

    /// # Safety
    /// The views are of live tensors, and no other thread has this task.
    unsafe fn forward(&self, space: &mut Workspace, [queries, keys, values, outputs]: &[Vec<Lines>; 4]) {
        // SAFETY: the caller's promise.
        unsafe {
            let keys = space.keys.pack(self.vectors, self.keys_of(keys));
            let values = space.values.pack(self.vectors, self.keys_of(values).transposed());
            for (head, block) in self.blocks() {
                self.probabilities(&block, self.queries_of(queries[head], &block), keys, &mut space.probabilities);
                let output = Total::over(self.queries_of(outputs[head], &block));
                values.starting_at(block.keys.start, 0).multiply(&output, &space.probabilities.lines(), false);
            }
        }
    }

    /// Writes its queries' gradients, and returns its terms of the keys' and the values' as `[2, keys, head_dim]`.
    ///
    /// # Safety
    /// As for [`Task::forward`].
    unsafe fn backward(&self, space: &mut Workspace, views: &[Vec<Lines>; 5]) -> Tensor {
        let [queries, keys, values, grad_outputs, grad_queries] = views;
        let Workspace { probabilities, grad_scores, .. } = space;
        let terms = zeros([2, self.tile.keys.len(), self.dim], HOST_FP32);
        let [grad_keys, grad_values] = [0, 1].map(|index| Lines::rows_of(&terms.get(index)));
        // SAFETY: the caller's promise.
        unsafe {
            let key_columns = space.key_columns.pack(self.vectors, self.keys_of(keys).transposed());
            let keys = space.keys.pack(self.vectors, self.keys_of(keys));
            let values = space.values.pack(self.vectors, self.keys_of(values));
            for (head, block) in self.blocks() {
                let [query, grad_output, grad_query] =
                    [queries, grad_outputs, grad_queries].map(|heads| self.queries_of(heads[head], &block));
                self.probabilities(&block, query, keys, probabilities);
                grad_scores.compute(grad_output, values, block.keys.clone());
                grad_scores.normalise_backward(probabilities, self.scale());
                let seen_keys = key_columns.starting_at(block.keys.start, 0);
                seen_keys.multiply(&Total::over(grad_query), &grad_scores.lines(), false);
                let mut add_to = |grads: Lines, scores: &Scores, rows: Lines| {
                    let total = Total::over(grads.part(block.keys.clone(), 0..self.dim));
                    let columns = space.block.pack(self.vectors, rows.transposed());
                    columns.multiply(&total, &scores.lines().transposed(), true);
                };
                add_to(grad_keys, grad_scores, query);
                add_to(grad_values, probabilities, grad_output);
            }
        }
        terms
    }
}

pub fn forward(vectors: Vectors, attention: &Attention, groups: Vec<HeadGroup>, heads: &Heads) -> Saved {
    let [queries, keys, values] = [&heads.query, &heads.key, &heads.value].map(Tensor::fp32);
    let output = Tensor::empty(heads.query.size(), HOST_FP32);
    let views = [&queries, &keys, &values, &output].map(by_head);
    threads::for_each(Task::all(vectors, attention, groups, heads).iter(), |task| {
        // SAFETY: the tensors above outlive the loop.
        WORKSPACE.with_borrow_mut(|space| unsafe { task.forward(space, &views) });
    });
    Saved { output: output.to_kind(heads.query.kind()), extras: Vec::new() }
}

pub fn backward(
    vectors: Vectors,
    attention: &Attention,
    groups: Vec<HeadGroup>,
    heads: &Heads,
    grad: &Tensor,
    grads: &Heads,
) {
    let [queries, keys, values, grad] = [&heads.query, &heads.key, &heads.value, grad].map(Tensor::fp32);
    let tasks = Task::all(vectors, attention, groups, heads);
    let sums = Tensor::zeros([&[2], &keys.size()[..]].concat(), HOST_FP32);
    in_fp32(&grads.query, |grad_queries| {
        let views = [&queries, &keys, &values, &grad, &*grad_queries].map(by_head);
        // SAFETY: as in `forward`.
        let run = |task: &Task| WORKSPACE.with_borrow_mut(|space| unsafe { task.backward(space, &views) });
        // Tiles may overlap in their keys, so one thread adds up their terms.
        for (task, terms) in tasks.iter().zip(threads::in_waves(tasks.iter(), run)) {
            sums.columns(task.tile.keys.clone()).select(2, task.kv_head as i64).accumulate(&terms);
        }
    });
    grads.key.assign(&sums.get(0));
    grads.value.assign(&sums.get(1));
}
