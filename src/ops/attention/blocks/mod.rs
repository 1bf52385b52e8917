//! Attention on the packed matmul, in the manner of FlashAttention: no score outlives a block of queries, and the
//! backward pass computes the softmax again from the saved log-sum-exps.
//!
//! libtorch's CPU kernel computes up to 512 masked keys for each query, which doubles the work on rows of the usual
//! length, and its backward pass gives a thread a whole head. Here a block stops at its last query's key, and a thread
//! takes a part of a row.

mod pairs;
mod scores;

use std::cell::RefCell;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::{Attention, Heads, Saved};
use crate::device::host::{rows, rows_mut, slice};
use crate::device::{TensorExt, empty, threads};
use crate::mesh::{relative, runs};
use crate::ops::cpu::{Fp32Output, sum_pairs};
use crate::ops::matmul::packed::{COLUMNS, Lines, Output, Panels, Scratch, Simd};
use pairs::{Pair, QueryRun};
use scores::{RunningSoftmax, Scores};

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

/// A view for each head of an fp32 `[tokens, heads, head_dim]` tensor.
struct ByHead {
    heads: Vec<Lines>,
}

impl ByHead {
    fn new(tokens: &Tensor) -> Self {
        Self { heads: tokens.unbind(1).iter().map(Lines::rows_of).collect() }
    }

    fn part(&self, head: usize, tokens: &Range<usize>) -> Lines {
        self.heads[head].part(tokens.clone(), 0..self.heads[head].depth)
    }

    fn output(&self, head: usize, tokens: &Range<usize>) -> Output {
        Output::new(self.part(head, tokens))
    }
}

/// The queries, the keys and the values, or their gradients.
struct HeadViews {
    queries: ByHead,
    keys: ByHead,
    values: ByHead,
}

impl HeadViews {
    fn new([query, key, value]: [&Tensor; 3]) -> Self {
        Self { queries: ByHead::new(query), keys: ByHead::new(key), values: ByHead::new(value) }
    }
}

/// What both passes' tasks share.
struct Kernel {
    simd: Simd,
    scale: f32,
    inputs: HeadViews,
}

/// What the backward pass reads and writes, beside the inputs.
struct Gradients<'a> {
    of_output: ByHead,
    of_inputs: HeadViews,
    /// These two are `[tokens, heads]`. The second has the product of each output and its gradient.
    logsumexps: &'a [f32],
    grad_dot_outputs: &'a [f32],
}

/// Some of a pair's queries for one head, with the keys that any of them sees.
struct Block {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// Where those keys start among the pair's. It is the start of a panel.
    first_key: usize,
}

impl Block {
    /// For each query, the ones that it sees of the block's keys.
    fn visible<'a>(&'a self, pair: &'a Pair) -> impl Iterator<Item = Range<usize>> + 'a {
        self.queries.clone().map(|query| match pair.seen_by(&(query..query + 1)) {
            seen if seen.is_empty() => 0..0,
            seen => relative(&seen, self.keys.start),
        })
    }
}

impl Kernel {
    fn query_heads(&self, kv_head: usize) -> Range<usize> {
        let group = self.inputs.queries.heads.len() / self.inputs.keys.heads.len();
        kv_head * group..(kv_head + 1) * group
    }

    fn blocks(&self, pair: &Pair, kv_head: usize) -> Vec<Block> {
        let all = pair.run.queries();
        let mut blocks = Vec::new();
        for part in runs(all.len(), BLOCK_QUERIES) {
            let queries = all.start + part.start..all.start + part.end;
            let seen = pair.seen_by(&queries);
            if !seen.is_empty() {
                let first_key = (seen.start - pair.keys.start) / COLUMNS * COLUMNS;
                let keys = pair.keys.start + first_key..seen.end;
                let of_head = |head| Block { head, queries: queries.clone(), keys: keys.clone(), first_key };
                blocks.extend(self.query_heads(kv_head).map(of_head));
            }
        }
        blocks
    }

    /// Adds to the zeroed `outputs` of a run's queries, and writes their `logsumexps`.
    ///
    /// # Safety
    /// The views are of live tensors, and no other thread has this run and this KV head.
    unsafe fn forward(
        &self,
        workspace: &mut Workspace,
        run: &QueryRun,
        kv_head: usize,
        outputs: &ByHead,
        logsumexps: &ByHead,
    ) {
        let queries = run.queries();
        let heads = self.query_heads(kv_head);
        let mut softmaxes = vec![vec![RunningSoftmax::EMPTY; queries.len()]; heads.len()];
        // SAFETY: the caller guarantees it, and a block's keys lie within its pair's.
        unsafe {
            for pair in (0..).map_while(|distance| run.pair_at(distance)) {
                let keys = workspace.keys.pack(self.simd, self.inputs.keys.part(kv_head, &pair.keys));
                let values =
                    workspace.values.pack(self.simd, self.inputs.values.part(kv_head, &pair.keys).transposed());
                for block in self.blocks(&pair, kv_head) {
                    let output = outputs.output(block.head, &block.queries);
                    let softmaxes = &mut softmaxes[block.head - heads.start][relative(&block.queries, queries.start)];
                    let weights = &mut workspace.probabilities;
                    self.score(weights, &block, &self.inputs.queries, keys);
                    weights.add_to_softmaxes(block.visible(&pair), self.scale, softmaxes, &output);
                    values.starting_at(block.first_key, 0).multiply(&output, &weights.lines(), true);
                }
            }
            for (head, softmaxes) in heads.zip(softmaxes) {
                let output = outputs.output(head, &queries);
                let logsumexps = logsumexps.output(head, &queries);
                for (row, softmax) in softmaxes.into_iter().enumerate() {
                    logsumexps.row(row)[0] = softmax.finish(output.row(row));
                }
            }
        }
    }

    /// Multiplies the block's `rows` by its part of a pair's `columns`.
    ///
    /// # Safety
    /// Both are of live memory.
    unsafe fn score(&self, scores: &mut Scores, block: &Block, rows: &ByHead, columns: Panels) {
        let columns = columns.starting_at(0, block.first_key);
        // SAFETY: the caller guarantees it.
        unsafe { scores.compute(rows.part(block.head, &block.queries), columns, block.keys.len()) };
    }

    /// Adds a pair's terms to the gradients of its queries, its keys and its values.
    ///
    /// # Safety
    /// The views are of live tensors, and no other thread has any of the pair's queries or keys for this KV head.
    unsafe fn backward(&self, workspace: &mut Workspace, pair: &Pair, kv_head: usize, grads: &Gradients) {
        let Workspace { probabilities, grad_scores, .. } = workspace;
        let head_count = self.inputs.queries.heads.len();
        // SAFETY: the caller guarantees it.
        unsafe {
            let own_keys = self.inputs.keys.part(kv_head, &pair.keys);
            let key_columns = workspace.key_columns.pack(self.simd, own_keys.transposed());
            let keys = workspace.keys.pack(self.simd, own_keys);
            let values = workspace.values.pack(self.simd, self.inputs.values.part(kv_head, &pair.keys));
            for block in self.blocks(pair, kv_head) {
                let Block { head, queries, .. } = &block;
                let places = || queries.clone().map(|query| query * head_count + head);
                self.score(probabilities, &block, &self.inputs.queries, keys);
                probabilities.normalise(block.visible(pair), self.scale, places().map(|at| grads.logsumexps[at]));
                self.score(grad_scores, &block, &grads.of_output, values);
                grad_scores.normalise_backward(
                    probabilities,
                    self.scale,
                    places().map(|at| grads.grad_dot_outputs[at]),
                );

                let grad_queries = grads.of_inputs.queries.output(*head, queries);
                key_columns.starting_at(block.first_key, 0).multiply(&grad_queries, &grad_scores.lines(), true);
                let mut add_to = |grads: &ByHead, scores: &Scores, rows: &ByHead| {
                    let columns = workspace.block.pack(self.simd, rows.part(*head, queries).transposed());
                    columns.multiply(&grads.output(kv_head, &block.keys), &scores.lines().transposed(), true);
                };
                add_to(&grads.of_inputs.keys, grad_scores, &self.inputs.queries);
                add_to(&grads.of_inputs.values, probabilities, &grads.of_output);
            }
        }
    }
}

fn to_fp32(heads: &Heads) -> [Tensor; 3] {
    [&heads.query, &heads.key, &heads.value].map(TensorExt::fp32)
}

/// The tasks that the threads can share at the start of either pass.
pub fn task_count(attention: &Attention, heads: &Heads) -> usize {
    QueryRun::all(&attention.rows.sequences, attention.window).len() * heads.key.column_count()
}

pub fn forward(simd: Simd, attention: &Attention, heads: &Heads) -> Saved {
    let inputs = to_fp32(heads);
    let kernel = Kernel { simd, scale: attention.scale as f32, inputs: HeadViews::new(inputs.each_ref()) };
    let output = Tensor::zeros(heads.query.size(), HOST_FP32);
    let logsumexp = empty([output.row_count(), output.column_count()], HOST_FP32);
    let outputs = ByHead::new(&output);
    let logsumexps = ByHead::new(&logsumexp.unsqueeze(2));
    let runs = QueryRun::all(&attention.rows.sequences, attention.window);
    let tasks = runs.iter().flat_map(|run| (0..heads.key.column_count()).map(move |kv_head| (run, kv_head)));
    threads::for_each(tasks, |(run, kv_head)| {
        // SAFETY: the tensors above outlive the loop.
        WORKSPACE
            .with_borrow_mut(|workspace| unsafe { kernel.forward(workspace, run, kv_head, &outputs, &logsumexps) });
    });
    Saved {
        output: output.to_kind(heads.query.kind()),
        logsumexp: attention.sinks.map(|_| logsumexp.shallow_clone()),
        extras: vec![logsumexp],
    }
}

/// `[tokens, heads]`: the dot product of each head of `a` with that of `b`. Both are fp32.
fn dot_by_head(a: &Tensor, b: &Tensor) -> Tensor {
    let mut dots = empty([a.row_count(), a.column_count()], HOST_FP32);
    let head_dim = a.size()[2] as usize;
    let [a, b] = [a, b].map(|heads| heads.flatten(1, 2));
    let pairs = rows(&a).zip(rows(&b));
    threads::for_each(rows_mut(&mut dots).zip(pairs), |(dots, (a, b))| {
        for (dot, (a, b)) in dots.iter_mut().zip(a.chunks(head_dim).zip(b.chunks(head_dim))) {
            *dot = sum_pairs(a, b, |a, b| a * b);
        }
    });
    dots
}

/// The pairs are taken in waves, each of those at one distance. No two pairs of a wave write to the same gradient, so
/// they need no sums of their own, and each gradient's terms are added in a fixed order.
pub fn backward(simd: Simd, attention: &Attention, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
    let grad = grad.fp32();
    let grad_dot_outputs = dot_by_head(&grad, &saved.output.fp32());
    let inputs = to_fp32(heads);
    let kernel = Kernel { simd, scale: attention.scale as f32, inputs: HeadViews::new(inputs.each_ref()) };
    let sums = [&grads.query, &grads.key, &grads.value].map(Fp32Output::new);
    let zeroed = sums.each_ref().map(|sum| sum.values.shallow_clone().zero_());
    let grads = Gradients {
        of_output: ByHead::new(&grad),
        of_inputs: HeadViews::new(zeroed.each_ref()),
        logsumexps: slice(&saved.extras[0]),
        grad_dot_outputs: slice(&grad_dot_outputs),
    };
    let runs = QueryRun::all(&attention.rows.sequences, attention.window);
    for distance in 0.. {
        let wave = Vec::from_iter(runs.iter().filter_map(|run| run.pair_at(distance)));
        if wave.is_empty() {
            break;
        }
        let tasks = wave.iter().flat_map(|pair| (0..heads.key.column_count()).map(move |kv_head| (pair, kv_head)));
        threads::for_each(tasks, |(pair, kv_head)| {
            // SAFETY: as in `forward`.
            WORKSPACE.with_borrow_mut(|workspace| unsafe { kernel.backward(workspace, pair, kv_head, &grads) });
        });
    }
    for sum in sums {
        sum.finish();
    }
}
