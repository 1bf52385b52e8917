//! Grouped-query self-attention.
//!
//! ```text
//! v, k, q = x W_vkq^T                        [tokens, (2 * kv_heads + heads) * head_dim]
//! k, q    = rope(norm(k)), rope(norm(q))     where the spec has them
//! context = softmax(q k^T / sqrt(head_dim)) v, causally and within each row
//! y       = context W_o^T                    [tokens, hidden]
//! ```

use std::ops::Range;

use tch::Tensor;

use super::branch::Branch;
use super::linear::{Linear, LinearSaved};
use super::norm::{Norm, NormSaved};
use crate::data::Cost;
use crate::device::{TensorExt, empty};
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::params::Builder;
use crate::model::pass::{DropoutSite, PassContext};
use crate::model::spec::AttentionSpec;
use crate::ops::attention::{self, Heads, ScoreDropout};
use crate::ops::rope::Direction;

pub struct Attention {
    input: Linear,
    /// These three are columns of the input projection's output.
    values: Range<usize>,
    keys: Range<usize>,
    queries: Range<usize>,
    /// The keys' norm and the queries', or neither.
    head_norms: Vec<HeadNorm>,
    output: Linear,
    output_tokens: Tokens,
    head_dim: usize,
    /// The global index of this rank's first query head, which dropout masks depend on.
    first_head: usize,
    rope: Option<usize>,
    window: Option<usize>,
    dropout: Option<DropoutSite>,
}

/// A norm that is applied to each head in some columns.
struct HeadNorm {
    norm: Norm,
    columns: Range<usize>,
}

pub struct AttentionSaved {
    input: LinearSaved,
    head_norms: Vec<NormSaved>,
    /// The values, keys and queries, after the norms and RoPE.
    projected: Tensor,
    attention: attention::Saved,
    output: LinearSaved,
}

impl Attention {
    pub fn new(builder: &mut Builder, spec: &AttentionSpec, output_tokens: Tokens) -> Self {
        // Keys and queries are adjacent, so that one call rotates both. Queries come last, so that ranks which share a
        // KV head but have different numbers of query heads keep that KV head at the same offset of their buckets.
        let input = Linear::new(builder, &[&spec.value, &spec.key, &spec.query], Tokens::All);
        let values = input.columns[0].clone();
        let keys = input.columns[1].clone();
        let queries = input.columns[2].clone();
        let mut head_norms = Vec::new();
        if let Some(norms) = &spec.qk_norms {
            head_norms.push(HeadNorm { norm: Norm::new(builder, &norms.key), columns: keys.clone() });
            head_norms.push(HeadNorm { norm: Norm::new(builder, &norms.query), columns: queries.clone() });
        }
        Self {
            input,
            values,
            keys,
            queries,
            head_norms,
            output: Linear::new(builder, &[&spec.output], output_tokens),
            output_tokens,
            head_dim: spec.heads.dim,
            first_head: spec.heads.local_query_heads(builder.rank).start,
            rope: spec.rope,
            window: spec.window,
            dropout: DropoutSite::new(spec.dropout, &spec.module),
        }
    }

    fn op<'a>(&self, pass: &'a PassContext) -> attention::Attention<'a> {
        let dropout = match (self.dropout, &pass.batch.tokens(Tokens::All).dropout_keys) {
            (Some(site), Some(token_keys)) => Some(ScoreDropout {
                rate: site.rate,
                token_keys,
                site: site.key,
                first_head: self.first_head,
                kernel_seed: pass.batch.kernel_seed,
            }),
            _ => None,
        };
        attention::Attention { rows: &pass.batch.sequence_layout, window: self.window, dropout }
    }

    /// Views `[tokens, heads * head_dim]` as `[tokens, heads, head_dim]`.
    fn by_head(&self, matrix: &Tensor) -> Tensor {
        matrix.unflatten(1, [-1, self.head_dim as i64])
    }

    fn heads(&self, projected: &Tensor) -> Heads {
        let view = |columns: &Range<usize>| self.by_head(&projected.columns(columns.clone()));
        Heads { query: view(&self.queries), key: view(&self.keys), value: view(&self.values) }
    }

    /// Applies RoPE to the keys and queries in place.
    fn rotate(&self, pass: &PassContext, projected: &Tensor, direction: Direction) {
        if let Some(rope) = self.rope {
            let keys_and_queries = projected.columns(self.keys.start..self.queries.end);
            pass.batch.angles[rope].rotate(pass.kernels, &keys_and_queries, direction);
        }
    }

    /// Copies some columns to a matrix with a row for each head, and overwrites them with `change` of that matrix.
    fn map_heads(&self, projected: &Tensor, columns: &Range<usize>, change: impl FnOnce(&Tensor) -> Tensor) {
        let place = projected.columns(columns.clone());
        let copy = empty([place.numel() / self.head_dim, self.head_dim], place.options());
        copy.view_as(&place).assign(&place);
        place.assign(&change(&copy).view_as(&place));
    }

    /// The output projection's input.
    fn context(&self, pass: &PassContext, saved: &attention::Saved) -> Tensor {
        let context = saved.output.flatten(1, 2);
        if self.output_tokens == Tokens::All { context } else { context.index_select(0, &pass.batch.labelled) }
    }

    /// What the attention op's backward pass allocates, beside the gradients that it fills in.
    fn kernel_scratch_bytes(&self, sizing: &Sizing) -> usize {
        let queries = self.queries.len();
        let keys = self.keys.len();
        let for_all_tokens = if sizing.on_gpu {
            // libtorch returns gradients of its own, and computes the keys' and values' for each query head first.
            sizing.bytes(sizing.tokens, 5 * queries + 2 * keys)
        } else {
            // The keys' and values' gradients, as a total and as the threads' partial sums.
            sizing.fp32_bytes(sizing.tokens, 4 * keys)
        };
        // A shared prefix's keys and values are copied for each of its rows, and the copies have gradients too.
        let prefix_columns = 2 * queries + 4 * keys;
        let for_prefixes = sizing.bytes(sizing.prefix_tokens, prefix_columns)
            + sizing.copy_bytes(sizing.prefix_tokens, prefix_columns);
        for_all_tokens + for_prefixes + sizing.copy_bytes(sizing.tokens, 3 * queries + 2 * keys)
    }
}

impl Branch for Attention {
    type Saved = AttentionSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor) -> (Tensor, AttentionSaved) {
        let (projected, input) = self.input.forward(pass, x);
        let mut head_norms = Vec::new();
        for HeadNorm { norm, columns } in &self.head_norms {
            self.map_heads(&projected, columns, |heads| {
                let (normed, saved) = norm.forward(pass, heads, None);
                head_norms.push(saved);
                normed
            });
        }
        self.rotate(pass, &projected, Direction::Forward);
        let attention = self.op(pass).forward(pass.kernels, &self.heads(&projected));
        let (y, output) = self.output.forward(pass, &self.context(pass, &attention));
        (y, AttentionSaved { input, head_norms, projected, attention, output })
    }

    fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: AttentionSaved,
        grad: &Tensor,
    ) -> Option<Tensor> {
        let mut grad_context =
            self.output.backward(pass, || self.context(pass, &saved.attention), saved.output, grad)?;
        if self.output_tokens == Tokens::Labelled {
            grad_context = pass.scatter_labelled(&grad_context);
        }
        let grad_projected = saved.projected.empty_like();
        self.op(pass).backward(
            pass.kernels,
            &self.heads(&saved.projected),
            &saved.attention,
            &self.by_head(&grad_context),
            &self.heads(&grad_projected),
        );
        self.rotate(pass, &grad_projected, Direction::Backward);
        for (HeadNorm { norm, columns }, saved) in self.head_norms.iter().zip(&saved.head_norms) {
            self.map_heads(&grad_projected, columns, |grad| norm.backward(pass, saved, grad, None));
        }
        self.input.backward(pass, x, saved.input, &grad_projected)
    }

    fn backward_needs_input(&self) -> bool {
        self.input.backward_needs_input()
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let projected = self.input.outputs();
        let context = self.queries.len();
        let input = self.input.memory(sizing).plus_transient(sizing.bytes(sizing.tokens, self.input.inputs));
        let kernel = Memory { transient: self.kernel_scratch_bytes(sizing), ..Memory::default() };
        let mut below_output = input.followed_by(kernel);
        for HeadNorm { norm, columns } in &self.head_norms {
            let heads = columns.len() / self.head_dim;
            // `map_heads` also holds a copy of the gradient.
            let copy = sizing.bytes(sizing.tokens, columns.len());
            below_output = below_output.followed_by(norm.memory(sizing, sizing.tokens * heads).plus_transient(copy));
        }
        let grad_projected = sizing.bytes(sizing.tokens, projected);
        let grad_context = sizing.bytes(sizing.tokens, context);
        let logsumexp = sizing.fp32_bytes(sizing.tokens, context / self.head_dim);
        let saved = sizing.bytes(sizing.tokens, projected + context) + logsumexp;
        below_output
            .plus_transient(grad_projected)
            .followed_by(self.output.memory(sizing))
            .plus_saved(saved)
            .plus_transient(grad_context)
    }

    fn work(&self) -> Work {
        // For each pair of tokens, a score and a weighted value. Each of the two products has two gradients.
        let per_pair = 2 * self.queries.len();
        let scores = Work {
            forward: Cost::each_token_pair(per_pair),
            backward: Cost::each_token_pair(2 * per_pair),
            ..Work::default()
        };
        self.input.work() + scores + self.output.work()
    }
}
