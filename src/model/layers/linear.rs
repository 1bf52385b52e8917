//! One or more projections of the same input, fused into one matrix, with their biases and LoRA adapters.
//!
//! ```text
//! y      = x W^T + bias     x: [tokens, inputs]   W: [outputs, inputs]
//! grad_x = grad_y W
//! grad_W = grad_y^T x
//! ```
//!
//! A column-parallel module gathers `x` and reduces `grad_x`. A row-parallel one reduces `y` and gathers `grad_y`.

use std::ops::Range;

use tch::Tensor;

use super::adapters::{AdapterGroup, PlacedAdapter};
use crate::data::Cost;
use crate::device::TensorExt;
use crate::mesh::relative;
use crate::model::batch::Tokens;
use crate::model::cost::{Memory, Sizing, Work};
use crate::model::params::{Builder, LocalId, Placement, WeightGradient, bias_name, weight_name};
use crate::model::pass::PassContext;
use crate::model::spec::ProjectionSpec;
use crate::model::tensor_parallel::PendingSum;
use crate::ops::matmul::{Addend, fp32_product, product};

#[derive(Clone, Copy, PartialEq)]
enum Parallelism {
    Column,
    Row,
    Replicated,
    /// It has all the tokens, and its caller makes the collectives.
    InsideRegion,
}

pub struct Linear {
    parallelism: Parallelism,
    tokens: Tokens,
    /// The local width of the input.
    pub inputs: usize,
    /// Each projection's columns of the local output.
    pub columns: Vec<Range<usize>>,
    /// There is just one, unless the projections differ in their format or in being trained.
    matrices: Vec<Matrix>,
    adapters: Vec<AdapterGroup>,
    pub needs_input_grad: bool,
    has_fp32_output: bool,
}

/// Neighbouring projections that are stored as one matrix.
struct Matrix {
    weight: LocalId,
    /// `None` also on the ranks that do not add a row-parallel module's bias.
    bias: Option<LocalId>,
    columns: Range<usize>,
}

pub struct LinearSaved {
    /// One for each group of adapters.
    low_ranks: Vec<Tensor>,
}

impl Linear {
    /// The output has the `projections`' columns in the order given.
    pub fn new(builder: &mut Builder, projections: &[&ProjectionSpec], tokens: Tokens) -> Self {
        let needs_input_grad = builder.has_trained_below();
        let table = builder.table;
        let mut columns = Vec::new();
        let mut adapters = Vec::new();
        let mut outputs = 0;
        for projection in projections {
            let weight = weight_name(&projection.module);
            let own = outputs..outputs + builder.shard(&weight).slice.rows.len();
            outputs = own.end;
            if let Some(adapter) = table.adapter_of(&weight) {
                adapters.push(PlacedAdapter { adapter, columns: own.clone() });
            }
            columns.push(own);
        }
        Self {
            parallelism: match projections[0].placement {
                Placement::ShardedOutputs(_) => Parallelism::Column,
                Placement::ShardedInputs(_) => Parallelism::Row,
                _ => Parallelism::Replicated,
            },
            tokens,
            inputs: builder.shard(&weight_name(&projections[0].module)).slice.columns.len(),
            matrices: Matrix::fuse(builder, projections, &columns),
            adapters: AdapterGroup::group(builder, &adapters, tokens),
            columns,
            needs_input_grad,
            has_fp32_output: false,
        }
    }

    /// For a module in a tensor-parallel region that its caller begins and ends. It then neither gathers nor reduces.
    pub fn inside_region(self) -> Self {
        Self { parallelism: Parallelism::InsideRegion, ..self }
    }

    /// The output's gradient is still of the type that the run computes in.
    pub fn with_fp32_output(self) -> Self {
        Self { has_fp32_output: true, ..self }
    }

    /// The local width of the output.
    pub fn outputs(&self) -> usize {
        self.columns.iter().map(Range::len).sum()
    }

    /// Only the gradient of a trained matrix needs the input.
    pub fn backward_needs_input(&self) -> bool {
        self.matrices.iter().any(|matrix| matrix.weight.is_trained) || !self.adapters.is_empty()
    }

    fn gather_if(&self, parallelism: Parallelism, pass: &PassContext, x: &Tensor) -> Tensor {
        if self.parallelism == parallelism { pass.gather(x, self.tokens) } else { x.shallow_clone() }
    }

    fn reduce_if(&self, parallelism: Parallelism, pass: &PassContext, x: Tensor) -> PendingSum {
        if self.parallelism == parallelism { pass.tensor_parallel.reduce(x) } else { Box::new(|| x) }
    }

    pub fn forward(&self, pass: &PassContext, input: &Tensor) -> (Tensor, LinearSaved) {
        let input = self.gather_if(Parallelism::Column, pass, input);
        let low_ranks = Vec::from_iter(self.adapters.iter().map(|group| group.low_rank(pass, &input)));
        let mut parts = Vec::new();
        for Matrix { weight, bias, columns } in &self.matrices {
            let terms =
                self.adapters.iter().zip(&low_ranks).flat_map(|(group, low_rank)| group.output_terms(pass, low_rank));
            let addends: Vec<_> = terms
                .filter(|term| columns.contains(&term.columns.start))
                .map(|term| Addend { columns: relative(&term.columns, columns.start), ..term })
                .collect();
            let bias = bias.map(|bias| pass.weight(bias));
            let multiply = if self.has_fp32_output { fp32_product } else { product };
            parts.push(multiply(pass.kernels, &input, &pass.matrix(*weight, self.inputs).tr(), bias, &addends));
        }
        let output = if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 1) };
        let wait_for_sum = self.reduce_if(Parallelism::Row, pass, output);
        (wait_for_sum(), LinearSaved { low_ranks })
    }

    /// Returns the input's gradient, if anything below is trained. `input` is called only if it is needed.
    pub fn backward(
        &self,
        pass: &PassContext,
        input: impl FnOnce() -> Tensor,
        saved: LinearSaved,
        grad: &Tensor,
    ) -> Option<Tensor> {
        let grad = self.gather_if(Parallelism::Row, pass, grad);
        let input = self.backward_needs_input().then(|| self.gather_if(Parallelism::Column, pass, &input()));
        let grad_low_ranks = Vec::from_iter(self.adapters.iter().map(|group| group.grad_low_rank(pass, &grad)));
        let grad_input = self
            .needs_input_grad
            .then(|| self.reduce_if(Parallelism::Column, pass, self.partial_grad_input(pass, &grad, &grad_low_ranks)));

        // The parameters' gradients are computed while the ranks sum the input's.
        for matrix in &self.matrices {
            let grad = grad.columns(matrix.columns.clone());
            if let Some(input) = &input {
                pass.add_matrix_gradient(matrix.weight, &grad, input);
            }
            if let Some(bias) = matrix.bias {
                pass.add_gradient(bias, || WeightGradient::RowSum(grad));
            }
        }
        if let Some(input) = input {
            for ((group, low_rank), grad_low_rank) in self.adapters.iter().zip(saved.low_ranks).zip(grad_low_ranks) {
                group.add_gradients(pass, &input, &low_rank, &grad, &grad_low_rank);
            }
        }
        grad_input.map(|wait_for_sum| wait_for_sum())
    }

    /// This rank's term of the input's gradient.
    fn partial_grad_input(&self, pass: &PassContext, grad: &Tensor, grad_low_ranks: &[Tensor]) -> Tensor {
        let through = |matrix: &Matrix, addends: &[Addend]| {
            product(
                pass.kernels,
                &grad.columns(matrix.columns.clone()),
                &pass.matrix(matrix.weight, self.inputs),
                None,
                addends,
            )
        };
        let (masked, unmasked): (Vec<_>, Vec<_>) =
            self.adapters.iter().zip(grad_low_ranks).partition(|(group, _)| group.has_dropout());
        let addends = unmasked.into_iter().map(|(group, grad_low_rank)| group.grad_input_term(pass, grad_low_rank));
        let total = through(&self.matrices[0], &Vec::from_iter(addends));
        for matrix in &self.matrices[1..] {
            total.accumulate(&through(matrix, &[]));
        }
        for (group, grad_low_rank) in masked {
            total.accumulate(&group.masked_grad_input(pass, grad_low_rank));
        }
        total
    }

    /// The input, the output and their gradients are the caller's, and count only towards `deferred`.
    pub fn memory(&self, sizing: &Sizing) -> Memory {
        let rows = match self.parallelism {
            Parallelism::Replicated => sizing.local_count(self.tokens),
            Parallelism::Column | Parallelism::Row | Parallelism::InsideRegion => sizing.count(self.tokens),
        };
        let low_ranks = sizing.bytes(rows, self.adapters.iter().map(AdapterGroup::rank).sum());
        let input = sizing.bytes(rows, self.inputs);
        let masked_inputs = self.adapters.iter().filter(|group| group.has_dropout()).count();
        let keeps_plain_input =
            self.matrices.iter().any(|matrix| matrix.weight.is_trained) || masked_inputs < self.adapters.len();
        let keeps_grad = self.backward_needs_input()
            || self.matrices.iter().any(|matrix| matrix.bias.is_some_and(|bias| bias.is_trained));
        let kept_inputs = masked_inputs + usize::from(keeps_plain_input);
        let kept_grad = if keeps_grad { sizing.bytes(rows, self.outputs()) } else { 0 };

        let collectives = match self.parallelism {
            Parallelism::Column => sizing.collective_bytes(self.tokens, self.inputs),
            Parallelism::Row => sizing.collective_bytes(self.tokens, self.outputs()),
            Parallelism::Replicated | Parallelism::InsideRegion => 0,
        };
        // Dropout masks a copy of the input. Its gradient is masked earlier, which takes two such tensors and no scratch.
        let dropout = if masked_inputs > 0 { input } else { 0 };
        let scratch = sizing.matmul_scratch_bytes(rows, self.inputs, self.outputs(), self.backward_needs_input());
        let quantized = self.matrices.iter().filter(|matrix| matrix.weight.is_quantized);
        let unpacked = quantized.map(|matrix| sizing.unpacked_bytes(matrix.columns.len(), self.inputs)).max();
        Memory {
            saved: low_ranks,
            deferred: kept_inputs * input + kept_grad + 2 * low_ranks,
            transient: collectives + dropout + scratch + unpacked.unwrap_or(0) + low_ranks,
        }
    }

    pub fn work(&self) -> Work {
        let of_matrix = |elements, is_trained| Work::of_matrix(elements, is_trained, Cost::each_token);
        let base =
            self.matrices.iter().map(|matrix| of_matrix(matrix.columns.len() * self.inputs, matrix.weight.is_trained));
        let adapters = self.adapters.iter().map(|group| of_matrix(group.elements(self.inputs), true));
        let mut work: Work = base.chain(adapters).sum();
        match self.parallelism {
            Parallelism::Column => work.backward_all_reduce = Cost::each_token(self.inputs),
            Parallelism::Row => work.forward_all_reduce = Cost::each_token(self.outputs()),
            Parallelism::Replicated | Parallelism::InsideRegion => {}
        }
        work
    }
}

impl Matrix {
    /// Fuses neighbouring projections whose weights and biases can lie in the same buckets.
    fn fuse(builder: &mut Builder, projections: &[&ProjectionSpec], columns: &[Range<usize>]) -> Vec<Self> {
        let table = builder.table;
        let storage = |projection: &ProjectionSpec| {
            let weight = table.get(&weight_name(&projection.module));
            let trains_bias = projection.has_bias.then(|| table.get(&bias_name(&projection.module)).is_trained);
            (weight.is_trained, weight.format, trains_bias)
        };
        let mut matrices = Vec::new();
        let mut first = 0;
        for group in projections.chunk_by(|a, b| storage(a) == storage(b)) {
            let names = |name: fn(&str) -> String| Vec::from_iter(group.iter().map(|one| name(&one.module)));
            let weight = builder.fused(&names(weight_name));
            let mut bias = None;
            if group[0].has_bias {
                // A rank with an empty shard asks for it too, so that local parameters have the same ids on all ranks.
                let id = builder.fused(&names(bias_name));
                let is_held = !builder.shard(&bias_name(&group[0].module)).slice.is_empty();
                bias = is_held.then_some(id);
            }
            let last = first + group.len() - 1;
            matrices.push(Self { weight, bias, columns: columns[first].start..columns[last].end });
            first = last + 1;
        }
        matrices
    }
}
