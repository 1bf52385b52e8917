//! Cross-entropy over a vocabulary that is split among ranks.
//!
//! ```text
//! logsumexp[t] = log(sum over v of exp(logits[t, v]))    logits: [tokens, vocabulary]
//! log_probs[t] = logits[t, targets[t]] - logsumexp[t]
//! grad[t, v]   = weights[t] * (exp(logits[t, v] - logsumexp[t]) - (v == targets[t]))
//! ```
//!
//! Under a soft cap `c`, the logits are `c * tanh(values / c)`, and the gradient is that of the values.
//!
//! It takes two passes. Each rank first summarises its slice of the vocabulary. The ranks then gather and combine the
//! summaries, and each computes the gradient of its own slice.

mod cpu;
mod cuda;

use tch::{Device, Kind, Tensor};

use super::Kernels;
use crate::device::{TensorExt, empty};

/// A chunk of label tokens, scored against this rank's slice of the vocabulary.
pub struct Logits<'a> {
    /// `[tokens, slice]`.
    pub values: &'a Tensor,
    /// The [`Logits::buffer`] whose first columns those are. The kernels may overwrite its padding.
    pub buffer: &'a Tensor,
    /// `[tokens]` in int64: ids in the whole vocabulary.
    pub targets: &'a Tensor,
    /// The id of the slice's first token.
    pub first_id: usize,
    pub soft_cap: Option<f64>,
}

// The columns of a token's summary. `kernels.cu` has the same constants.
/// The largest logit.
const MAX_LOGIT: usize = 0;
/// The sum of `exp(logit - max_logit)`.
const SUM_EXP: usize = 1;
/// The target's logit, or 0 if another slice has it.
const TARGET_LOGIT: usize = 2;
/// The lowest id that has the largest logit.
const ARGMAX: usize = 3;
const SUMMARY_WIDTH: usize = 4;

/// The results over the whole vocabulary.
pub struct Scores {
    /// `[tokens]` in fp32: the logarithm of softmax's denominator.
    pub logsumexp: Tensor,
    /// `[tokens]` in fp32: the log-probability of each target.
    pub log_probs: Tensor,
    /// `[tokens]` of booleans: whether the target is the likeliest token.
    pub is_correct: Tensor,
}

impl Logits<'_> {
    /// Room for logits. On a GPU each row is padded to a multiple of 16 bytes, without which cuBLAS has no fast kernel.
    pub fn buffer(kernels: &Kernels, [tokens, slice]: [usize; 2], options: (Kind, Device)) -> Tensor {
        empty([tokens, if matches!(kernels, Kernels::Cuda(_)) { slice.next_multiple_of(8) } else { slice }], options)
    }

    /// `[tokens, SUMMARY_WIDTH]` in fp32.
    pub fn summarise(&self, kernels: &Kernels) -> Tensor {
        match kernels {
            Kernels::Cpu => cpu::summarise(self),
            Kernels::Cuda(gpu) => cuda::summarise(&**gpu, self),
            Kernels::Reference => {
                let values = self.capped();
                let (max_logit, index) = values.max_dim(1, true);
                let sum_exp = (&values - &max_logit).exp().sum_dim_intlist(1, true, Kind::Float);
                let target_logit = (values * self.is_target()).sum_dim_intlist(1, true, Kind::Float);
                Tensor::cat(&[max_logit, sum_exp, target_logit, (index + self.first_id as i64).fp32()], 1)
            }
        }
    }

    /// Replaces the logits with the gradient of `-sum(weights * log_probs)`. `weights` is `[tokens]` in fp32.
    pub fn into_gradient(self, kernels: &Kernels, logsumexp: &Tensor, weights: &Tensor) {
        match kernels {
            Kernels::Cpu => cpu::into_gradient(&self, logsumexp, weights),
            Kernels::Cuda(gpu) => cuda::into_gradient(&**gpu, &self, logsumexp, weights),
            Kernels::Reference => {
                let logits = self.capped();
                let mut grad =
                    ((&logits - logsumexp.unsqueeze(1)).exp() - self.is_target().fp32()) * weights.unsqueeze(1);
                if let Some(cap) = self.soft_cap {
                    grad *= 1.0 - (logits / cap).square();
                }
                self.values.assign(&grad);
            }
        }
    }

    fn capped(&self) -> Tensor {
        match self.soft_cap {
            Some(cap) => (self.values.fp32() / cap).tanh() * cap,
            None => self.values.fp32(),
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
        let column = |index: usize| summaries.select(2, index as i64);
        let (overall_max, best_slice) = column(MAX_LOGIT).max_dim(0, true);
        let rescaled = column(SUM_EXP) * (column(MAX_LOGIT) - &overall_max).exp();
        let logsumexp = (rescaled.sum_dim_intlist(0, true, Kind::Float).log() + overall_max).squeeze_dim(0);
        let log_probs = column(TARGET_LOGIT).sum_dim_intlist(0, false, Kind::Float) - &logsumexp;
        let is_correct = column(ARGMAX).gather(0, &best_slice, false).squeeze_dim(0).eq_tensor(targets);
        Self { logsumexp, log_probs, is_correct }
    }
}
