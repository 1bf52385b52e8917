//! The LoRA adapters of a linear module.
//!
//! ```text
//! low_rank = scale * dropout(x) A^T     [tokens, rank]
//! y       += low_rank B^T               [tokens, outputs]
//! ```

use std::ops::Range;

use tch::Tensor;

use crate::device::TensorExt;
use crate::model::batch::Tokens;
use crate::model::params::{Adapter, Builder, LocalId};
use crate::model::pass::{DropoutSite, PassContext};
use crate::ops::matmul::Addend;

/// An adapter, with the columns that it adds to in the output of a fused linear module.
pub struct PlacedAdapter<'a> {
    pub adapter: &'a Adapter,
    pub columns: Range<usize>,
}

/// Adapters that see the same input, so that their A factors are one matrix.
pub struct AdapterGroup {
    a: LocalId,
    b_factors: Vec<BFactor>,
    scale: f64,
    dropout: Option<DropoutSite>,
    tokens: Tokens,
    /// The global index of the input's first column, which dropout masks depend on.
    first_input: usize,
}

struct BFactor {
    id: LocalId,
    /// Its columns of `low_rank`.
    low_rank_columns: Range<usize>,
    /// Its columns of the output.
    columns: Range<usize>,
}

impl AdapterGroup {
    /// Groups neighbouring adapters of one scale. Under dropout each has its own mask, and so its own input.
    pub fn group(builder: &mut Builder, adapters: &[PlacedAdapter], tokens: Tokens) -> Vec<Self> {
        let can_fuse = |first: &Adapter, second: &Adapter| {
            first.scale == second.scale && first.dropout == 0.0 && second.dropout == 0.0
        };
        let groups = adapters.chunk_by(|first, second| can_fuse(first.adapter, second.adapter));
        groups.map(|group| Self::new(builder, group, tokens)).collect()
    }

    fn new(builder: &mut Builder, adapters: &[PlacedAdapter], tokens: Tokens) -> Self {
        let a = builder.fused(&Vec::from_iter(adapters.iter().map(|placed| &placed.adapter.a.name)));
        let mut b_factors = Vec::new();
        let mut first_column = 0;
        for PlacedAdapter { adapter, columns } in adapters {
            let low_rank_columns = first_column..first_column + adapter.rank();
            first_column = low_rank_columns.end;
            b_factors.push(BFactor { id: builder.local(&adapter.b.name), low_rank_columns, columns: columns.clone() });
        }
        let first = adapters[0].adapter;
        Self {
            a,
            b_factors,
            scale: first.scale,
            dropout: DropoutSite::new(first.dropout, &first.a.name),
            tokens,
            first_input: builder.shard(&first.a.name).slice.columns.start,
        }
    }

    /// The sum of the adapters' ranks.
    pub fn rank(&self) -> usize {
        self.b_factors.iter().map(|b| b.low_rank_columns.len()).sum()
    }

    /// The elements of all the factors, for an input of this width.
    pub fn elements(&self, inputs: usize) -> usize {
        self.b_factors.iter().map(|b| b.low_rank_columns.len() * (inputs + b.columns.len())).sum()
    }

    pub fn has_dropout(&self) -> bool {
        self.dropout.is_some()
    }

    fn apply_dropout(&self, pass: &PassContext, x: &Tensor) -> Tensor {
        pass.dropout(self.dropout, x, self.tokens, self.first_input)
    }

    pub fn low_rank(&self, pass: &PassContext, input: &Tensor) -> Tensor {
        pass.matmul(&self.apply_dropout(pass, input), &pass.weight(self.a).tr()) * self.scale
    }

    /// Each `low_rank B^T`, for the base's matrix product to add as it goes.
    pub fn output_terms(&self, pass: &PassContext, low_rank: &Tensor) -> impl Iterator<Item = Addend> {
        self.b_factors.iter().map(|b| Addend {
            columns: b.columns.clone(),
            a: low_rank.columns(b.low_rank_columns.clone()),
            b: pass.weight(b.id).tr(),
        })
    }

    /// The gradient of `dropout(x) A^T`, from that of the output.
    pub fn grad_low_rank(&self, pass: &PassContext, grad: &Tensor) -> Tensor {
        let through = |b: &BFactor| pass.matmul(&grad.columns(b.columns.clone()), pass.weight(b.id));
        Tensor::cat(&Vec::from_iter(self.b_factors.iter().map(through)), 1) * self.scale
    }

    /// Without dropout, the adapters' term of the input's gradient, for the base's matrix product to add as it goes.
    pub fn grad_input_term(&self, pass: &PassContext, grad_low_rank: &Tensor) -> Addend {
        let a = pass.weight(self.a);
        Addend { columns: 0..a.column_count(), a: grad_low_rank.shallow_clone(), b: a.shallow_clone() }
    }

    /// With dropout, that term must be masked before it is added.
    pub fn masked_grad_input(&self, pass: &PassContext, grad_low_rank: &Tensor) -> Tensor {
        self.apply_dropout(pass, &pass.matmul(grad_low_rank, pass.weight(self.a)))
    }

    pub fn add_gradients(
        &self,
        pass: &PassContext,
        input: &Tensor,
        low_rank: &Tensor,
        grad: &Tensor,
        grad_low_rank: &Tensor,
    ) {
        pass.add_matrix_gradient(self.a, grad_low_rank, &self.apply_dropout(pass, input));
        for b in &self.b_factors {
            pass.add_matrix_gradient(
                b.id,
                &grad.columns(b.columns.clone()),
                &low_rank.columns(b.low_rank_columns.clone()),
            );
        }
    }
}
