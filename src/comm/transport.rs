//! What a back end must provide to move tensors between ranks.

use tch::Tensor;

use crate::error::Result;

/// The name of the group whose members form a ring, and send messages to the member before and the member after.
pub const PIPELINE_GROUP: &str = "pipeline";

/// The index of a member of the group, and a tensor to send to it or receive from it.
pub type Message = (usize, Tensor);

/// Waits for a call. Work that is queued on the device afterwards sees the call's result.
pub type Completion = Box<dyn FnOnce()>;

/// The collectives of one group of two or more ranks, in place on contiguous tensors.
///
/// Callers keep to NCCL's rules, which are the strictest: all members make the same calls in the same order, and a
/// send may block until it is received. Sums are of fp32 or fp64. A failure ends the job, so no call returns an error.
pub trait Transport {
    fn all_reduce(&self, buffer: &Tensor) -> Completion;
    /// `buffer` is flat, with one equal part for each member. This member's part gets the sum, and the rest is left
    /// undefined.
    fn reduce_scatter(&self, buffer: &Tensor) -> Completion;
    /// `buffer` is flat, with one equal part for each member, and each member supplies its own.
    fn all_gather(&self, buffer: &Tensor) -> Completion;
    /// Starts a batch of sends and receives, with any other members. None of them has to end before another can.
    fn exchange(&self, sends: &[Message], receives: &[Message]) -> Completion;
}

pub trait Backend {
    /// Connects `members`, which are ranks of the world. Each of them must make this call.
    fn connect(&self, name: &'static str, members: &[usize]) -> Result<Box<dyn Transport>>;
}
