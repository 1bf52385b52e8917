//! Attention from [`Panels`]' products, a block of queries at a time, with a thread for each KV head of each tile.
//!
//! libtorch's CPU kernel computes up to 512 masked keys for each query, which doubles the work on rows of the usual
//! length. Here a block stops at its last query's key. Nothing is saved: the backward pass takes the softmax again.

mod scores;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::rows::Tile;
use super::{Attention, Heads, Saved};
use crate::device::{TensorExt, threads, zeros};
use crate::mesh::runs;
use crate::ops::cpu::in_fp32;
use crate::ops::matmul::avx2::{self, Lines, Panels, Room, Total};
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
#[derive(Clone)]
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

    /// Each block, for each query head.
    fn blocks(&self) -> impl Iterator<Item = (usize, Block)> {
        runs(self.tile.queries.len(), BLOCK_QUERIES).flat_map(|queries| {
            let first_key = self.seen_by(queries.start).start / Panels::WIDTH * Panels::WIDTH;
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
    unsafe fn probabilities(&self, block: &Block, query: Lines, keys: &Panels, scores: &mut Scores) {
        // SAFETY: the block's keys lie within the tile's.
        unsafe { scores.compute(query, keys, block.keys.clone()) };
        scores.normalise(block.queries.clone().map(|query| self.seen_by(query)), self.scale());
    }

    /// # Safety
    /// The processor has AVX2, the views are of live tensors, and no other thread has this task.
    unsafe fn forward(&self, space: &mut Workspace, [queries, keys, values, outputs]: &[Vec<Lines>; 4]) {
        // SAFETY: the caller's promise.
        unsafe {
            let keys = Panels::pack(self.keys_of(keys), &mut space.keys);
            let values = Panels::pack(self.keys_of(values).transposed(), &mut space.values);
            for (head, block) in self.blocks() {
                self.probabilities(&block, self.queries_of(queries[head], &block), &keys, &mut space.probabilities);
                let output = Total::over(self.queries_of(outputs[head], &block));
                values.multiply(&output, space.probabilities.lines(), [block.keys.start, 0], false);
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
            let key_columns = Panels::pack(self.keys_of(keys).transposed(), &mut space.key_columns);
            let keys = Panels::pack(self.keys_of(keys), &mut space.keys);
            let values = Panels::pack(self.keys_of(values), &mut space.values);
            for (head, block) in self.blocks() {
                let [query, grad_output, grad_query] =
                    [queries, grad_outputs, grad_queries].map(|heads| self.queries_of(heads[head], &block));
                self.probabilities(&block, query, &keys, probabilities);
                grad_scores.compute(grad_output, &values, block.keys.clone());
                grad_scores.normalise_backward(probabilities, self.scale());
                key_columns.multiply(&Total::over(grad_query), grad_scores.lines(), [block.keys.start, 0], false);
                let mut add_to = |grads: Lines, scores: &Scores, rows: Lines| {
                    let total = Total::over(grads.part(block.keys.clone(), 0..self.dim));
                    let columns = Panels::pack(rows.transposed(), &mut space.block);
                    columns.multiply(&total, scores.lines().transposed(), [0, 0], true);
                };
                add_to(grad_keys, grad_scores, query);
                add_to(grad_values, probabilities, grad_output);
            }
        }
        terms
    }
}

pub fn forward(attention: &Attention, heads: &Heads) -> Saved {
    let [queries, keys, values] = [&heads.query, &heads.key, &heads.value].map(Tensor::fp32);
    let output = Tensor::empty(heads.query.size(), HOST_FP32);
    let views = [&queries, &keys, &values, &output].map(by_head);
    threads::for_each(Task::all(attention, heads).iter(), |task| {
        // SAFETY: the processor suits, and the tensors above outlive the loop.
        WORKSPACE.with_borrow_mut(|space| unsafe { task.forward(space, &views) });
    });
    Saved { output: output.to_kind(heads.query.kind()), extras: Vec::new() }
}

pub fn backward(attention: &Attention, heads: &Heads, grad: &Tensor, grads: &Heads) {
    let [queries, keys, values, grad] = [&heads.query, &heads.key, &heads.value, grad].map(Tensor::fp32);
    let (tasks, sums) = (Task::all(attention, heads), Tensor::zeros([&[2], &keys.size()[..]].concat(), HOST_FP32));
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
