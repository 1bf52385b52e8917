//! A layer's attention: the fused projection, head norms, RoPE, the kernel and the output projection.

use std::ops::Range;

use tch::Tensor;

use super::architecture::VALUE_KEY_QUERY;
use super::layer::Branch;
use super::linear::{self, Linear, Module, Split};
use super::norm::NormModule;
use super::parameters::{Builder, Sharing};
use super::pass::{DropoutSite, Pass, Tokens};
use crate::device::TensorExt;
use crate::ops::attention::{self, Attention, Heads, ScoreDropout};
use crate::ops::norm;
use crate::ops::rope::Direction;

pub struct SelfAttention {
    input: Linear,
    /// The keys' norm and the queries', each with its columns of the fused projection; or neither.
    head_norms: Vec<(NormModule, Range<usize>)>,
    output: Linear,
    output_tokens: Tokens,
    /// The fused projection's columns of values, keys and queries.
    columns: [Range<usize>; 3],
    head_dim: usize,
    first_head: usize,
    window: Option<usize>,
    dropout: Option<DropoutSite>,
}

pub struct Saved {
    input: linear::Saved,
    head_norms: Vec<norm::Saved>,
    /// After the norms and the rotation.
    fused: Tensor,
    attention: attention::Saved,
    output: linear::Saved,
}

impl SelfAttention {
    pub fn new(builder: &mut Builder, layer: usize, output_tokens: Tokens) -> Self {
        let (model, share) = (builder.architecture, builder.share.clone());
        let (name, dim) = (|name| model.layer_module(layer, name), model.head_dim);
        let [queries, keys] = [&share.heads, &share.kv_heads].map(|heads| heads.start * dim..heads.end * dim);
        let columns = [0..keys.len(), keys.len()..2 * keys.len(), 2 * keys.len()..2 * keys.len() + queries.len()];

        let [value, key, query] = VALUE_KEY_QUERY.map(name);
        let kv = |name| Module::outputs(name, [model.kv_heads * dim, model.hidden], keys.clone(), Sharing::KvReplicas);
        let query = Module::outputs(query, [model.heads * dim, model.hidden], queries.clone(), Sharing::Nobody);
        let output = Module::inputs(name(model.names.attention_output), [model.hidden, model.heads * dim], queries);
        let normed = [("self_attn.k_norm", &columns[1]), ("self_attn.q_norm", &columns[2])]
            .into_iter()
            .filter(|_| model.head_norms);
        Self {
            input: Linear::new(builder, &[kv(value), kv(key), query], Split::Outputs, model.biases.qkv, Tokens::All),
            head_norms: normed
                .map(|(norm, columns)| (NormModule::new(builder, &name(norm), dim, Sharing::Inside), columns.clone()))
                .collect(),
            output: Linear::new(builder, &[output], Split::Inputs, model.biases.attention_output, output_tokens),
            output_tokens,
            columns,
            head_dim: dim,
            first_head: share.heads.start,
            window: model.windows[layer],
            dropout: DropoutSite::new(model.attention_dropout, &name("self_attn")),
        }
    }

    fn op<'a>(&self, pass: &'a Pass) -> Attention<'a> {
        let dropout = self.dropout.zip(pass.dropout_keys(Tokens::All)).map(|(site, token_keys)| ScoreDropout {
            rate: site.rate,
            token_keys,
            site: site.key,
            first_head: self.first_head,
            kernel_seed: pass.batch.kernel_seed,
        });
        Attention { rows: &pass.batch.rows, window: self.window, dropout }
    }

    fn by_head(&self, matrix: &Tensor) -> Tensor {
        matrix.unflatten(1, [-1, self.head_dim as i64])
    }

    fn heads(&self, fused: &Tensor) -> Heads {
        let [value, key, query] = self.columns.clone().map(|columns| self.by_head(&fused.columns(columns)));
        Heads { query, key, value }
    }

    fn rotate(&self, pass: &Pass, fused: &Tensor, direction: Direction) {
        if let Some(angles) = &pass.batch.angles {
            angles.rotate(pass.kernels, &fused.columns(self.columns[1].start..self.columns[2].end), direction);
        }
    }

    /// Replaces some columns with a function of a copy of them that has a row for each head.
    fn map_heads(&self, fused: &Tensor, columns: &Range<usize>, change: impl FnOnce(&Tensor) -> Tensor) {
        let place = fused.columns(columns.clone());
        let copy = Tensor::empty([(place.numel() / self.head_dim) as i64, self.head_dim as i64], place.options());
        copy.view_as(&place).assign(&place);
        place.assign(&change(&copy).view_as(&place));
    }

    /// The output projection's input.
    fn mixed(&self, pass: &Pass, saved: &attention::Saved) -> Tensor {
        let mixed = saved.output.flatten(1, 2);
        if self.output_tokens == Tokens::All { mixed } else { mixed.index_select(0, &pass.batch.labelled) }
    }
}

impl Branch for SelfAttention {
    type Saved = Saved;

    fn needs_input(&self) -> bool {
        self.input.is_trained()
    }

    fn forward(&self, pass: &Pass, x: &Tensor) -> (Tensor, Saved) {
        let (fused, input) = self.input.forward(pass, x);
        let mut head_norms = Vec::new();
        for (norm, columns) in &self.head_norms {
            self.map_heads(&fused, columns, |heads| {
                let (normed, saved) = norm.forward(pass, heads, None);
                head_norms.push(saved);
                normed
            });
        }
        self.rotate(pass, &fused, Direction::Forward);
        let attention = self.op(pass).forward(pass.kernels, &self.heads(&fused));
        let (result, output) = self.output.forward(pass, &self.mixed(pass, &attention));
        (result, Saved { input, head_norms, fused, attention, output })
    }

    fn backward(
        &self,
        pass: &Pass,
        x: impl FnOnce() -> Tensor,
        saved: Saved,
        grad: &Tensor,
        needs_input_grad: bool,
    ) -> Option<Tensor> {
        let goes_below = needs_input_grad || self.input.is_trained();
        let mut grad =
            self.output.backward(pass, || self.mixed(pass, &saved.attention), saved.output, grad, goes_below)?;
        if self.output_tokens == Tokens::Labelled {
            grad = pass.spread_labelled(&grad);
        }
        let grad_fused = saved.fused.empty_like();
        self.op(pass).backward(
            pass.kernels,
            &self.heads(&saved.fused),
            &saved.attention,
            &self.by_head(&grad),
            &self.heads(&grad_fused),
        );
        self.rotate(pass, &grad_fused, Direction::Backward);
        for ((norm, columns), saved) in self.head_norms.iter().zip(&saved.head_norms) {
            self.map_heads(&grad_fused, columns, |grad| norm.backward(pass, saved, grad, None));
        }
        self.input.backward(pass, x, saved.input, &grad_fused, needs_input_grad)
    }
}
