//! From token ids to the residual stream.

use std::ops::Range;

use tch::Tensor;

use super::architecture::Positions;
use super::linear::{self, Linear, Module, Split};
use super::parameters::{Block, Builder, Contribution, Sharing, SlotId};
use super::pass::{Pass, Tokens};
use crate::device::{TensorExt, upload_indices, zeros};

pub struct Embedding {
    table: SlotId,
    vocabulary: Range<usize>,
    padding_token: Option<usize>,
    projection: Option<Linear>,
    /// The table of learned positions, and its row for position 0.
    positions: Option<(SlotId, usize)>,
}

/// The projection's input, and what it saved.
pub struct Saved(Option<(Tensor, linear::Saved)>);

/// This rank's rows of the token table, or of the head.
pub fn declare_table(builder: &mut Builder, name: String) -> SlotId {
    let model = builder.architecture;
    let module = Module::outputs(
        name,
        [model.vocab_size, model.embedding_width],
        builder.share.vocabulary.clone(),
        Sharing::Nobody,
    );
    builder.base(vec![module.weight(builder.matrix_fill())])
}

impl Embedding {
    pub fn new(builder: &mut Builder) -> Self {
        let model = builder.architecture;
        builder.block = Block::TokenTable;
        let table = declare_table(builder, model.token_table());
        builder.block = Block::Input;
        let projection = Module::whole(model.module("project_in"), [model.hidden, model.embedding_width]);
        let projection =
            model.is_projected().then(|| Linear::new(builder, &[projection], Split::None, false, Tokens::All));
        let positions = match model.positions {
            Positions::Learned { offset } => {
                let module =
                    Module::whole(model.module("embed_positions"), [model.max_positions + offset, model.hidden]);
                Some((builder.base(vec![module.weight(builder.matrix_fill())]), offset))
            }
            Positions::Rotary(_) => None,
        };
        Self {
            table,
            vocabulary: builder.share.vocabulary.clone(),
            padding_token: model.padding_token,
            projection,
            positions,
        }
    }

    /// The tokens whose ids this rank holds, other than `skipped`, and their rows of its table.
    fn held(&self, pass: &Pass, skipped: Option<usize>) -> (Tensor, Tensor) {
        let ids = pass.batch.host.tokens.iter().map(|&id| id as usize).enumerate();
        let held = ids.filter(|&(_, id)| self.vocabulary.contains(&id) && Some(id) != skipped);
        let (tokens, rows): (Vec<_>, Vec<_>) = held.map(|(token, id)| (token, id - self.vocabulary.start)).unzip();
        (upload_indices(tokens, pass.batch.device), upload_indices(rows, pass.batch.device))
    }

    fn position_rows(pass: &Pass, offset: usize) -> Tensor {
        pass.batch.positions.rows(pass.batch.tokens(Tokens::All).own.clone()) + offset as i64
    }

    pub fn forward(&self, pass: &Pass) -> (Tensor, Saved) {
        let (table, (tokens, rows)) = (pass.weight(self.table), self.held(pass, None));
        let mut partial = zeros([pass.batch.host.tokens.len(), table.column_count()], table.options());
        let mut x = pass.seams.leave(partial.index_copy_(0, &tokens, &table.index_select(0, &rows)))();
        let saved = Saved(self.projection.as_ref().map(|projection| {
            let (projected, saved) = projection.forward(pass, &x);
            (std::mem::replace(&mut x, projected), saved)
        }));
        if let Some((positions, offset)) = self.positions {
            x += pass.weight(positions).index_select(0, &Self::position_rows(pass, offset));
        }
        (x, saved)
    }

    pub fn backward(&self, pass: &Pass, saved: Saved, grad: &Tensor) {
        if let Some((positions, offset)) = self.positions {
            pass.contribute(positions, || Contribution::Scatter {
                rows: Self::position_rows(pass, offset),
                values: grad.shallow_clone(),
            });
        }
        let grad = match self.projection.as_ref().zip(saved.0) {
            Some((projection, (input, saved))) => projection.backward(pass, || input, saved, grad, self.table.trained),
            None => Some(grad.shallow_clone()),
        };
        if let Some(grad) = grad {
            pass.contribute(self.table, || {
                let (tokens, rows) = self.held(pass, self.padding_token);
                Contribution::Scatter { rows, values: pass.enter(&grad, Tokens::All).index_select(0, &tokens) }
            });
        }
    }
}
