//! The spec of one decoder layer.

use super::primitives::{Declarations, NormSpec, ProjectionSpec};
use crate::model::params::{Heads, Partition, Placement};
use crate::ops::activation::Activation;

#[derive(Clone, Debug)]
pub struct LayerSpec {
    /// The sublayer that mixes information between tokens.
    pub mixer: SublayerSpec,
    /// The sublayer that works on each token alone.
    pub feed_forward: SublayerSpec,
}

/// A branch with its norm, its dropout and its residual connection.
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    pub norm: NormSpec,
    pub norm_place: NormPlace,
    pub branch: BranchSpec,
    /// The dropout rate on the branch's output. `None` in a family that has no such dropout.
    pub dropout: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormPlace {
    /// `x + branch(norm(x))`.
    Pre,
    /// `norm(x + branch(x))`.
    Post,
}

/// What a sublayer adds to the residual stream.
#[derive(Clone, Debug)]
pub enum BranchSpec {
    Attention(Box<AttentionSpec>),
    Mlp(MlpSpec),
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub module: String,
    pub heads: Heads,
    pub query: ProjectionSpec,
    pub key: ProjectionSpec,
    pub value: ProjectionSpec,
    pub output: ProjectionSpec,
    pub qk_norms: Option<QkNorms>,
    /// An index into the model's `ropes`, in a layer that has rotary embeddings.
    pub rope: Option<usize>,
    /// How many keys a query sees, its own included, in a sliding-window layer.
    pub window: Option<usize>,
    /// The dropout rate on the attention probabilities.
    pub dropout: f64,
}

/// The norms of each query head and each key head, which come before RoPE.
#[derive(Clone, Debug)]
pub struct QkNorms {
    pub query: NormSpec,
    pub key: NormSpec,
}

#[derive(Clone, Debug)]
pub struct MlpSpec {
    /// One projection for each of the activation's inputs: the gate and the up projection, or just one.
    pub inputs: Vec<ProjectionSpec>,
    pub activation: Activation,
    pub output: ProjectionSpec,
}

impl LayerSpec {
    pub fn sublayers(&self) -> impl Iterator<Item = &SublayerSpec> {
        [&self.mixer, &self.feed_forward].into_iter()
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer.branch {
            BranchSpec::Attention(attention) => Some(attention),
            BranchSpec::Mlp(_) => None,
        }
    }
}

impl SublayerSpec {
    pub(super) fn has_dropout(&self) -> bool {
        let in_branch = match &self.branch {
            BranchSpec::Attention(attention) => attention.dropout > 0.0,
            BranchSpec::Mlp(_) => false,
        };
        in_branch || self.dropout.is_some_and(|rate| rate > 0.0)
    }

    pub(super) fn set_dropout(&mut self, rate: f64) {
        if let Some(own) = &mut self.dropout {
            *own = rate;
        }
        match &mut self.branch {
            BranchSpec::Attention(attention) => attention.dropout = rate,
            BranchSpec::Mlp(_) => {}
        }
    }

    pub(super) fn declare(&self, declarations: &mut Declarations) {
        self.norm.declare(declarations, Placement::Replicated);
        match &self.branch {
            BranchSpec::Attention(attention) => attention.declare(declarations),
            BranchSpec::Mlp(mlp) => mlp.declare(declarations),
        }
    }
}

impl AttentionSpec {
    /// Full causal attention with no positions, norms or dropout. A family then sets the fields in which it differs.
    ///
    /// The projections are `q_proj`, `k_proj`, `v_proj` and `output_name`, inside `module`.
    pub fn new(module: String, output_name: &str, hidden: usize, heads: Heads, has_biases: bool) -> Self {
        let input = |name: &str, outputs: Partition| {
            ProjectionSpec::column_parallel(format!("{module}.{name}"), hidden, outputs, has_biases)
        };
        let output_module = format!("{module}.{output_name}");
        Self {
            heads,
            query: input("q_proj", Partition::QueryHeads(heads)),
            key: input("k_proj", Partition::KvHeads(heads)),
            value: input("v_proj", Partition::KvHeads(heads)),
            output: ProjectionSpec::row_parallel(output_module, Partition::QueryHeads(heads), hidden, has_biases),
            qk_norms: None,
            rope: None,
            window: None,
            dropout: 0.0,
            module,
        }
    }

    fn declare(&self, declarations: &mut Declarations) {
        for projection in [&self.query, &self.key, &self.value] {
            projection.declare(declarations);
        }
        if let Some(norms) = &self.qk_norms {
            norms.query.declare(declarations, Placement::ReplicatedPartialGrad);
            norms.key.declare(declarations, Placement::ReplicatedPartialGrad);
        }
        self.output.declare(declarations);
    }
}

impl MlpSpec {
    fn declare(&self, declarations: &mut Declarations) {
        for projection in &self.inputs {
            projection.declare(declarations);
        }
        self.output.declare(declarations);
    }
}
