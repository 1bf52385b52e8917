//! The specs of the model's two ends: the embedding and the head.

use super::primitives::{Declarations, NormSpec, ProjectionSpec};
use crate::model::params::{Partition, Placement, Role, Unit};

#[derive(Clone, Debug)]
pub struct EmbeddingSpec {
    pub module: String,
    pub vocab_size: usize,
    /// The width of a token's embedding. Where it is not the hidden size, projections lead in and out.
    pub width: usize,
    /// As in transformers, looking this token up adds nothing to the embedding's gradient.
    pub padding_token: Option<usize>,
    pub projection: Option<ProjectionSpec>,
    pub positions: Option<LearnedPositions>,
}

#[derive(Clone, Debug)]
pub struct LearnedPositions {
    pub module: String,
    pub rows: usize,
    /// The row of position 0.
    pub offset: usize,
}

#[derive(Clone, Debug)]
pub struct HeadSpec {
    pub norm: Option<NormSpec>,
    pub projection: Option<ProjectionSpec>,
    pub module: String,
    /// Whether the head uses the token embedding's weight, and has none of its own.
    pub is_tied: bool,
}

impl EmbeddingSpec {
    /// Declares a matrix with a row for each token. Tensor ranks divide the vocabulary.
    fn declare_table(&self, declarations: &mut Declarations, module: &str) {
        let placement = Placement::ShardedOutputs(Partition::Even(self.vocab_size));
        declarations.matrix(module, self.vocab_size, self.width, Role::Embedding, placement);
    }

    pub(super) fn declare(&self, declarations: &mut Declarations, hidden: usize) {
        declarations.unit = Unit::Embedding;
        self.declare_table(declarations, &self.module);
        declarations.unit = Unit::Input;
        if let Some(projection) = &self.projection {
            projection.declare(declarations);
        }
        if let Some(positions) = &self.positions {
            declarations.matrix(&positions.module, positions.rows, hidden, Role::Embedding, Placement::Replicated);
        }
    }
}

impl HeadSpec {
    pub(super) fn declare(&self, declarations: &mut Declarations, embedding: &EmbeddingSpec) {
        declarations.unit = Unit::Output;
        if let Some(norm) = &self.norm {
            norm.declare(declarations, Placement::Replicated);
        }
        if let Some(projection) = &self.projection {
            projection.declare(declarations);
        }
        if !self.is_tied {
            embedding.declare_table(declarations, &self.module);
        }
    }
}
