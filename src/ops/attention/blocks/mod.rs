//! Attention on the packed matmul, a block of queries at a time. Each KV head of each tile is one thread's task.
//!
//! libtorch's CPU kernel computes up to 512 masked keys for each query, which doubles the work on rows of the usual
//! length. Here a block stops at its last query's key. Nothing is saved: the backward pass recomputes the softmax.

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
use crate::ops::matmul::packed::{COLUMNS, Lines, Output, Panels, Scratch, Simd};
use scores::Scores;

const BLOCK_QUERIES: usize = 48;
const HOST_FP32: (Kind, Device) = (Kind::Float, Device::Cpu);

/// A thread's buffers, kept from task to task.
#[derive(Default)]
struct Workspace {
    keys: Scratch,
    key_columns: Scratch,
    values: Scratch,
    block: Scratch,
    probabilities: Scores,
    grad_scores: Scores,
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// Splits an fp32 `[tokens, heads, head_dim]` tensor into a view for each head.
fn by_head(tokens: &Tensor) -> Vec<Lines> {
    tokens.unbind(1).iter().map(Lines::rows_of).collect()
}

/// The inputs, each as a view for each head.
struct HeadViews {
    queries: Vec<Lines>,
    keys: Vec<Lines>,
    values: Vec<Lines>,
}

impl HeadViews {
    fn new(heads: &Heads) -> Self {
        Self { queries: by_head(&heads.query), keys: by_head(&heads.key), values: by_head(&heads.value) }
    }
}

fn to_fp32(heads: &Heads) -> Heads {
    Heads { query: heads.query.fp32(), key: heads.key.fp32(), value: heads.value.fp32() }
}

/// A [`HeadGroup`], with the settings that are needed to compute it.
struct Task {
    simd: Simd,
    tile: Tile,
    kv_head: usize,
    query_heads: Range<usize>,
    window: Option<usize>,
    head_dim: usize,
    scale: f32,
}

/// Some of a task's queries, with the keys that any of them sees. Both ranges count from the start of the tile.
#[derive(Clone)]
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Task {
    /// Lists the tasks with the largest first, so that the threads finish together.
    fn all(simd: Simd, attention: &Attention, mut groups: Vec<HeadGroup>, heads: &Heads) -> Vec<Self> {
        let window = attention.window;
        let head_dim = heads.key.size()[2] as usize;
        let scale = attention.scale as f32;
        groups.sort_by_key(|HeadGroup { tile, .. }| Reverse(tile.queries.len() * tile.keys.len()));
        let task = |HeadGroup { tile, kv_head, query_heads }| Self {
            simd,
            tile,
            kv_head,
            query_heads,
            window,
            head_dim,
            scale,
        };
        groups.into_iter().map(task).collect()
    }

    /// The keys that a query attends to.
    fn visible_keys(&self, query: usize) -> Range<usize> {
        let end = self.tile.keys.len() - self.tile.queries.len() + query + 1;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// Yields each block once for each query head, with the index of that head.
    fn blocks(&self) -> impl Iterator<Item = (usize, Block)> {
        runs(self.tile.queries.len(), BLOCK_QUERIES).flat_map(|queries| {
            let first_key = self.visible_keys(queries.start).start / COLUMNS * COLUMNS;
            let block = Block { keys: first_key..self.visible_keys(queries.end - 1).end, queries };
            self.query_heads.clone().map(move |head| (head, block.clone()))
        })
    }

    fn keys_of(&self, heads: &[Lines]) -> Lines {
        heads[self.kv_head].part(self.tile.keys.clone(), 0..self.head_dim)
    }

    fn queries_of(&self, head: Lines, block: &Block) -> Lines {
        let first = self.tile.queries.start;
        head.part(first + block.queries.start..first + block.queries.end, 0..self.head_dim)
    }

    /// # Safety
    /// `keys` are the tile's, and `query` is the block's.
    unsafe fn probabilities(&self, block: &Block, query: Lines, keys: Panels, scores: &mut Scores) {
        // SAFETY: the block's keys lie within the tile's.
        unsafe { scores.compute(query, keys, block.keys.clone()) };
        scores.normalise(block.queries.clone().map(|query| self.visible_keys(query)), self.scale);
    }

    /// # Safety
    /// The views are of live tensors, and no other thread has this task.
    unsafe fn forward(&self, workspace: &mut Workspace, inputs: &HeadViews, outputs: &[Lines]) {
        // SAFETY: the caller guarantees it.
        unsafe {
            let keys = workspace.keys.pack(self.simd, self.keys_of(&inputs.keys));
            let values = workspace.values.pack(self.simd, self.keys_of(&inputs.values).transposed());
            for (head, block) in self.blocks() {
                let query = self.queries_of(inputs.queries[head], &block);
                self.probabilities(&block, query, keys, &mut workspace.probabilities);
                let output = Output::new(self.queries_of(outputs[head], &block));
                values.starting_at(block.keys.start, 0).multiply(&output, &workspace.probabilities.lines(), false);
            }
        }
    }

    /// Writes its queries' gradients, and returns its partial sums of the keys' and the values' gradients as
    /// `[2, keys, head_dim]`.
    ///
    /// # Safety
    /// As for [`Task::forward`].
    unsafe fn backward(
        &self,
        workspace: &mut Workspace,
        inputs: &HeadViews,
        grad_outputs: &[Lines],
        grad_queries: &[Lines],
    ) -> Tensor {
        let Workspace { probabilities, grad_scores, .. } = workspace;
        let partial_sums = zeros([2, self.tile.keys.len(), self.head_dim], HOST_FP32);
        let grad_keys = Lines::rows_of(&partial_sums.get(0));
        let grad_values = Lines::rows_of(&partial_sums.get(1));
        // SAFETY: the caller guarantees it.
        unsafe {
            let key_columns = workspace.key_columns.pack(self.simd, self.keys_of(&inputs.keys).transposed());
            let keys = workspace.keys.pack(self.simd, self.keys_of(&inputs.keys));
            let values = workspace.values.pack(self.simd, self.keys_of(&inputs.values));
            for (head, block) in self.blocks() {
                let query = self.queries_of(inputs.queries[head], &block);
                let grad_output = self.queries_of(grad_outputs[head], &block);
                let grad_query = self.queries_of(grad_queries[head], &block);
                self.probabilities(&block, query, keys, probabilities);
                grad_scores.compute(grad_output, values, block.keys.clone());
                grad_scores.normalise_backward(probabilities, self.scale);
                let block_keys = key_columns.starting_at(block.keys.start, 0);
                block_keys.multiply(&Output::new(grad_query), &grad_scores.lines(), false);
                let mut add_to = |grads: Lines, scores: &Scores, rows: Lines| {
                    let out = Output::new(grads.part(block.keys.clone(), 0..self.head_dim));
                    let columns = workspace.block.pack(self.simd, rows.transposed());
                    columns.multiply(&out, &scores.lines().transposed(), true);
                };
                add_to(grad_keys, grad_scores, query);
                add_to(grad_values, probabilities, grad_output);
            }
        }
        partial_sums
    }
}

pub fn forward(simd: Simd, attention: &Attention, groups: Vec<HeadGroup>, heads: &Heads) -> Saved {
    let heads_fp32 = to_fp32(heads);
    let output = Tensor::empty(heads.query.size(), HOST_FP32);
    let inputs = HeadViews::new(&heads_fp32);
    let outputs = by_head(&output);
    threads::for_each(Task::all(simd, attention, groups, heads).iter(), |task| {
        // SAFETY: the tensors above outlive the loop.
        WORKSPACE.with_borrow_mut(|workspace| unsafe { task.forward(workspace, &inputs, &outputs) });
    });
    Saved { output: output.to_kind(heads.query.kind()), extras: Vec::new(), logsumexp: None }
}

pub fn backward(
    simd: Simd,
    attention: &Attention,
    groups: Vec<HeadGroup>,
    heads: &Heads,
    grad: &Tensor,
    grads: &Heads,
) {
    let heads_fp32 = to_fp32(heads);
    let grad = grad.fp32();
    let tasks = Task::all(simd, attention, groups, heads);
    let sums = Tensor::zeros([&[2], &heads.key.size()[..]].concat(), HOST_FP32);
    in_fp32(&grads.query, |grad_queries| {
        let inputs = HeadViews::new(&heads_fp32);
        let grad_outputs = by_head(&grad);
        let grad_queries = by_head(grad_queries);
        // SAFETY: as in `forward`.
        let run = |task: &Task| {
            WORKSPACE
                .with_borrow_mut(|workspace| unsafe { task.backward(workspace, &inputs, &grad_outputs, &grad_queries) })
        };
        // Tiles may overlap in their keys, so one thread adds up their partial sums.
        for (task, partial_sums) in tasks.iter().zip(threads::map_in_batches(tasks.iter(), run)) {
            sums.columns(task.tile.keys.clone()).select(2, task.kv_head as i64).accumulate(&partial_sums);
        }
    });
    grads.key.assign(&sums.get(0));
    grads.value.assign(&sums.get(1));
}
