//! The spec of one decoder layer.

use super::attention::AttentionSpec;
use super::delta_net::DeltaNetSpec;
use super::mixture::{MixtureSpec, MlpAndMixtureSpec};
use super::mlp::MlpSpec;
use super::primitives::{Declarations, NormSpec, ProjectionSpec};
use crate::model::params::{Init, Placement, Role};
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
    Mixture(Box<MixtureSpec>),
    MlpAndMixture(Box<MlpAndMixtureSpec>),
    LayerInputGate(Box<LayerInputGateSpec>),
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

    /// A layer has at most one.
    pub fn mixture(&self) -> Option<&MixtureSpec> {
        self.sublayers.iter().find_map(|sublayer| match &sublayer.branch {
            BranchSpec::Mixture(mixture) => Some(&**mixture),
            BranchSpec::MlpAndMixture(both) => Some(&both.mixture),
            _ => None,
        })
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
        let in_branch = matches!(&self.branch, BranchSpec::Attention(attention) if attention.dropout > 0.0);
        in_branch || self.dropout.is_some_and(|rate| rate > 0.0)
    }

    pub(super) fn set_dropout(&mut self, rate: f64) {
        if let Some(own) = &mut self.dropout {
            *own = rate;
        }
        if let BranchSpec::Attention(attention) = &mut self.branch {
            attention.dropout = rate;
        }
    }

    fn declare(&self, declarations: &mut Declarations) {
        for norm in [&self.input_norm, &self.output_norm, &self.sum_norm].into_iter().flatten() {
            norm.declare(declarations, Placement::Replicated);
        }
        match &self.branch {
            BranchSpec::Attention(attention) => attention.declare(declarations),
            BranchSpec::DeltaNet(delta_net) => delta_net.declare(declarations),
            BranchSpec::Mlp(mlp) => mlp.declare(declarations),
            BranchSpec::Mixture(mixture) => mixture.declare(declarations),
            BranchSpec::MlpAndMixture(both) => both.declare(declarations),
            BranchSpec::LayerInputGate(gate) => {
                gate.gate.declare(declarations);
                gate.output.declare(declarations);
            }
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

impl From<MixtureSpec> for BranchSpec {
    fn from(spec: MixtureSpec) -> Self {
        Self::Mixture(Box::new(spec))
    }
}

impl From<MlpAndMixtureSpec> for BranchSpec {
    fn from(spec: MlpAndMixtureSpec) -> Self {
        Self::MlpAndMixture(Box::new(spec))
    }
}
