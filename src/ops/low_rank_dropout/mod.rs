//! LoRA's A factor on an input under dropout, and the two gradients of that.
//!
//! ```text
//! low_rank = dropout(x) A^T               x: [tokens, width]   A: [rank, width]
//! grad_x  += dropout(grad_low_rank A)
//! grad_A   = grad_low_rank^T dropout(x)
//! ```
//!
//! On a GPU these products are bound by memory, so its kernels apply the mask as they go, and no masked copy is made.

mod cuda;

use tch::{Kind, Tensor};

use super::cuda::Gpu;
use super::dropout::Dropout;
use super::{Kernels, matmul};
use crate::device::{TensorExt, empty};

/// The kernels use no tensor cores, and so would lose to a masked copy and cuBLAS at higher ranks.
const MAX_FUSED_RANK: usize = 32;

/// Whether the kernels that make no masked copy take adapters of this rank.
pub fn is_fused_on_gpu(rank: usize) -> bool {
    rank <= MAX_FUSED_RANK
}

/// How many terms of A's gradient the fused kernel writes for so many tokens.
pub fn fused_grad_a_terms(tokens: usize) -> usize {
    tokens.div_ceil(cuda::GRAD_A_RUN_TOKENS)
}

pub struct LowRankDropout<'a> {
    pub dropout: Dropout<'a>,
    pub a: &'a Tensor,
}

impl LowRankDropout<'_> {
    fn fusing_gpu<'k>(&self, kernels: &'k Kernels) -> Option<&'k dyn Gpu> {
        match kernels {
            Kernels::Cuda(gpu) if is_fused_on_gpu(self.a.row_count()) && self.a.numel() > 0 => Some(&**gpu),
            _ => None,
        }
    }

    pub fn forward(&self, kernels: &Kernels, x: &Tensor) -> Tensor {
        match self.fusing_gpu(kernels) {
            Some(gpu) => cuda::forward(gpu, self, x),
            None => matmul::product(kernels, &self.dropout.apply(kernels, x), &self.a.tr(), None, &[]),
        }
    }

    pub fn add_grad_input(&self, kernels: &Kernels, grad_low_rank: &Tensor, grad_x: &Tensor) {
        match self.fusing_gpu(kernels) {
            Some(gpu) => cuda::add_grad_input(gpu, self, grad_low_rank, grad_x),
            None => grad_x
                .accumulate(&self.dropout.apply(kernels, &matmul::product(kernels, grad_low_rank, self.a, None, &[]))),
        }
    }

    /// `[terms, rank, width]` in fp32. Their sum is A's gradient.
    pub fn grad_a_terms(&self, kernels: &Kernels, x: &Tensor, grad_low_rank: &Tensor) -> Tensor {
        if let Some(gpu) = self.fusing_gpu(kernels) {
            return cuda::grad_a_terms(gpu, self, x, grad_low_rank);
        }
        let terms = usize::from(x.numel() > 0);
        let grad = empty([terms, self.a.row_count(), self.a.column_count()], (Kind::Float, x.device()));
        if terms > 0 {
            matmul::set_product(kernels, &grad.get(0), &grad_low_rank.tr(), &self.dropout.apply(kernels, x));
        }
        grad
    }
}
