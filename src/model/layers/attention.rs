//! Grouped-query self-attention.
//!
//! ```text
//! v, k, q, gate = x W_in^T                         [tokens, (2 * kv_heads + heads) * head_dim], and more for a gate
//! v, k, q       = norm(v), rope(norm(k)), rope(norm(q))
//! context       = softmax(scale * q k^T) v         causally and within each row
//! y             = (context * sigmoid(gate)) W_o^T  [tokens, hidden]
//! ```
//!
//! The norms, RoPE, the softmax's sinks and the gate are there only if the spec has them. `v` may start as a copy of `k`, and both may come
//! ready from an earlier layer.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::branch::Branch;
use super::linear::{Linear, LinearSaved};
use super::norm::NormSaved;
use super::qk_norm::QkNorm;
use crate::data::Cost;
use crate::device::{TensorExt, empty};
use crate::mesh::offset;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::{SideKey, SideStates};
use crate::model::params::{Builder, LocalId, Partition, WeightGradient};
use crate::model::pass::{DropoutSite, PassContext};
use crate::model::spec::{AttentionSpec, KeysAndValues};
use crate::ops::activation::{Activation, Operands};
use crate::ops::attention::{self, Heads, ScoreDropout};
use crate::ops::rope::Direction;

/// The functions below call one matrix `projected`. It has the values and the keys, unless those are borrowed, then the
/// queries, and then any gate. Keys and queries are adjacent, so that one call rotates both. Queries come after the
/// keys, so that ranks which share a KV head but differ in their query heads keep it at one offset of their buckets.
pub struct Attention {
    input: Linear,
    /// The local width of the keys, and also of the values.
    key_width: usize,
    /// Whether the input projection has no values, which are then a copy of its keys.
    copies_keys: bool,
    /// These two are columns of `projected`.
    queries: Range<usize>,
    gate: Option<Range<usize>>,
    norms: Vec<QkNorm>,
    sinks: Option<LocalId>,
    /// Where this layer takes its keys and values from, if it has none of its own.
    kv_source: Option<SideKey>,
    /// Where it leaves them, if a later layer takes them.
    kv_shared_as: Option<SideKey>,
    output: Linear,
    output_tokens: Tokens,
    head_dim: usize,
    /// The global index of this rank's first query head, which dropout masks depend on.
    first_head: usize,
    scale: f64,
    rope: Option<usize>,
    window: Option<usize>,
    dropout: Option<DropoutSite>,
}

pub struct AttentionSaved {
    input: LinearSaved,
    norms: Vec<NormSaved>,
    /// After the norms and RoPE.
    projected: Tensor,
    /// A matrix that starts with the values and the keys: `projected`, or an earlier layer's.
    keys_and_values: Tensor,
    attention: attention::Saved,
    output: LinearSaved,
}

impl Attention {
    pub fn new(
        builder: &mut Builder,
        spec: &AttentionSpec,
        kv_shared_as: Option<SideKey>,
        output_tokens: Tokens,
    ) -> Self {
        let own = if let KeysAndValues::Own(own) = &spec.keys_and_values { Some(own) } else { None };
        let value = own.and_then(|own| own.value.as_ref());
        let projections = [value, own.map(|own| &own.key), Some(&spec.query), spec.gate.as_ref()];
        let input = Linear::new(builder, &Vec::from_iter(projections.into_iter().flatten()), Tokens::All);

        let key_width = Partition::KvHeads(spec.heads).range(builder.rank).len();
        let query_width = Partition::QueryHeads(spec.heads).range(builder.rank).len();
        let queries = offset(&(0..query_width), if own.is_some() { 2 * key_width } else { 0 });
        let mut norms = Vec::new();
        for (norm, columns) in [
            (own.and_then(|own| own.value_norm.as_ref()), 0..key_width),
            (own.and_then(|own| own.key_norm.as_ref()), key_width..2 * key_width),
            (spec.query_norm.as_ref(), queries.clone()),
        ] {
            if let Some(norm) = norm {
                norms.push(QkNorm::new(builder, norm, spec.heads.dim, columns));
            }
        }
        Self {
            input,
            key_width,
            copies_keys: own.is_some() && value.is_none(),
            gate: spec.gate.as_ref().map(|_| offset(&queries, query_width)),
            queries,
            norms,
            sinks: spec.sinks.as_ref().map(|name| builder.local(name)),
            kv_source: spec.kv_source_layer().map(SideKey::KeysAndValues),
            kv_shared_as,
            output: Linear::new(builder, &[&spec.output], output_tokens),
            output_tokens,
            head_dim: spec.heads.dim,
            first_head: spec.heads.local_query_heads(builder.rank).start,
            scale: spec.scale,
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
        let sinks = self.sinks.map(|sinks| pass.weight(sinks));
        attention::Attention {
            rows: &pass.batch.sequence_layout,
            scale: self.scale,
            window: self.window,
            dropout,
            sinks,
        }
    }

    /// Views `[tokens, heads * head_dim]` as `[tokens, heads, head_dim]`.
    fn by_head(&self, matrix: &Tensor) -> Tensor {
        matrix.unflatten(1, [-1, self.head_dim as i64])
    }

    fn heads(&self, projected: &Tensor, keys_and_values: &Tensor) -> Heads {
        Heads {
            query: self.by_head(&projected.columns(self.queries.clone())),
            key: self.by_head(&keys_and_values.columns(self.key_width..2 * self.key_width)),
            value: self.by_head(&keys_and_values.columns(0..self.key_width)),
        }
    }

    /// Applies RoPE to the queries and to this layer's own keys, in place.
    fn rotate(&self, pass: &PassContext, projected: &Tensor, direction: Direction) {
        let Some(rope) = self.rope else { return };
        let rotation = &pass.batch.rotations[rope];
        let first = if self.kv_source.is_some() { 0 } else { self.key_width };
        rotation.angles.rotate(pass.kernels, &projected.columns(first..self.queries.end), direction);
        if let Some(factors) = &rotation.query_factors {
            drop(projected.columns(self.queries.clone()).g_mul_(factors));
        }
    }

    /// The gate and what it multiplies, in a layer that has one.
    fn gate_operands(&self, projected: &Tensor, context: &Tensor) -> Option<Operands> {
        self.gate.as_ref().map(|gate| Operands::gated(&projected.columns(gate.clone()), context))
    }

    /// The output projection's input.
    fn gated_context(&self, pass: &PassContext, projected: &Tensor, saved: &attention::Saved) -> Tensor {
        let mut context = saved.output.flatten(1, 2);
        if let Some(operands) = self.gate_operands(projected, &context) {
            context = Activation::Sigmoid.forward(pass.kernels, &operands);
        }
        pass.select(&context, self.output_tokens)
    }

    /// Fills in the gradients of the queries, the keys and the values, from that of the attention's result.
    fn attend_backward(
        &self,
        pass: &PassContext,
        heads: &Heads,
        saved: &attention::Saved,
        grad_context: &Tensor,
        grad_projected: &Tensor,
        side_grads: &mut SideStates,
    ) {
        if let Some(sinks) = self.sinks {
            let by_token = || self.op(pass).sink_gradients(saved, &self.by_head(grad_context));
            pass.add_gradient(sinks, || WeightGradient::RowSum(by_token().sum_dim_intlist(0, true, Kind::Float)));
        }
        let fill = |grad_keys_and_values: &Tensor| {
            let grads = self.heads(grad_projected, grad_keys_and_values);
            self.op(pass).backward(pass.kernels, heads, saved, &self.by_head(grad_context), &grads);
        };
        if let Some(source) = self.kv_source {
            let grad = empty([grad_projected.row_count(), 2 * self.key_width], grad_projected.options());
            fill(&grad);
            side_grads.entry(source).and_modify(|sum| sum.accumulate(&grad)).or_insert(grad);
            return;
        }
        fill(grad_projected);
        if let Some(from_later_layers) = self.kv_shared_as.and_then(|side| side_grads.remove(&side)) {
            grad_projected.columns(0..2 * self.key_width).accumulate(&from_later_layers);
        }
    }

    /// What the attention op's backward pass allocates, beside the gradients that it fills in.
    fn kernel_scratch_bytes(&self, sizing: &Sizing) -> usize {
        let queries = self.queries.len();
        let keys = self.key_width;
        let for_all_tokens = if sizing.on_gpu {
            // libtorch returns gradients of its own, and computes the keys' and values' for each query head first.
            let gradients = sizing.bytes(sizing.tokens, 5 * queries + 2 * keys);
            // Where flash attention cannot run, the other kernel has a workspace for up to twice the tokens.
            let has_flash = sizing.kind != Kind::Float && self.head_dim <= attention::MAX_FLASH_HEAD_DIM;
            gradients + if has_flash { 0 } else { sizing.fp32_bytes(2 * sizing.tokens, queries) }
        } else {
            // The keys' and values' gradients, as a total and as the threads' partial sums.
            sizing.fp32_bytes(sizing.tokens, 4 * keys)
        };
        // A shared prefix's keys and values are copied for each of its rows, and the copies have gradients too.
        let prefix_columns = 2 * queries + 4 * keys;
        let for_prefixes = sizing.bytes(sizing.prefix_tokens, prefix_columns)
            + sizing.copy_bytes(sizing.prefix_tokens, prefix_columns);
        // Sinks scale a copy of the output's gradient.
        let for_sinks = if self.sinks.is_some() { sizing.bytes(sizing.tokens, queries) } else { 0 };
        for_all_tokens + for_prefixes + for_sinks + sizing.copy_bytes(sizing.tokens, 3 * queries + 2 * keys)
    }
}

impl Branch for Attention {
    type Saved = AttentionSaved;

    fn forward(&self, pass: &PassContext, x: &Tensor, side: &mut SideStates) -> (Tensor, AttentionSaved) {
        let (mut projected, input) = self.input.forward(pass, x);
        if self.copies_keys {
            projected = Tensor::cat(&[projected.columns(0..self.key_width), projected], 1);
        }
        let norms = self.norms.iter().map(|norm| norm.forward(pass, &projected)).collect();
        self.rotate(pass, &projected, Direction::Forward);
        if let Some(kv_shared_as) = self.kv_shared_as {
            // This makes a copy, since a view would keep the queries in memory under full recomputation.
            side.insert(kv_shared_as, projected.columns(0..2 * self.key_width).copy());
        }
        let keys_and_values = self.kv_source.map_or(&projected, |source| &side[&source]).shallow_clone();
        let attention = self.op(pass).forward(pass.kernels, &self.heads(&projected, &keys_and_values));
        let (y, output) = self.output.forward(pass, &self.gated_context(pass, &projected, &attention));
        (y, AttentionSaved { input, norms, projected, keys_and_values, attention, output })
    }

    fn backward(
        &self,
        pass: &PassContext,
        x: impl FnOnce() -> Tensor,
        saved: AttentionSaved,
        grad: &Tensor,
        side_grads: &mut SideStates,
    ) -> Option<Tensor> {
        let AttentionSaved { input, norms, projected, keys_and_values, attention, output } = saved;
        let gated_context = || self.gated_context(pass, &projected, &attention);
        let mut grad_context =
            pass.scatter(self.output.backward(pass, gated_context, output, grad)?, self.output_tokens);
        let mut grad_projected = projected.empty_like();
        if let Some(operands) = self.gate_operands(&projected, &attention.output.flatten(1, 2)) {
            let before_gate = grad_context.empty_like();
            let grads = self.gate_operands(&grad_projected, &before_gate).expect("the layer has a gate");
            Activation::Sigmoid.backward(pass.kernels, &operands, &grad_context, &grads);
            grad_context = before_gate;
        }
        let heads = self.heads(&projected, &keys_and_values);
        self.attend_backward(pass, &heads, &attention, &grad_context, &grad_projected, side_grads);
        self.rotate(pass, &grad_projected, Direction::Backward);
        for (norm, saved) in self.norms.iter().zip(&norms) {
            norm.backward(pass, saved, &grad_projected);
        }
        if self.copies_keys {
            let grad_values = grad_projected.columns(0..self.key_width);
            grad_projected = grad_projected.columns(self.key_width..grad_projected.column_count()).copy();
            grad_projected.columns(0..self.key_width).accumulate(&grad_values);
        }
        self.input.backward(pass, x, input, &grad_projected)
    }

    fn backward_needs_input(&self) -> bool {
        self.input.backward_needs_input()
    }

    fn memory(&self, sizing: &Sizing) -> Memory {
        let of_all_tokens = |columns: usize| sizing.bytes(sizing.tokens, columns);
        let only_transient = |transient: usize| Memory { transient, ..Memory::default() };
        let context = self.queries.len();
        let projected = self.gate.as_ref().unwrap_or(&self.queries).end;
        let keys_and_values = 2 * self.key_width;

        let without_copied_keys = if self.copies_keys { self.input.outputs() } else { 0 };
        let input = self.input.memory(sizing).plus_transient(of_all_tokens(self.input.inputs + without_copied_keys));
        let mut below_output = input.followed_by(only_transient(self.kernel_scratch_bytes(sizing)));
        for norm in &self.norms {
            below_output = below_output.followed_by(norm.memory(sizing));
        }
        let mut output = self.output.memory(sizing);
        if self.gate.is_some() {
            let in_gate = of_all_tokens(context) + sizing.copy_bytes(sizing.tokens, 5 * context);
            below_output = below_output.followed_by(only_transient(in_gate));
            output = output.plus_transient(of_all_tokens(context));
        }
        let borrowed = if self.kv_source.is_some() { keys_and_values } else { 0 };
        let logsumexp_copies = 1 + usize::from(self.sinks.is_some());
        let logsumexp = logsumexp_copies * sizing.fp32_bytes(sizing.tokens, context / self.head_dim);
        let all = below_output.plus_transient(of_all_tokens(projected + borrowed)).followed_by(output);
        all.plus_saved(of_all_tokens(projected + context) + logsumexp).plus_transient(of_all_tokens(context))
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
