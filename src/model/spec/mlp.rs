//! The spec of an MLP.

use super::primitives::{Declarations, ProjectionSpec};
use crate::model::params::Partition;
use crate::ops::activation::Activation;

#[derive(Clone, Debug)]
pub struct MlpSpec {
    /// The activation's input. In a gated MLP this is the gate projection.
    pub input: ProjectionSpec,
    /// In a gated MLP, what multiplies the activation.
    pub up: Option<ProjectionSpec>,
    pub activation: Activation,
    pub output: ProjectionSpec,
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

    pub(super) fn declare(&self, declarations: &mut Declarations) {
        for projection in self.inputs() {
            projection.declare(declarations);
        }
        self.output.declare(declarations);
    }
}
