//! From token ids to the residual stream.
//!
//! Each tensor rank holds a range of the vocabulary. It looks up the tokens in that range, leaves the others zero, and
//! the ranks sum their results.

use std::ops::Range;

use tch::Tensor;

use super::linear::{Linear, LinearSaved};
use crate::data::Cost;
use crate::device::{TensorExt, upload_indices, zeros};
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::hidden::HiddenStates;
use crate::model::params::{Builder, LocalId, Unit, WeightGradient, weight_name};
use crate::model::pass::PassContext;
use crate::model::spec::ModelSpec;

pub struct Embedding {
    /// False where none of its parameters is trained.
    pub has_backward: bool,
    table: LocalId,
    /// The token ids whose rows this rank holds.
    vocabulary: Range<usize>,
    width: usize,
    hidden: usize,
    padding_token: Option<usize>,
    projection: Option<Linear>,
    positions: Option<PositionTable>,
}

struct PositionTable {
    id: LocalId,
    /// The row of position 0.
    offset: usize,
}

pub struct EmbeddingSaved {
    projection: Option<ProjectionSaved>,
}

struct ProjectionSaved {
    input: Tensor,
    linear: LinearSaved,
}

/// The tokens of a micro-batch whose ids this rank holds, and their rows of its table.
struct Lookup {
    tokens: Tensor,
    rows: Tensor,
}

impl PositionTable {
    fn rows(&self, pass: &PassContext) -> Tensor {
        pass.batch.positions.rows(pass.batch.tokens(Tokens::All).local.clone()) + self.offset as i64
    }
}

impl Embedding {
    pub const UNITS: &[Unit] = &[Unit::Embedding, Unit::Input];
    /// The backward pass does not read the token embedding, so ZeRO 3 need not gather it.
    pub const UNITS_READ_BY_BACKWARD: &[Unit] = &[Unit::Input];

    pub fn new(builder: &mut Builder, model: &ModelSpec) -> Self {
        let spec = &model.embedding;
        let name = weight_name(&spec.module);
        let table = builder.local(&name);
        let projection = spec.projection.as_ref().map(|projection| Linear::new(builder, &[projection], Tokens::All));
        let positions = spec.positions.as_ref().map(|positions| PositionTable {
            id: builder.local(&weight_name(&positions.module)),
            offset: positions.offset,
        });
        Self {
            has_backward: builder.has_trained_below(),
            table,
            vocabulary: builder.shard(&name).slice.rows,
            width: spec.width,
            hidden: model.hidden,
            padding_token: spec.padding_token,
            projection,
            positions,
        }
    }

    fn lookup(&self, pass: &PassContext, skipped_id: Option<usize>) -> Lookup {
        let ids = pass.batch.host.tokens.iter().map(|&id| id as usize).enumerate();
        let held = ids.filter(|&(_, id)| self.vocabulary.contains(&id) && Some(id) != skipped_id);
        let (tokens, rows): (Vec<_>, Vec<_>) = held.map(|(token, id)| (token, id - self.vocabulary.start)).unzip();
        Lookup { tokens: upload_indices(tokens, pass.batch.device), rows: upload_indices(rows, pass.batch.device) }
    }

    pub fn forward(&self, pass: &PassContext) -> (HiddenStates, EmbeddingSaved) {
        let table = pass.weight(self.table);
        let Lookup { tokens, rows } = self.lookup(pass, None);
        let partial = zeros([pass.batch.host.tokens.len(), self.width], table.options()).index_copy_(
            0,
            &tokens,
            &table.index_select(0, &rows),
        );
        let wait_for_sum = pass.tensor_parallel.reduce(partial);
        let mut x = wait_for_sum();
        let mut saved = EmbeddingSaved { projection: None };
        if let Some(projection) = &self.projection {
            let (projected, linear) = projection.forward(pass, &x);
            saved.projection = Some(ProjectionSaved { input: x, linear });
            x = projected;
        }
        if let Some(positions) = &self.positions {
            x += pass.weight(positions.id).index_select(0, &positions.rows(pass));
        }
        (HiddenStates::new(x), saved)
    }

    pub fn backward(&self, pass: &PassContext, saved: EmbeddingSaved, grad: HiddenStates) {
        let mut grad = grad.residual;
        if let Some(positions) = &self.positions {
            let scatter = || WeightGradient::Scatter { rows: positions.rows(pass), values: grad.shallow_clone() };
            pass.add_gradient(positions.id, scatter);
        }
        if let (Some(projection), Some(ProjectionSaved { input, linear })) = (&self.projection, saved.projection) {
            let Some(grad_input) = projection.backward(pass, || input, linear, &grad) else { return };
            grad = grad_input;
        }
        pass.add_gradient(self.table, || {
            let Lookup { tokens, rows } = self.lookup(pass, self.padding_token);
            WeightGradient::Scatter { rows, values: pass.gather(&grad, Tokens::All).index_select(0, &tokens) }
        });
    }

    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let local_tokens = sizing.local_count(Tokens::All);
        let embedded = sizing.bytes(sizing.tokens, self.width);
        let mut memory = Memory {
            saved: 0,
            deferred: if self.table.is_trained { embedded } else { 0 },
            transient: 2 * embedded
                + sizing.copy_bytes(sizing.tokens, self.width)
                + sizing.collective_bytes(Tokens::All, self.width),
        };
        if let Some(projection) = &self.projection {
            let input = sizing.bytes(local_tokens, self.width);
            let output = sizing.bytes(local_tokens, self.hidden);
            memory = memory.followed_by(projection.memory(sizing)).plus_saved(input).plus_transient(output);
        }
        // The positions' deferred gradient keeps the output's gradient alive. A projection has counted that already.
        if self.projection.is_none() && self.positions.as_ref().is_some_and(|positions| positions.id.is_trained) {
            memory.deferred += sizing.bytes(local_tokens, self.hidden);
        }
        memory
    }

    pub fn work(&self) -> Work {
        let lookup = Work { forward_all_reduce: Cost::each_token(self.width), ..Work::default() };
        lookup + self.projection.as_ref().map_or_else(Work::default, Linear::work)
    }
}
