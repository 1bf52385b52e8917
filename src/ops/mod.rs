//! The ops, each a forward and a backward function.
//!
//! An op's folder has its interface and its reference in `mod.rs`, and a file for each fused kernel. The reference
//! is a few libtorch calls that run on any device. [`cases`] checks the kernels against it, and the tests check it
//! against autograd. Activations are `[tokens, width]` matrices in the run's precision; sums are taken in fp32.

pub mod activation;
pub mod adamw;
pub mod attention;
pub mod cases;
pub mod combine;
pub mod convolution;
mod cpu;
mod cuda;
pub mod delta_rule;
pub mod dropout;
pub mod expert_activation;
pub mod loss;
pub mod low_rank_dropout;
pub mod matmul;
pub mod nf4;
pub mod norm;
pub mod rope;
pub mod routing;
pub mod segment;
pub mod square_sum;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tch::Device;

use crate::config::KernelChoice;
use crate::error::Result;

/// Which implementation of the ops runs.
#[derive(Clone)]
pub enum Kernels {
    Reference,
    Cpu,
    Cuda(Arc<dyn cuda::Gpu>),
}

impl Kernels {
    /// On a GPU this compiles the kernels, unless an earlier run has.
    pub fn new(choice: KernelChoice, device: Device) -> Result<Self> {
        Ok(match choice {
            KernelChoice::Reference => Self::Reference,
            KernelChoice::Fused if device.is_cuda() => Self::Cuda(Arc::new(cuda::Driver::new(device)?)),
            KernelChoice::Fused => Self::Cpu,
        })
    }

    /// The kernels for tensors in host memory, such as an offloaded optimizer's.
    pub fn on_host(&self) -> Self {
        match self {
            Self::Reference => Self::Reference,
            _ => Self::Cpu,
        }
    }
}
