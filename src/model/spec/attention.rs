//! The spec of an attention branch.

use super::primitives::{Declarations, NormSpec, ProjectionSpec};
use crate::model::params::{Heads, Init, Partition, Placement, Role};

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub module: String,
    pub heads: Heads,
    pub query: ProjectionSpec,
    /// It comes before RoPE. This and the other norms are as wide as one head, or as all the heads together.
    pub query_norm: Option<NormSpec>,
    pub keys_and_values: KeysAndValues,
    /// The sigmoid of this multiplies the attention's result.
    pub gate: Option<ProjectionSpec>,
    /// The name of a vector with a sink for each query head: a score that takes part in the softmax, and has no value.
    pub sinks: Option<String>,
    pub output: ProjectionSpec,
    /// What the scores are multiplied by.
    pub scale: f64,
    /// An index into the model's `ropes`, in a layer that has rotary embeddings.
    pub rope: Option<usize>,
    /// How many keys a query sees, its own included, in a sliding-window layer.
    pub window: Option<usize>,
    /// The dropout rate on the attention probabilities.
    pub dropout: f64,
}

#[derive(Clone, Debug)]
pub enum KeysAndValues {
    Own(Box<OwnKeys>),
    /// Those of the earlier layer with this index, after its norms and RoPE.
    OfLayer(usize),
}

#[derive(Clone, Debug)]
pub struct OwnKeys {
    pub key: ProjectionSpec,
    /// `None` where the key projection's output serves as the values too.
    pub value: Option<ProjectionSpec>,
    pub key_norm: Option<NormSpec>,
    pub value_norm: Option<NormSpec>,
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
            query_norm: None,
            keys_and_values: KeysAndValues::Own(Box::new(OwnKeys {
                key: input("k_proj", Partition::KvHeads(heads)),
                value: Some(input("v_proj", Partition::KvHeads(heads))),
                key_norm: None,
                value_norm: None,
            })),
            gate: None,
            sinks: None,
            output: ProjectionSpec::row_parallel(output_module, Partition::QueryHeads(heads), hidden, has_biases),
            scale: (heads.dim as f64).powf(-0.5),
            rope: None,
            window: None,
            dropout: 0.0,
            module,
        }
    }

    /// Panics if the layer takes another's keys and values.
    pub fn own_keys(&mut self) -> &mut OwnKeys {
        let KeysAndValues::Own(own) = &mut self.keys_and_values else { panic!("{} has no keys", self.module) };
        own
    }

    /// Makes the query, key and value projections parts of the one module `name`, in this many `groups`. See
    /// [`super::fuse`].
    pub fn fuse_inputs(&mut self, name: &str, groups: usize) {
        let KeysAndValues::Own(own) = &mut self.keys_and_values else { panic!("{} has no keys", self.module) };
        let value = own.value.as_mut().expect("a fused projection has values");
        super::fuse(&format!("{}.{name}", self.module), [&mut self.query, &mut own.key, value], groups);
    }

    /// Notes that the files store each of the four projections as `[inputs, outputs]`.
    pub fn store_transposed(&mut self) {
        self.query.is_transposed = true;
        self.output.is_transposed = true;
        let own = self.own_keys();
        own.key.is_transposed = true;
        if let Some(value) = &mut own.value {
            value.is_transposed = true;
        }
    }

    /// The layer whose keys and values this one takes, if it has none of its own.
    pub fn kv_source_layer(&self) -> Option<usize> {
        match self.keys_and_values {
            KeysAndValues::Own(_) => None,
            KeysAndValues::OfLayer(layer) => Some(layer),
        }
    }

    pub(super) fn declare(&self, declarations: &mut Declarations) {
        self.query.declare(declarations);
        if let Some(gate) = &self.gate {
            gate.declare(declarations);
        }
        self.declare_norm(declarations, self.query_norm.as_ref(), &self.query);
        if let KeysAndValues::Own(own) = &self.keys_and_values {
            own.key.declare(declarations);
            if let Some(value) = &own.value {
                value.declare(declarations);
            }
            self.declare_norm(declarations, own.key_norm.as_ref(), &own.key);
            self.declare_norm(declarations, own.value_norm.as_ref(), &own.key);
        }
        if let Some(name) = &self.sinks {
            let placement = Placement::ShardedOutputs(Partition::QueryHeads(Heads { dim: 1, ..self.heads }));
            let init = Init::Normal { std: declarations.init_std };
            declarations.add(name.clone(), vec![self.heads.query], Role::Bias, placement, init);
        }
        self.output.declare(declarations);
    }

    /// A norm of all the heads together is split as the `projection`'s outputs are.
    fn declare_norm(&self, declarations: &mut Declarations, norm: Option<&NormSpec>, projection: &ProjectionSpec) {
        if let Some(norm) = norm {
            let is_for_each_head = norm.width == self.heads.dim;
            let placement = if is_for_each_head { Placement::ReplicatedPartialGrad } else { projection.placement };
            norm.declare(declarations, placement);
        }
    }
}
