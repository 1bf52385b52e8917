//! The LoRA adapters of a linear module.
//!
//! ```text
//! low_rank = scale * dropout(x) A^T     [tokens, rank]
//! y       += low_rank B^T               [tokens, outputs]
//! ```

use std::ops::Range;

use tch::Tensor;

use crate::device::TensorExt;
use crate::model::cost::{Memory, Sizing};
use crate::model::params::{Adapter, Builder, LocalId, WeightGradient};
use crate::model::pass::{DropoutSite, PassContext};
use crate::ops::low_rank_dropout::{self, LowRankDropout};
use crate::ops::matmul::Addend;

/// An adapter, with the columns that it adds to in the output of a fused linear module.
pub struct PlacedAdapter<'a> {
    pub adapter: &'a Adapter,
    pub columns: Range<usize>,
}

/// Some tokens' rows of an input or of a gradient, with their keys if dropout is on.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub values: &'a Tensor,
    pub dropout_keys: Option<&'a Tensor>,
}

/// Adapters that see the same input, so that their A factors are one matrix.
pub struct AdapterGroup {
    a: LocalId,
    b_factors: Vec<BFactor>,
    scale: f64,
    dropout: Option<DropoutSite>,
    /// The global index of the input's first column, which dropout masks depend on.
    first_input: usize,
}

struct BFactor {
    id: LocalId,
    /// Its columns of `low_rank`. The parts of a fused module have the same ones.
    low_rank_columns: Range<usize>,
    /// Its columns of the output.
    columns: Range<usize>,
}

impl AdapterGroup {
    /// Groups neighbouring adapters of one scale. Under dropout each A factor has its own mask, and so its own input.
    pub fn group(builder: &mut Builder, adapters: &[PlacedAdapter]) -> Vec<Self> {
        let can_fuse = |first: &Adapter, second: &Adapter| {
            first.a.name == second.a.name
                || (first.scale == second.scale && first.dropout == 0.0 && second.dropout == 0.0)
        };
        let groups = adapters.chunk_by(|first, second| can_fuse(first.adapter, second.adapter));
        groups.map(|group| Self::new(builder, group)).collect()
    }

    fn new(builder: &mut Builder, adapters: &[PlacedAdapter]) -> Self {
        let by_a = || adapters.chunk_by(|first, second| first.adapter.a.name == second.adapter.a.name);
        let a = builder.fused(&Vec::from_iter(by_a().map(|parts| &parts[0].adapter.a.name)));
        let mut b_factors = Vec::new();
        let mut low_rank_columns = 0..0;
        for parts in by_a() {
            low_rank_columns = low_rank_columns.end..low_rank_columns.end + parts[0].adapter.rank();
            for PlacedAdapter { adapter, columns } in parts {
                let id = builder.local(&adapter.b.name);
                b_factors.push(BFactor { id, low_rank_columns: low_rank_columns.clone(), columns: columns.clone() });
            }
        }
        let first = adapters[0].adapter;
        Self {
            a,
            b_factors,
            scale: first.scale,
            dropout: DropoutSite::new(first.dropout, &first.a.name),
            first_input: builder.shard(&first.a.name).slice.columns.start,
        }
    }

    /// The sum of the A factors' ranks.
    pub fn rank(&self) -> usize {
        self.b_factors.last().map_or(0, |last| last.low_rank_columns.end)
    }

    /// The elements of all the factors, for an input of this width.
    pub fn elements(&self, inputs: usize) -> usize {
        self.rank() * inputs + self.b_factors.iter().map(|b| b.low_rank_columns.len() * b.columns.len()).sum::<usize>()
    }

    pub fn has_dropout(&self) -> bool {
        self.dropout.is_some()
    }

    /// What dropout adds to the memory of a module whose input is `[rows, inputs]`. A's gradient is computed at once,
    /// and so does not keep the input alive.
    pub fn dropout_memory(&self, sizing: &Sizing, rows: usize, inputs: usize) -> Memory {
        if !self.has_dropout() {
            return Memory::default();
        }
        let is_fused = sizing.on_gpu && !sizing.uses_references && low_rank_dropout::is_fused_on_gpu(self.rank());
        let terms = if is_fused { low_rank_dropout::fused_grad_a_terms(rows) } else { 1 };
        let grad_a = sizing.fp32_bytes(terms * self.rank(), inputs);
        // The input's gradient is masked earlier than the input, which takes two such copies and no scratch.
        let masked_input = if is_fused { 0 } else { sizing.bytes(rows, inputs) };
        Memory { saved: 0, deferred: grad_a, transient: masked_input + grad_a }
    }

    /// `None` where nothing is dropped, as in evaluation.
    fn with_dropout<'a>(&self, pass: &'a PassContext, token_keys: Option<&'a Tensor>) -> Option<LowRankDropout<'a>> {
        Some(LowRankDropout { dropout: self.dropout?.op(token_keys?, self.first_input), a: pass.weight(self.a) })
    }

    pub fn low_rank(&self, pass: &PassContext, input: Chunk) -> Tensor {
        let unscaled = match self.with_dropout(pass, input.dropout_keys) {
            Some(op) => op.forward(pass.kernels, input.values),
            None => pass.matmul(input.values, &pass.weight(self.a).tr()),
        };
        unscaled * self.scale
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
        let by_a = self.b_factors.chunk_by(|first, second| first.low_rank_columns == second.low_rank_columns);
        let sums = by_a.map(|parts| parts[1..].iter().fold(through(&parts[0]), |sum, part| sum + through(part)));
        Tensor::cat(&Vec::from_iter(sums), 1) * self.scale
    }

    /// Without dropout, the adapters' term of the input's gradient, for the base's matrix product to add as it goes.
    pub fn grad_input_term(&self, pass: &PassContext, grad_low_rank: &Tensor) -> Addend {
        let a = pass.weight(self.a);
        Addend { columns: 0..a.column_count(), a: grad_low_rank.shallow_clone(), b: a.shallow_clone() }
    }

    /// With dropout, that term must be masked before it is added.
    pub fn add_masked_grad_input(
        &self,
        pass: &PassContext,
        keys: Option<&Tensor>,
        grad_low_rank: &Tensor,
        to: &Tensor,
    ) {
        match self.with_dropout(pass, keys) {
            Some(op) => op.add_grad_input(pass.kernels, grad_low_rank, to),
            None => to.accumulate(&pass.matmul(grad_low_rank, pass.weight(self.a))),
        }
    }

    pub fn add_gradients(
        &self,
        pass: &PassContext,
        input: Chunk,
        low_rank: &Tensor,
        grad: &Tensor,
        grad_low_rank: &Tensor,
    ) {
        match self.with_dropout(pass, input.dropout_keys) {
            Some(op) => pass.add_gradient(self.a, || {
                WeightGradient::RowSum(op.grad_a_terms(pass.kernels, input.values, grad_low_rank))
            }),
            None => pass.add_matrix_gradient(self.a, grad_low_rank, input.values),
        }
        for b in &self.b_factors {
            pass.add_matrix_gradient(
                b.id,
                &grad.columns(b.columns.clone()),
                &low_rank.columns(b.low_rank_columns.clone()),
            );
        }
    }
}
