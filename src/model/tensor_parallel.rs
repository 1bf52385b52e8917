//! All that the model knows of tensor parallelism at run time.

use std::ops::Range;

use tch::Tensor;

/// Waits for a sum over the ranks, and returns it.
pub type PendingSum = Box<dyn FnOnce() -> Tensor>;

/// The collectives at the edges of a tensor-parallel region, which are Megatron's `f` and `g`. The backward pass of a
/// gather is a reduce, and that of a reduce is a gather.
///
/// Inside a region a rank has all the tokens and some of the columns. Outside it has all the columns of its local
/// tokens, which are all the tokens unless sequence parallelism is on.
pub trait TensorParallel {
    /// Which of `count` tokens this rank has outside the regions.
    fn local_tokens(&self, count: usize) -> Range<usize>;
    /// Gathers all `count` tokens from the ranks' local ones.
    fn gather(&self, local: &Tensor, count: usize) -> Tensor;
    /// Starts summing the ranks' partial results. This rank gets its local tokens of the sum.
    fn reduce(&self, partial: Tensor) -> PendingSum;
    /// Stacks every rank's matrix along a new first dimension.
    fn stack(&self, own: Tensor) -> Tensor;
}
