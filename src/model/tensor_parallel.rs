//! All that the model knows of tensor parallelism at run time.

use std::ops::Range;

use tch::Tensor;

/// Waits for a sum over the ranks, and returns it.
pub type PendingSum = Box<dyn FnOnce() -> Tensor>;

/// The collectives at the edges of a tensor-parallel region, which runs from a column-parallel layer to the next
/// row-parallel one. Inside a region a rank has all the tokens and some of the columns. Outside it has all the columns
/// of its local tokens.
///
/// | Sequence parallelism | Local tokens | `gather` | `reduce` |
/// |---|---|---|---|
/// | Off | All | Nothing | All-reduce |
/// | On | This rank's part | All-gather | Reduce-scatter |
///
/// The backward pass of a gather is a reduce, and that of a reduce is a gather, as with Megatron's `f` and `g`.
pub trait TensorParallel {
    /// Into how many parts the tokens are cut outside the regions: one for each rank under sequence parallelism, or 1.
    fn token_parts(&self) -> usize;
    /// Which of `count` tokens this rank has outside the regions. Each part in turn takes `count / parts` of them, rounded
    /// up, until none is left.
    fn local_tokens(&self, count: usize) -> Range<usize>;
    /// Gathers all `count` tokens from the ranks' local ones.
    fn gather(&self, local: &Tensor, count: usize) -> Tensor;
    /// Starts summing the ranks' partial results. This rank gets its local tokens of the sum.
    fn reduce(&self, partial: Tensor) -> PendingSum;
    /// Stacks every rank's matrix along a new first dimension.
    fn stack(&self, own: Tensor) -> Tensor;
}
