//! The interface of a kind of block, such as attention or an MLP.

use tch::Tensor;

use crate::model::cost::{Load, Memory, Work};
use crate::model::pass::Pass;

/// What a sublayer adds to the residual stream. Its input and output are `[local tokens, hidden]`, so the branch itself
/// begins and ends its tensor-parallel region.
pub trait Branch {
    /// What the forward pass saves for the backward pass. The input is not part of it, as the sublayer supplies that.
    type Saved: 'static;

    fn forward(&self, pass: &Pass, x: &Tensor) -> (Tensor, Self::Saved);
    /// Returns the gradient of `x`, if anything below the branch is trained.
    fn backward(&self, pass: &Pass, x: impl FnOnce() -> Tensor, saved: Self::Saved, grad: &Tensor) -> Option<Tensor>;
    /// Whether `backward` calls `x`, so that the sublayer must save the input or be able to compute it again.
    fn backward_needs_input(&self) -> bool;
    fn memory(&self, load: &Load) -> Memory;
    fn work(&self) -> Work;
}
