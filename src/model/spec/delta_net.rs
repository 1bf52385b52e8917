//! The spec of a gated delta-rule branch, under the names that Qwen3.5 gives its parts.

use super::primitives::{Declarations, NormSpec, ProjectionSpec, fuse};
use crate::model::params::{FileLayout, FileView, Heads, Init, Partition, Placement, Role, weight_name};
use crate::ops::delta_rule::Shape;

#[derive(Clone, Debug)]
pub struct DeltaNetSpec {
    pub module: String,
    pub shape: Shape,
    /// The length of the convolution's window.
    pub taps: usize,
    pub query: ProjectionSpec,
    pub key: ProjectionSpec,
    pub value: ProjectionSpec,
    /// The SiLU of this multiplies the normalised result.
    pub gate: ProjectionSpec,
    /// These two have one output for each value head.
    pub beta: ProjectionSpec,
    pub time_step: ProjectionSpec,
    /// The norm of each value head's result.
    pub norm: NormSpec,
    pub output: ProjectionSpec,
}

impl DeltaNetSpec {
    pub fn new(module: String, hidden: usize, shape: Shape, taps: usize, norm: NormSpec) -> Self {
        let heads = |dim: usize| Self::heads(shape, dim);
        let keys = Partition::KvHeads(heads(shape.key_dim));
        let values = Partition::QueryHeads(heads(shape.value_dim));
        let scalars = Partition::QueryHeads(heads(1));
        let input =
            |name: &str, outputs| ProjectionSpec::column_parallel(format!("{module}.{name}"), hidden, outputs, false);
        let mut query = input("in_proj_q", keys);
        let mut key = input("in_proj_k", keys);
        let mut value = input("in_proj_v", values);
        fuse(&format!("{module}.in_proj_qkv"), [&mut query, &mut key, &mut value], 1);
        Self {
            shape,
            taps,
            query,
            key,
            value,
            gate: input("in_proj_z", values),
            beta: input("in_proj_b", scalars),
            time_step: input("in_proj_a", scalars),
            norm,
            output: ProjectionSpec::row_parallel(format!("{module}.out_proj"), values, hidden, false),
            module,
        }
    }

    /// Value heads share key heads as attention's query heads share KV heads, so ranks divide them alike.
    pub(super) fn heads(shape: Shape, dim: usize) -> Heads {
        Heads { query: shape.value_heads, kv: shape.key_heads, dim }
    }

    /// The parts of the convolution's weight for the queries, the keys and the values.
    pub fn convolution_names(&self) -> [String; 3] {
        ["q", "k", "v"].map(|part| weight_name(&format!("{}.conv1d_{part}", self.module)))
    }

    /// The logarithm of each head's rate of decay.
    pub fn log_rate_name(&self) -> String {
        format!("{}.A_log", self.module)
    }

    pub fn time_step_bias_name(&self) -> String {
        format!("{}.dt_bias", self.module)
    }

    pub(super) fn declare(&self, declarations: &mut Declarations) {
        for projection in [&self.query, &self.key, &self.value, &self.gate, &self.beta, &self.time_step] {
            projection.declare(declarations);
        }
        for (name, projection) in self.convolution_names().into_iter().zip([&self.query, &self.key, &self.value]) {
            let init = Init::Normal { std: declarations.init_std };
            let shape = vec![projection.outputs, self.taps];
            declarations.add(name, shape, Role::Convolution, projection.placement, init).file = FileView {
                tensor: weight_name(&format!("{}.conv1d", self.module)),
                layout: FileLayout::Depthwise,
                ..projection.weight_view()
            };
        }
        let heads = vec![self.shape.value_heads];
        let placement = self.time_step.placement;
        let log_rate = Init::LogOfUniform { min: 0.01, max: 16.0 };
        declarations.add(self.log_rate_name(), heads.clone(), Role::Bias, placement, log_rate);
        declarations.add(self.time_step_bias_name(), heads, Role::Bias, placement, Init::Constant(1.0));
        self.norm.declare(declarations, Placement::ReplicatedPartialGrad);
        self.output.declare(declarations);
    }
}
