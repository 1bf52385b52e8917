//! Cross-entropy over a slice of the vocabulary, in two passes so that the slices' ranks can compare notes between.

mod cpu;
mod cuda;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::TensorExt;

/// A chunk of label tokens, scored against this rank's slice of the vocabulary.
pub struct Logits<'a> {
    /// `[tokens, slice]`.
    pub values: &'a Tensor,
    /// `[tokens]` in int64: ids in the whole vocabulary.
    pub targets: &'a Tensor,
    /// The id of the slice's first token.
    pub first_id: usize,
}

/// Values in each token's summary: the largest logit; the sum of `exp(logit - largest)`; the target's logit, or 0
/// if another slice has it; and the lowest id that has the largest logit.
const SUMMARY_WIDTH: usize = 4;

/// What the slices' summaries add up to.
pub struct Scores {
    /// `[tokens]` in fp32: the logarithm of softmax's denominator.
    pub logsumexp: Tensor,
    /// `[tokens]` in fp32: the log-probability of each target.
    pub log_probs: Tensor,
    /// `[tokens]` of booleans: whether the target is the likeliest token.
    pub is_correct: Tensor,
}

impl Logits<'_> {
    /// `[tokens, SUMMARY_WIDTH]` in fp32.
    pub fn summarise(&self, kernels: &Kernels) -> Tensor {
        match kernels {
            Kernels::Cpu => cpu::summarise(self),
            Kernels::Cuda(gpu) => cuda::summarise(&**gpu, self),
            Kernels::Reference => {
                let values = self.values.fp32();
                let (largest, index) = values.max_dim(1, true);
                let total = (&values - &largest).exp().sum_dim_intlist(1, true, Kind::Float);
                let target = (values * self.is_target()).sum_dim_intlist(1, true, Kind::Float);
                Tensor::cat(&[largest, total, target, (index + self.first_id as i64).fp32()], 1)
            }
        }
    }

    /// Replaces the logits with the gradient of `-sum(weights * log_probs)`. `weights` is `[tokens]` in fp32.
    pub fn into_gradient(self, kernels: &Kernels, logsumexp: &Tensor, weights: &Tensor) {
        match kernels {
            Kernels::Cpu => cpu::into_gradient(&self, logsumexp, weights),
            Kernels::Cuda(gpu) => cuda::into_gradient(&**gpu, &self, logsumexp, weights),
            Kernels::Reference => {
                let probabilities = (self.values.fp32() - logsumexp.unsqueeze(1)).exp();
                self.values.assign(&((probabilities - self.is_target().fp32()) * weights.unsqueeze(1)));
            }
        }
    }

    fn is_target(&self) -> Tensor {
        let ids = Tensor::arange(self.values.column_count() as i64, self.targets.options()) + self.first_id as i64;
        ids.eq_tensor(&self.targets.unsqueeze(1))
    }
}

impl Scores {
    /// `summaries` is `[slices, tokens, SUMMARY_WIDTH]`, in the vocabulary's order.
    pub fn combine(summaries: &Tensor, targets: &Tensor) -> Self {
        let [largest, total, target, id] = [0, 1, 2, 3].map(|value| summaries.select(2, value));
        let (overall, best_slice) = largest.max_dim(0, true);
        let logsumexp =
            ((total * (largest - &overall).exp()).sum_dim_intlist(0, true, Kind::Float).log() + overall).squeeze_dim(0);
        let log_probs = target.sum_dim_intlist(0, false, Kind::Float) - &logsumexp;
        let is_correct = id.gather(0, &best_slice, false).squeeze_dim(0).eq_tensor(targets);
        Self { logsumexp, log_probs, is_correct }
    }
}
