//! Causal attention over unpadded rows, with grouped KV heads and an optional window.

#[cfg(target_arch = "x86_64")]
mod blocks;
mod cpu;
mod cuda;
mod flash;
mod reference;
mod rows;

use tch::Tensor;

use super::Kernels;
pub use rows::{Rows, Segment};

/// `[tokens, heads, head_dim]` each. They are views of one fused matrix, so only a token's heads are contiguous.
pub struct Heads {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
}

pub struct Attention<'a> {
    pub rows: &'a Rows,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub dropout: Option<ScoreDropout<'a>>,
}

/// Dropout of the attention probabilities. The fields are those of [`super::dropout::Dropout`].
pub struct ScoreDropout<'a> {
    pub rate: f64,
    pub token_keys: &'a Tensor,
    pub site: u32,
    /// The global index of the first query head.
    pub first_head: usize,
    /// Random bits for this micro-batch, for a kernel that draws its own mask.
    pub kernel_seed: u32,
}

pub struct Saved {
    /// `[tokens, heads, head_dim]`, contiguous.
    pub output: Tensor,
    /// Whatever else the kernel's backward pass needs, such as log-sum-exps.
    extras: Vec<Tensor>,
}

impl Attention<'_> {
    pub fn forward(&self, kernels: &Kernels, heads: &Heads) -> Saved {
        let heads = self.rows.with_prefixes(heads);
        match kernels {
            // The CPU kernels have no dropout.
            Kernels::Cpu if self.dropout.is_none() => cpu::forward(self, &heads),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self, &heads),
            _ => reference::forward(self, &heads),
        }
    }

    /// Fills `grads` from `grad`, which has the output's shape.
    pub fn backward(&self, kernels: &Kernels, heads: &Heads, saved: &Saved, grad: &Tensor, grads: &Heads) {
        let heads = self.rows.with_prefixes(heads);
        self.rows.summing_prefixes(grads, |grads| match kernels {
            Kernels::Cpu if self.dropout.is_none() => cpu::backward(self, &heads, saved, grad, grads),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, &heads, saved, grad, grads),
            _ => reference::backward(self, &heads, grad, grads),
        });
    }
}
