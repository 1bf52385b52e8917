//! The core of attention, from queries, keys and values to their result. It is the only part that needs whole rows.

use tch::{Kind, Tensor};

use crate::data::Cost;
use crate::device::{TensorExt, empty};
use crate::mesh::offset;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::layers::head_swap::{HeadCounts, HeadRanges, HeadSwap, LargestHeads};
use crate::model::params::{Builder, LocalId, Partition, WeightGradient};
use crate::model::pass::{DropoutSite, PassContext};
use crate::model::spec::AttentionSpec;
use crate::ops::attention::{self, Heads, ScoreDropout};

pub struct AttentionCore {
    /// This tensor rank's.
    heads: HeadCounts,
    head_dim: usize,
    /// The global index of this tensor rank's first query head, which dropout masks depend on.
    first_head: usize,
    scale: f64,
    window: Option<usize>,
    dropout: Option<DropoutSite>,
    sinks: Option<LocalId>,
}

pub struct CoreSaved {
    /// The queries, the keys and the values, by head.
    inputs: [Tensor; 3],
    calls: Vec<attention::Saved>,
}

/// One call's part of the queries, the keys and the values, or of their gradients.
fn select([query, key, value]: &[Tensor; 3], call: &HeadRanges) -> Heads {
    Heads {
        query: query.columns(call.query.clone()),
        key: key.columns(call.kv.clone()),
        value: value.columns(call.kv.clone()),
    }
}

impl AttentionCore {
    pub fn new(builder: &mut Builder, spec: &AttentionSpec) -> Self {
        let query_heads = spec.heads.local_query_heads(builder.rank);
        let kv = Partition::KvHeads(spec.heads).range(builder.rank).len() / spec.heads.dim;
        Self {
            heads: HeadCounts { query: query_heads.len(), kv },
            head_dim: spec.heads.dim,
            first_head: query_heads.start,
            scale: spec.scale,
            window: spec.window,
            dropout: DropoutSite::new(spec.dropout, &spec.module),
            sinks: spec.sinks.as_ref().map(|name| builder.local(name)),
        }
    }

    /// Views `[tokens, heads * head_dim]` as `[tokens, heads, head_dim]`.
    fn with_heads(&self, matrix: Tensor) -> Tensor {
        matrix.unflatten(1, [-1, self.head_dim as i64])
    }

    /// Lends `work` the op for one of the `swap`'s calls.
    fn with_op<T>(
        &self,
        pass: &PassContext,
        swap: &HeadSwap,
        call: &HeadRanges,
        work: impl FnOnce(attention::Attention) -> T,
    ) -> T {
        let query_heads = offset(&call.query, swap.own.query.start);
        let dropout = self.dropout.zip(pass.batch.whole_dropout_keys.as_ref()).map(|(site, token_keys)| ScoreDropout {
            rate: site.rate,
            token_keys,
            site: site.key,
            first_head: self.first_head + query_heads.start,
            kernel_seed: pass.batch.kernel_seed,
        });
        let sinks = self.sinks.map(|sinks| pass.weight(sinks).rows(query_heads));
        work(attention::Attention {
            rows: &pass.batch.sequence_layout,
            scale: self.scale,
            window: self.window,
            dropout,
            sinks: sinks.as_ref(),
        })
    }

    /// `inputs` are the matrices of the queries, the keys and the values. The result has the queries' shape.
    pub fn forward(&self, pass: &PassContext, inputs: [Tensor; 3]) -> (Tensor, CoreSaved) {
        let swap = HeadSwap::new(pass, self.heads);
        let inputs = swap.to_heads(inputs.map(|matrix| self.with_heads(matrix)));
        let attend = |call| self.with_op(pass, &swap, call, |op| op.forward(pass.kernels, &select(&inputs, call)));
        if let [only] = &swap.calls[..] {
            let saved = attend(only);
            return (swap.to_tokens(saved.output.shallow_clone()), CoreSaved { inputs, calls: vec![saved] });
        }
        let output = empty([inputs[0].row_count(), swap.own.query.len(), self.head_dim], inputs[0].options());
        let mut calls = Vec::new();
        for call in &swap.calls {
            let mut saved = attend(call);
            let place = output.columns(call.query.clone());
            place.assign(&saved.output);
            saved.output = place;
            calls.push(saved);
        }
        (swap.to_tokens(output), CoreSaved { inputs, calls })
    }

    /// Fills in `grads`, which are the gradients of the forward pass's `inputs`.
    pub fn backward(&self, pass: &PassContext, saved: CoreSaved, grad: Tensor, grads: [Tensor; 3]) {
        let swap = HeadSwap::new(pass, self.heads);
        let [grad] = swap.to_heads([self.with_heads(grad)]);
        let grads = grads.map(|matrix| self.with_heads(matrix));
        let grads_by_head = grads.each_ref().map(|grad| swap.buffer_for(grad));
        for (call, of_call) in swap.calls.iter().zip(&saved.calls) {
            let grad = grad.columns(call.query.clone());
            self.with_op(pass, &swap, call, |op| {
                if let Some(sinks) = self.sinks {
                    let heads = offset(&call.query, swap.own.query.start);
                    let other_heads = [heads.start as i64, (self.heads.query - heads.end) as i64];
                    let sum = || op.sink_gradients(of_call, &grad).sum_dim_intlist(0, true, Kind::Float);
                    pass.add_gradient(sinks, || WeightGradient::RowSum(sum().constant_pad_nd(other_heads)));
                }
                op.backward(pass.kernels, &select(&saved.inputs, call), of_call, &grad, &select(&grads_by_head, call));
            });
        }
        drop((saved, grad));
        swap.fill_by_token(&grads, grads_by_head);
    }

    /// The inputs, the result and their gradients are the caller's, in their form by token.
    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let LargestHeads { of_rank, of_call } = self.heads.largest(sizing);
        let of_heads = |heads: usize| sizing.bytes(sizing.whole_tokens, heads * self.head_dim);
        let logsumexps =
            (1 + usize::from(self.sinks.is_some())) * sizing.fp32_bytes(sizing.whole_tokens, of_rank.query);
        // With several calls, the kernel gets copies of its part of the result and of that one's gradient.
        let copies = if of_call == of_rank { 0 } else { 2 * of_heads(of_call.query) };
        let scratch = self.kernel_scratch_bytes(sizing, of_call) + copies;
        if sizing.context_ranks == 1 {
            return Memory { saved: logsumexps, deferred: 0, transient: scratch };
        }
        let inputs = of_heads(of_rank.query + 2 * of_rank.kv);
        let output = of_heads(of_rank.query);
        // The kernels have a gradient for each of those. A swap has a copy of what it sends and of what it receives.
        let in_swap = (2 * inputs - 2 * inputs / sizing.context_ranks).saturating_sub(output);
        Memory { saved: inputs + output + logsumexps, deferred: 0, transient: (inputs + scratch).max(in_swap) }
    }

    /// What a call of the op's backward pass allocates, beside the gradients that it fills in.
    fn kernel_scratch_bytes(&self, sizing: &Sizing, heads: HeadCounts) -> usize {
        let tokens = sizing.whole_tokens;
        let queries = heads.query * self.head_dim;
        let keys = heads.kv * self.head_dim;
        let for_all_tokens = if sizing.on_gpu {
            // libtorch returns gradients of its own, and computes the keys' and values' for each query head first.
            let gradients = sizing.bytes(tokens, 5 * queries + 2 * keys);
            // Where flash attention cannot run, the other kernel has a workspace for up to twice the tokens.
            let has_flash = sizing.kind != Kind::Float && self.head_dim <= attention::MAX_FLASH_HEAD_DIM;
            gradients + if has_flash { 0 } else { sizing.fp32_bytes(2 * tokens, queries) }
        } else if cfg!(target_arch = "x86_64") {
            // The product of each output and its gradient.
            sizing.fp32_bytes(tokens, heads.query)
        } else {
            // libtorch's kernel returns gradients of its own.
            sizing.fp32_bytes(tokens, queries + 2 * keys)
        };
        // A shared prefix's keys and values are copied for each of its rows, and the copies have gradients too.
        let prefix_columns = 2 * queries + 4 * keys;
        let for_prefixes = sizing.bytes(sizing.prefix_tokens, prefix_columns)
            + sizing.copy_bytes(sizing.prefix_tokens, prefix_columns);
        // Sinks scale a copy of the output's gradient.
        let for_sinks = if self.sinks.is_some() { sizing.bytes(tokens, queries) } else { 0 };
        for_all_tokens + for_prefixes + for_sinks + sizing.copy_bytes(tokens, 3 * queries + 4 * keys)
    }

    pub fn work(&self) -> Work {
        // For each pair of tokens, a score and a weighted value. Each of the two products has two gradients.
        let per_pair = 2 * self.heads.query * self.head_dim;
        Work {
            forward: Cost::each_token_pair(per_pair, self.window),
            backward: Cost::each_token_pair(2 * per_pair, self.window),
            head_swap: Cost::each_token(2 * (self.heads.query + self.heads.kv) * self.head_dim),
            ..Work::default()
        }
    }
}
