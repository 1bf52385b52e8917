//! The terms in which modules estimate their cost, for the planner, the stage split, packing and `bench`.

use std::iter::Sum;
use std::ops::Add;

use tch::Kind;

use super::batch::Tokens;
use super::spec::ModelSpec;
use super::tiles::Tiling;
use crate::config::Recompute;
use crate::data::Cost;

const FP32_BYTES: usize = size_of::<f32>();

/// The size of a micro-batch, and the settings that its memory depends on.
#[derive(Clone, Copy)]
pub struct Sizing {
    /// These two are one context rank's.
    pub tokens: usize,
    pub labels: usize,
    /// This and the next two are of the whole micro-batch.
    pub whole_tokens: usize,
    /// The tokens of shared prefixes, counted once for each row that has one.
    pub prefix_tokens: usize,
    /// The rows and the shared prefixes.
    pub segments: usize,
    pub tensor_ranks: usize,
    pub context_ranks: usize,
    pub tiling: Tiling,
    pub is_sequence_parallel: bool,
    /// False while rows are evaluated.
    pub has_backward: bool,
    pub recompute: Recompute,
    /// The type that the run computes in.
    pub kind: Kind,
    pub on_gpu: bool,
    /// Whether ops run their plain references, and not their fused kernels.
    pub uses_references: bool,
}

/// The bytes that a module needs on one rank, for one micro-batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// What its forward pass saves for its backward pass.
    pub saved: usize,
    /// What its weight gradients keep alive after its backward pass, if a zero-bubble schedule defers them.
    pub deferred: usize,
    /// The most that either pass needs for a moment, on top of `saved`.
    pub transient: usize,
}

/// The computation and the traffic of a module, in a model that is not split.
///
/// The last layer is counted as though every token had a label, so these are upper bounds.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// Multiply-adds in matrix products.
    pub forward: Cost,
    pub backward: Cost,
    /// Elements that tensor-parallel ranks would all-reduce.
    pub forward_all_reduce: Cost,
    pub backward_all_reduce: Cost,
    /// The part of `forward` and `backward` together that lies in routed experts.
    pub in_experts: Cost,
    /// Elements that go to routed experts and come back, in either pass.
    pub all_to_all: Cost,
    /// Elements that context ranks would swap between tokens and heads, in either pass.
    pub head_swap: Cost,
}

impl Sizing {
    pub fn count(&self, tokens: Tokens) -> usize {
        match tokens {
            Tokens::All => self.tokens,
            Tokens::Labelled => self.labels,
        }
    }

    /// How many of the `tokens` a rank has outside the tensor-parallel regions.
    pub fn local_count(&self, tokens: Tokens) -> usize {
        self.count(tokens).div_ceil(if self.is_sequence_parallel { self.tensor_ranks } else { 1 })
    }

    /// The size of the longest micro-batch or tile that goes through a feed-forward block at once.
    pub fn of_one_tile(&self) -> Self {
        let max = self.tiling.max_tokens;
        Self {
            tokens: self.tokens.min(max),
            labels: self.labels.min(max),
            whole_tokens: self.whole_tokens.min(max * self.context_ranks),
            ..*self
        }
    }

    /// The bytes of a `Batch`'s tensors that grow with the tokens.
    pub fn batch_bytes(&self, spec: &ModelSpec) -> usize {
        let angles: usize = spec.ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum();
        // Positions and labels, and where there are any, dropout keys and the delta rule's windows and chunks.
        let indices = 4 * self.tokens + self.whole_tokens * spec.convolution_taps().map_or(1, |taps| 3 + 2 * taps);
        self.fp32_bytes(self.tokens, angles) + indices * size_of::<i64>()
    }

    pub fn is_selective(&self) -> bool {
        self.recompute == Recompute::Selective
    }

    /// The bytes of a matrix in the type that the run computes in.
    pub fn bytes(&self, rows: usize, columns: usize) -> usize {
        rows * columns * self.kind.elt_size_in_bytes()
    }

    pub fn fp32_bytes(&self, rows: usize, columns: usize) -> usize {
        rows * columns * FP32_BYTES
    }

    /// The fp32 copies that an op makes of a matrix that it reads or writes. The CPU kernels make one in half
    /// precision, and a reference also holds about two intermediate results.
    pub fn copy_bytes(&self, rows: usize, columns: usize) -> usize {
        let copies = if self.uses_references { 3 } else { usize::from(self.widens_on_cpu()) };
        copies * self.fp32_bytes(rows, columns)
    }

    /// The scratch space for `x W^T` and its gradients, where `x` is `[rows, inputs]` and `W` is `[outputs, inputs]`.
    pub fn matmul_scratch_bytes(&self, rows: usize, inputs: usize, outputs: usize, is_trained: bool) -> usize {
        // A CPU packs all of `x` to compute a weight's gradient.
        let packed_input = if is_trained && !self.on_gpu { self.fp32_bytes(rows, inputs) } else { 0 };
        if !self.widens_on_cpu() {
            return packed_input;
        }
        self.fp32_bytes(rows, inputs + outputs) + packed_input.max(self.fp32_bytes(outputs, inputs))
    }

    /// The space that a quantised matrix is unpacked into. A CPU's fp32 copy is gone before the product makes another.
    pub fn unpacked_bytes(&self, outputs: usize, inputs: usize) -> usize {
        // The reference holds each value's code, level, block and scale, and then their product.
        let intermediates = if self.uses_references { 6 * self.fp32_bytes(outputs, inputs) } else { 0 };
        self.bytes(outputs, inputs) + intermediates
    }

    /// Whether kernels and matrix products compute on fp32 copies of their operands.
    fn widens_on_cpu(&self) -> bool {
        !self.on_gpu && self.kind != Kind::Float
    }

    /// The buffers of a tensor-parallel gather and of a reduce.
    pub fn collective_bytes(&self, tokens: Tokens, columns: usize) -> usize {
        let count = self.count(tokens);
        if self.tensor_ranks == 1 { 0 } else { 2 * self.bytes(count, columns) }
    }
}

impl Memory {
    /// The memory of this module and the `next` one together. They run in turn, so they need no transients at once.
    pub fn followed_by(self, next: Self) -> Self {
        Self {
            saved: self.saved + next.saved,
            deferred: self.deferred + next.deferred,
            transient: self.transient.max(next.transient),
        }
    }

    /// The same where the `later` modules hold nothing while this one runs: not yet, or in the backward pass no longer.
    pub fn below(self, later: Self) -> Self {
        Self { transient: self.transient.saturating_sub(later.saved), ..self }.followed_by(later)
    }

    /// Adds `bytes` that the module's caller saves for it.
    pub fn plus_saved(self, bytes: usize) -> Self {
        Self { saved: self.saved + bytes, ..self }
    }

    pub fn plus_deferred(self, bytes: usize) -> Self {
        Self { deferred: self.deferred + bytes, ..self }
    }

    /// Adds `bytes` that the module's caller holds while the module runs.
    pub fn plus_transient(self, bytes: usize) -> Self {
        Self { transient: self.transient + bytes, ..self }
    }
}

impl Work {
    /// The work of `x W^T` for a matrix of this many `elements`, as a cost of `each(multiply_adds)`. The backward pass
    /// has one product for the input's gradient and, if the matrix is trained, one for its own.
    pub fn of_matrix(elements: usize, is_trained: bool, each: fn(usize) -> Cost) -> Self {
        let backward_products = 1 + usize::from(is_trained);
        Self { forward: each(elements), backward: each(backward_products * elements), ..Self::default() }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            forward: self.forward + other.forward,
            backward: self.backward + other.backward,
            forward_all_reduce: self.forward_all_reduce + other.forward_all_reduce,
            backward_all_reduce: self.backward_all_reduce + other.backward_all_reduce,
            in_experts: self.in_experts + other.in_experts,
            all_to_all: self.all_to_all + other.all_to_all,
            head_swap: self.head_swap + other.head_swap,
        }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
