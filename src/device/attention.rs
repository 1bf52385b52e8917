//! libtorch's CUDA kernels for causal attention over rows of any lengths.
//!
//! A row may have more keys than queries. The causal mask then aligns its last query with its last key.

use std::ops::Range;

use tch::{Device, Tensor};

use super::shim::{self, AttentionInputs};
use super::transfer::upload;

/// The memory-efficient kernel's mask type `CausalFromBottomRight`.
const CAUSAL_FROM_BOTTOM_RIGHT: i64 = 2;

/// Queries, keys and values, or their gradients, each `[tokens, heads, head_dim]`. They may be views of one fused
/// matrix, in which only a token's heads are contiguous.
pub struct Heads {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
}

/// Where one row lies among the queries and among the keys.
pub struct Sequence {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// The rows' lengths, in the form that variable-length attention takes.
pub struct Seqlens {
    /// `[rows + 1]` in int32: 0, and then the end of each row.
    pub cu_seqlens_q: Tensor,
    pub cu_seqlens_k: Tensor,
    pub max_seqlen_q: usize,
    pub max_seqlen_k: usize,
}

impl Seqlens {
    /// Each sequence starts where the one before it ends.
    pub fn new(sequences: &[Sequence], device: Device) -> Self {
        let to_i32 = |end: usize| i32::try_from(end).expect("a micro-batch has under 2^31 keys");
        // The two lists are joined, so that one copy takes them to the device.
        let mut ends = vec![0];
        ends.extend(sequences.iter().map(|sequence| to_i32(sequence.queries.end)));
        ends.push(0);
        ends.extend(sequences.iter().map(|sequence| to_i32(sequence.keys.end)));
        let both = upload(&ends, device).view([2, -1]);
        Self {
            cu_seqlens_q: both.get(0),
            cu_seqlens_k: both.get(1),
            max_seqlen_q: sequences.iter().map(|sequence| sequence.queries.len()).max().unwrap_or(0),
            max_seqlen_k: sequences.iter().map(|sequence| sequence.keys.len()).max().unwrap_or(0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    /// FlashAttention needs half precision and Ampere or later. It takes grouped KV heads.
    Flash {
        /// How many keys before its own a query sees, or -1 for all of them.
        window_size_left: i64,
        dropout: f64,
        /// The same seed gives the same mask.
        seed: u64,
    },
    /// The memory-efficient kernel takes any precision, but needs a KV head for each query head.
    Efficient,
}

impl Kernel {
    /// The log-sum-exps among the `extras` of a call on this many `tokens`, as `[tokens, heads]`.
    pub fn logsumexp_by_token(self, extras: &[Tensor], seqlens: &Seqlens, tokens: usize) -> Tensor {
        let logsumexp = &extras[0];
        if self != Self::Efficient {
            return logsumexp.tr();
        }
        // This kernel's are `[rows, heads, positions]`, padded beyond the longest row.
        let starts = &seqlens.cu_seqlens_q;
        let tokens = Tensor::arange(tokens as i64, (starts.kind(), starts.device()));
        let rows = tokens.searchsorted(starts, false, true, "right", None::<Tensor>) - 1;
        let positions = tokens - starts.index_select(0, &rows);
        let padded_length = logsumexp.size()[2];
        logsumexp.transpose(1, 2).flatten(0, 1).index_select(0, &(rows * padded_length + positions))
    }
}

pub struct Call<'a> {
    pub kernel: Kernel,
    /// Each head is contiguous, with a size that is a multiple of 8 and an address that is a multiple of 16.
    pub heads: Heads,
    pub seqlens: &'a Seqlens,
    pub scale: f64,
}

impl Call<'_> {
    /// Returns the output, and what else the backward pass needs: the log-sum-exps, and the RNG's seed and offset.
    pub fn forward(&self) -> (Tensor, Vec<Tensor>) {
        let query = self.batched(&self.heads.query);
        let key = self.batched(&self.heads.key);
        let value = self.batched(&self.heads.value);
        let inputs = AttentionInputs {
            query: query.as_ptr(),
            key: key.as_ptr(),
            value: value.as_ptr(),
            cu_seqlens_q: self.seqlens.cu_seqlens_q.as_ptr(),
            cu_seqlens_k: self.seqlens.cu_seqlens_k.as_ptr(),
            max_seqlen_q: self.reported_max(self.seqlens.max_seqlen_q),
            max_seqlen_k: self.reported_max(self.seqlens.max_seqlen_k),
        };
        // SAFETY: the inputs are live tensors, and either call writes four more.
        let [output, extras @ ..] = unsafe {
            shim::tensors::<4>(|results| match self.kernel {
                Kernel::Flash { window_size_left, dropout, seed } => {
                    if dropout > 0.0 {
                        // This also resets the generator's offset.
                        tch::Cuda::manual_seed(seed);
                    }
                    shim::meshtune_flash_forward(&inputs, dropout, self.scale, window_size_left, results)
                }
                Kernel::Efficient => {
                    shim::meshtune_efficient_forward(&inputs, CAUSAL_FROM_BOTTOM_RIGHT, self.scale, results)
                }
            })
        };
        (output.view_as(&self.heads.query), extras.into())
    }

    /// Returns the gradients of the queries, the keys and the values.
    pub fn backward(&self, output: &Tensor, extras: &[Tensor], grad: &Tensor) -> Heads {
        let query = self.batched(&self.heads.query);
        let key = self.batched(&self.heads.key);
        let value = self.batched(&self.heads.value);
        let max_seqlen_q = self.reported_max(self.seqlens.max_seqlen_q);
        let max_seqlen_k = self.reported_max(self.seqlens.max_seqlen_k);
        let [logsumexp, seed, offset] = extras else { panic!("not the extras of `forward`") };
        match self.kernel {
            Kernel::Flash { window_size_left, dropout, .. } => {
                let (query, key, value) = Tensor::internal_flash_attention_backward(
                    grad,
                    &query,
                    &key,
                    &value,
                    output,
                    logsumexp,
                    &self.seqlens.cu_seqlens_q,
                    &self.seqlens.cu_seqlens_k,
                    max_seqlen_q,
                    max_seqlen_k,
                    dropout,
                    true,
                    seed,
                    offset,
                    self.scale,
                    window_size_left,
                    0,
                );
                Heads { query, key, value }
            }
            Kernel::Efficient => {
                let (query, key, value, _bias) = Tensor::internal_efficient_attention_backward(
                    &self.batched(grad),
                    &query,
                    &key,
                    &value,
                    None,
                    &self.batched(output),
                    Some(&self.seqlens.cu_seqlens_q),
                    Some(&self.seqlens.cu_seqlens_k),
                    max_seqlen_q,
                    max_seqlen_k,
                    logsumexp,
                    0.0,
                    seed,
                    offset,
                    CAUSAL_FROM_BOTTOM_RIGHT,
                    false,
                    self.scale,
                    None,
                    None,
                    false,
                );
                Heads { query: query.get(0), key: key.get(0), value: value.get(0) }
            }
        }
    }

    /// The memory-efficient kernel takes the rows as a batch of one.
    fn batched(&self, heads: &Tensor) -> Tensor {
        if self.kernel == Kernel::Efficient { heads.unsqueeze(0) } else { heads.shallow_clone() }
    }

    /// The maximum length that the kernel is told. FlashAttention is told at least 2, because with 1 it takes a path
    /// for decoding, which has no backward pass.
    fn reported_max(&self, max_seqlen: usize) -> i64 {
        let min = if self.kernel == Kernel::Efficient { 1 } else { 2 };
        max_seqlen.max(min) as i64
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use tch::Kind;

    use super::*;
    use crate::device::tensor::zeros;

    #[test]
    fn calls_reach_libtorch_and_its_exceptions_become_panics() {
        let sequences = [Sequence { queries: 0..2, keys: 0..2 }, Sequence { queries: 2..3, keys: 2..5 }];
        let seqlens = Seqlens::new(&sequences, Device::Cpu);
        let both = Tensor::cat(&[&seqlens.cu_seqlens_q, &seqlens.cu_seqlens_k], 0);
        assert_eq!(Vec::<i32>::try_from(both).unwrap(), [0, 2, 3, 0, 2, 5]);
        let flash = Kernel::Flash { window_size_left: -1, dropout: 0.0, seed: 0 };
        for (kernel, op) in [(flash, "_flash_attention_forward"), (Kernel::Efficient, "_efficient_attention_forward")] {
            let head = |tokens| zeros([tokens, 1, 8], (Kind::Half, Device::Cpu));
            let heads = Heads { query: head(3), key: head(5), value: head(5) };
            let call = Call { kernel, heads, seqlens: &seqlens, scale: 1.0 };
            let message = catch_unwind(AssertUnwindSafe(|| call.forward())).unwrap_err().downcast::<String>().unwrap();
            assert!(message.contains(op) && message.contains("'CPU' backend"), "{message}");
        }
    }
}
