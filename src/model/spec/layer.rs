//! The spec of one decoder layer.

use super::attention::AttentionSpec;
use super::delta_net::DeltaNetSpec;
use super::primitives::{Declarations, NormSpec, ProjectionSpec};
use crate::model::params::{Init, Partition, Placement, Role};
use crate::ops::activation::Activation;

#[derive(Clone, Debug)]
pub struct LayerSpec {
    /// The first is the mixer, which passes information between tokens. The others work on each token alone.
    pub sublayers: Vec<SublayerSpec>,
    /// The name of a stored scalar that multiplies the layer's output.
    pub output_scale: Option<String>,
}

/// A branch with its norms, its dropout and its residual connection. Without the parts that are `None`, it is:
///
/// ```text
/// y = sum_norm(x + branch_scale * dropout(output_norm(branch(input_norm(x)))))
/// ```
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    pub input_norm: Option<NormSpec>,
    pub branch: BranchSpec,
    pub output_norm: Option<NormSpec>,
    /// The dropout rate on the branch's output. `None` in a family that has no such dropout.
    pub dropout: Option<f64>,
    pub branch_scale: f64,
    pub sum_norm: Option<NormSpec>,
    /// Whether `input_norm` reads what the sublayer before it read, so that the two branches run side by side.
    pub is_parallel: bool,
}

/// What a sublayer adds to the residual stream.
#[derive(Clone, Debug)]
pub enum BranchSpec {
    Attention(Box<AttentionSpec>),
    DeltaNet(Box<DeltaNetSpec>),
    Mlp(Box<MlpSpec>),
    LayerInputGate(Box<LayerInputGateSpec>),
}

#[derive(Clone, Debug)]
pub struct MlpSpec {
    /// The activation's input. In a gated MLP this is the gate projection.
    pub input: ProjectionSpec,
    /// In a gated MLP, what multiplies the activation.
    pub up: Option<ProjectionSpec>,
    pub activation: Activation,
    pub output: ProjectionSpec,
}

/// Like a gated MLP, whose activation multiplies this layer's input from the embedding.
#[derive(Clone, Debug)]
pub struct LayerInputGateSpec {
    pub gate: ProjectionSpec,
    pub activation: Activation,
    pub output: ProjectionSpec,
}

impl LayerSpec {
    pub fn new(mixer: SublayerSpec, feed_forward: SublayerSpec) -> Self {
        Self { sublayers: vec![mixer, feed_forward], output_scale: None }
    }

    pub fn mixer(&self) -> &BranchSpec {
        &self.sublayers[0].branch
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let BranchSpec::Attention(attention) = self.mixer() { Some(attention) } else { None }
    }

    pub(super) fn declare(&self, declarations: &mut Declarations) {
        for sublayer in &self.sublayers {
            sublayer.declare(declarations);
        }
        if let Some(name) = &self.output_scale {
            declarations.add(name.clone(), vec![1], Role::Buffer, Placement::Replicated, Init::Constant(1.0));
        }
    }
}

impl SublayerSpec {
    /// `x + branch(x)`, to which a family adds its norms.
    pub fn bare(branch: impl Into<BranchSpec>) -> Self {
        Self {
            input_norm: None,
            branch: branch.into(),
            output_norm: None,
            dropout: None,
            branch_scale: 1.0,
            sum_norm: None,
            is_parallel: false,
        }
    }

    /// `x + branch(norm(x))`.
    pub fn pre_norm(norm: NormSpec, branch: impl Into<BranchSpec>) -> Self {
        Self { input_norm: Some(norm), ..Self::bare(branch) }
    }

    /// The first of its norms. Every sublayer has one, and its dropout masks are drawn from that one's name.
    pub fn first_norm(&self) -> &NormSpec {
        let first = self.input_norm.as_ref().or(self.output_norm.as_ref()).or(self.sum_norm.as_ref());
        first.expect("a sublayer has a norm")
    }

    pub(super) fn has_dropout(&self) -> bool {
        let in_branch = match &self.branch {
            BranchSpec::Attention(attention) => attention.dropout > 0.0,
            BranchSpec::DeltaNet(_) | BranchSpec::Mlp(_) | BranchSpec::LayerInputGate(_) => false,
        };
        in_branch || self.dropout.is_some_and(|rate| rate > 0.0)
    }

    pub(super) fn set_dropout(&mut self, rate: f64) {
        if let Some(own) = &mut self.dropout {
            *own = rate;
        }
        match &mut self.branch {
            BranchSpec::Attention(attention) => attention.dropout = rate,
            BranchSpec::DeltaNet(_) | BranchSpec::Mlp(_) | BranchSpec::LayerInputGate(_) => {}
        }
    }

    fn declare(&self, declarations: &mut Declarations) {
        for norm in [&self.input_norm, &self.output_norm, &self.sum_norm].into_iter().flatten() {
            norm.declare(declarations, Placement::Replicated);
        }
        match &self.branch {
            BranchSpec::Attention(attention) => attention.declare(declarations),
            BranchSpec::DeltaNet(delta_net) => delta_net.declare(declarations),
            BranchSpec::Mlp(mlp) => {
                for projection in mlp.inputs() {
                    projection.declare(declarations);
                }
                mlp.output.declare(declarations);
            }
            BranchSpec::LayerInputGate(gate) => {
                gate.gate.declare(declarations);
                gate.output.declare(declarations);
            }
        }
    }
}

impl MlpSpec {
    /// An MLP with no gate, whose two projections have these module names.
    pub fn plain(
        input: String,
        output: String,
        hidden: usize,
        width: Partition,
        activation: Activation,
        has_biases: bool,
    ) -> Self {
        Self {
            input: ProjectionSpec::column_parallel(input, hidden, width, has_biases),
            up: None,
            activation,
            output: ProjectionSpec::row_parallel(output, width, hidden, has_biases),
        }
    }

    pub fn inputs(&self) -> Vec<&ProjectionSpec> {
        match &self.up {
            Some(up) => vec![&self.input, up],
            None => vec![&self.input],
        }
    }
}

impl From<AttentionSpec> for BranchSpec {
    fn from(spec: AttentionSpec) -> Self {
        Self::Attention(Box::new(spec))
    }
}

impl From<DeltaNetSpec> for BranchSpec {
    fn from(spec: DeltaNetSpec) -> Self {
        Self::DeltaNet(Box::new(spec))
    }
}

impl From<MlpSpec> for BranchSpec {
    fn from(spec: MlpSpec) -> Self {
        Self::Mlp(Box::new(spec))
    }
}

impl From<LayerInputGateSpec> for BranchSpec {
    fn from(spec: LayerInputGateSpec) -> Self {
        Self::LayerInputGate(Box::new(spec))
    }
}
