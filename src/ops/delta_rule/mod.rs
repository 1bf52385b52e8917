//! The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): linear attention whose state decays and is corrected.
//!
//! For each value head, the state `S` is `[key_dim, value_dim]`. Queries and keys are first scaled to unit length, and
//! queries then by `1 / sqrt(key_dim)`. Each token does this:
//!
//! ```text
//! S = exp(log_decay) S
//! S = S + k^T (beta (v - k S))
//! o = q S
//! ```
//!
//! A row starts from a state of zero, or from the state that its shared prefix ended with. Each key head serves
//! `value_heads / key_heads` consecutive value heads. Nothing is saved: the backward pass computes the states again.
//!
//! The kernels take a chunk of tokens at a time, which turns the recurrence into matrix products. Below, `S` is the
//! state before the chunk and `S'` the one after it, `*` is elementwise, and a vector multiplies a matrix's rows.
//!
//! ```text
//! e[i]    = the decay from before the chunk to token i
//! D[i, j] = the decay from token j to token i, or 0 if j > i;    f = D's last row
//! T       = (I + L)^-1, where L = beta * (K K^T) * D below the diagonal
//! U       = T (beta * E), where E = V - e * (K S)                what each token writes
//! O       = e * (Q S) + A U, where A = (Q K^T) * D
//! S'      = e[last] S + (f * K)^T U
//!
//! dU  = A^T dO + (f * K) dS'            dR  = T^T dU                      dV = beta * dR
//! dQK = (dO U^T) * D                    dKK = -beta * (dR U^T) * D, below the diagonal
//! dS  = e[last] dS' + Q^T (e * dO) - K^T (e * dV)
//! dQ  = (e * dO) S^T + dQK K
//! dK  = -(e * dV) S^T + f * (U dS'^T) + dQK^T Q + (dKK + dKK^T) K
//! ```
//!
//! Each decay is the exponential of a sum of `log_decay`s, and adds its value times its gradient to each of those.

mod chunks;
mod cpu;
mod cuda;
mod reference;

use tch::{Kind, Tensor};

use super::Kernels;
use crate::device::TensorExt;
pub use chunks::{Chunks, GPU_CHUNK};
pub use cuda::{MAX_KEY_DIM, scratch_floats as gpu_scratch_floats};

/// What is added to a query's or a key's squared length before it is scaled to unit length.
const LENGTH_EPS: f64 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

pub struct DeltaRule<'a> {
    pub chunks: &'a Chunks,
    pub shape: Shape,
}

/// The op's inputs, or their gradients.
pub struct Inputs {
    /// `[tokens, shape.qkv_width()]`: the queries, the keys and the values.
    pub qkv: Tensor,
    /// `[tokens, value_heads]` in fp32, and at most 0.
    pub log_decay: Tensor,
    /// `[tokens, value_heads]` in fp32, and from 0 to 1.
    pub beta: Tensor,
}

/// The three parts of a `qkv` matrix.
pub struct Qkv {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
}

/// Vectors that were scaled to unit length along their last dimension.
struct UnitVectors {
    values: Tensor,
    inverse_lengths: Tensor,
}

impl Shape {
    pub fn qkv_width(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    fn query_scale(self) -> f64 {
        (self.key_dim as f64).powf(-0.5)
    }

    /// The value heads that each key head serves.
    fn group_size(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Views each part as `[tokens, heads, dim]`.
    pub fn split(self, qkv: &Tensor) -> Qkv {
        let key_width = self.key_heads * self.key_dim;
        let part = |start: usize, heads: usize, dim: usize| {
            qkv.columns(start..start + heads * dim).unflatten(1, [heads as i64, dim as i64])
        };
        Qkv {
            query: part(0, self.key_heads, self.key_dim),
            key: part(key_width, self.key_heads, self.key_dim),
            value: part(2 * key_width, self.value_heads, self.value_dim),
        }
    }

    /// Repeats each key head, along `dimension`, for the value heads that it serves.
    fn for_each_value_head(self, key_heads: &Tensor, dimension: i64) -> Tensor {
        let mut sizes = vec![-1; key_heads.dim() + 1];
        sizes[dimension as usize + 1] = self.group_size() as i64;
        key_heads.unsqueeze(dimension + 1).expand(sizes, false).flatten(dimension, dimension + 1)
    }

    /// The backward pass of [`Self::for_each_value_head`].
    fn sum_over_groups(self, grad: &Tensor, dimension: i64) -> Tensor {
        let groups = grad.unflatten(dimension, [self.key_heads as i64, -1]);
        groups.sum_dim_intlist(dimension + 1, false, Kind::Float)
    }
}

impl UnitVectors {
    fn new(x: &Tensor) -> Self {
        let inverse_lengths = (dot(x, x) + LENGTH_EPS).rsqrt();
        Self { values: x * &inverse_lengths, inverse_lengths }
    }

    /// From the gradient of `values` to that of the vectors before they were scaled.
    fn backward(&self, grad: &Tensor) -> Tensor {
        (grad - &self.values * dot(grad, &self.values)) * &self.inverse_lengths
    }
}

/// The dot products along the last dimension, which is kept with size 1.
fn dot(a: &Tensor, b: &Tensor) -> Tensor {
    (a * b).sum_dim_intlist(-1, true, Kind::Float)
}

impl DeltaRule<'_> {
    /// Returns `[tokens, value_heads * value_dim]`.
    pub fn forward(&self, kernels: &Kernels, inputs: &Inputs) -> Tensor {
        let output = match kernels {
            Kernels::Cpu => cpu::forward(self, inputs),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self, inputs),
            Kernels::Reference => reference::forward(self, inputs),
        };
        output.to_kind(inputs.qkv.kind())
    }

    pub fn backward(&self, kernels: &Kernels, inputs: &Inputs, grad: &Tensor) -> Inputs {
        let grads = match kernels {
            Kernels::Cpu => cpu::backward(self, inputs, grad),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, inputs, grad),
            Kernels::Reference => reference::backward(self, inputs, grad),
        };
        Inputs { qkv: grads.qkv.to_kind(inputs.qkv.kind()), ..grads }
    }
}
