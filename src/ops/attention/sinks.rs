//! Attention sinks, on kernels that have none.
//!
//! ```text
//! kept   = sigmoid(logsumexp(scores) - sink)    the probability that the keys keep: [tokens, heads]
//! output = kept * (the output without a sink)
//! ```
//!
//! A flash kernel's backward pass uses the output only in `sum(grad * output)`. So given `kept * grad` and this output,
//! it computes the correct gradients of the queries, the keys and the values.

use tch::{Kind, Tensor};

use super::{Attention, Saved};
use crate::device::TensorExt;

impl Attention<'_> {
    /// `[tokens, heads, 1]` in fp32, if there are sinks.
    pub(super) fn kept_by_keys(&self, saved: &Saved) -> Option<Tensor> {
        Some((saved.logsumexp.as_ref()? - self.sinks?).sigmoid().unsqueeze(2))
    }

    /// Each token's term of the sinks' gradient: `[tokens, heads]` in fp32.
    pub fn sink_gradients(&self, saved: &Saved, grad: &Tensor) -> Tensor {
        let (Some(sinks), Some(logsumexp)) = (self.sinks, &saved.logsumexp) else { panic!("there are no sinks") };
        let along_output = (grad.fp32() * &saved.output).sum_dim_intlist(2, false, Kind::Float);
        -(sinks - logsumexp).sigmoid() * along_output
    }
}
