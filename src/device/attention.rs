//! libtorch's CUDA kernels for causal attention over rows of any lengths. A row's last query stands at its last key.

use std::ops::Range;

use tch::{Device, Tensor};

use super::shim;
use super::transfer::upload;

/// The memory-efficient kernel's `CausalFromBottomRight`.
const ALIGNED_AT_THE_END: i64 = 2;

/// Where rows start and end among the queries and among the keys.
pub struct Boundaries {
    /// `[rows + 1]` in int32.
    pub queries: Tensor,
    pub keys: Tensor,
    pub most_queries: usize,
    pub most_keys: usize,
}

impl Boundaries {
    /// `runs` has each row's queries and keys, which follow on from the row before.
    pub fn new(runs: &[(Range<usize>, Range<usize>)], device: Device) -> Self {
        let (queries, keys): (Vec<_>, Vec<_>) = runs.iter().cloned().unzip();
        let ends = [&queries, &keys].into_iter().flat_map(|side| [0].into_iter().chain(side.iter().map(|run| run.end)));
        let ends: Vec<_> = ends.map(|end| i32::try_from(end).expect("a micro-batch has under 2^31 keys")).collect();
        let both = upload(&ends, device).view([2, -1]);
        let most = |side: &[Range<usize>]| side.iter().map(Range::len).max().unwrap_or(0);
        Self { queries: both.get(0), keys: both.get(1), most_queries: most(&queries), most_keys: most(&keys) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    /// Half precision from Ampere on, with grouped KV heads.
    Flash {
        /// How many keys before its own a query sees; -1 for all.
        earlier_keys: i64,
        dropout: f64,
        /// The same seed gives the same mask.
        seed: u64,
    },
    /// Any precision, with a KV head for each query head.
    Efficient,
}

pub struct Call<'a> {
    pub kernel: Kernel,
    /// Queries, keys and values: `[tokens, heads, head_dim]`. Each head is contiguous, with a size that is a multiple
    /// of 8 and an address that is a multiple of 16.
    pub heads: [Tensor; 3],
    pub rows: &'a Boundaries,
    pub scale: f64,
}

impl Call<'_> {
    /// The output, and what else the backward pass needs: the log-sum-exps, and two tensors of the generator's state.
    pub fn forward(&self) -> (Tensor, Vec<Tensor>) {
        let ([query, key, value], [queries, keys]) =
            (self.heads.each_ref().map(|heads| self.batch(heads)), self.most());
        let inputs = [&query, &key, &value, &self.rows.queries, &self.rows.keys].map(Tensor::as_ptr);
        // SAFETY: the inputs are live tensors, and either call writes four more.
        let [output, extras @ ..] = unsafe {
            shim::tensors::<4>(|results| match self.kernel {
                Kernel::Flash { earlier_keys, dropout, seed } => {
                    if dropout > 0.0 {
                        // This also puts the generator back to its start.
                        tch::Cuda::manual_seed(seed);
                    }
                    shim::meshtune_flash_forward(&inputs, queries, keys, dropout, self.scale, earlier_keys, results)
                }
                Kernel::Efficient => {
                    shim::meshtune_efficient_forward(&inputs, queries, keys, ALIGNED_AT_THE_END, self.scale, results)
                }
            })
        };
        (output.view_as(&self.heads[0]), extras.into())
    }

    /// The gradients of the three heads.
    pub fn backward(&self, output: &Tensor, extras: &[Tensor], grad: &Tensor) -> [Tensor; 3] {
        let ([query, key, value], [queries, keys]) =
            (self.heads.each_ref().map(|heads| self.batch(heads)), self.most());
        let ([log_totals, seed, offset], rows) = (extras, self.rows) else { panic!("not the extras of `forward`") };
        match self.kernel {
            Kernel::Flash { earlier_keys, dropout, .. } => Tensor::internal_flash_attention_backward(
                grad,
                &query,
                &key,
                &value,
                output,
                log_totals,
                &rows.queries,
                &rows.keys,
                queries,
                keys,
                dropout,
                true,
                seed,
                offset,
                self.scale,
                earlier_keys,
                0,
            )
            .into(),
            Kernel::Efficient => {
                let (query, key, value, _bias) = Tensor::internal_efficient_attention_backward(
                    &self.batch(grad),
                    &query,
                    &key,
                    &value,
                    None,
                    &self.batch(output),
                    Some(&rows.queries),
                    Some(&rows.keys),
                    queries,
                    keys,
                    log_totals,
                    0.0,
                    seed,
                    offset,
                    ALIGNED_AT_THE_END,
                    false,
                    self.scale,
                    None,
                    None,
                    false,
                );
                [query, key, value].map(|grad| grad.get(0))
            }
        }
    }

    /// The memory-efficient kernel takes the rows as a batch of one.
    fn batch(&self, heads: &Tensor) -> Tensor {
        if self.kernel == Kernel::Efficient { heads.unsqueeze(0) } else { heads.shallow_clone() }
    }

    fn most(&self) -> [i64; 2] {
        // Told that every row has one query, flash takes a path for decoding, which has no backward pass.
        let least = if self.kernel == Kernel::Efficient { 1 } else { 2 };
        [self.rows.most_queries, self.rows.most_keys].map(|most| most.max(least) as i64)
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
        let rows = Boundaries::new(&[(0..2, 0..2), (2..3, 2..5)], Device::Cpu);
        assert_eq!(Vec::<i32>::try_from(Tensor::cat(&[&rows.queries, &rows.keys], 0)).unwrap(), [0, 2, 3, 0, 2, 5]);
        let flash = Kernel::Flash { earlier_keys: -1, dropout: 0.0, seed: 0 };
        for (kernel, op) in [(flash, "_flash_attention_forward"), (Kernel::Efficient, "_efficient_attention_forward")] {
            let heads = [3, 5, 5].map(|tokens| zeros([tokens, 1, 8], (Kind::Half, Device::Cpu)));
            let call = Call { kernel, heads, rows: &rows, scale: 1.0 };
            let message = catch_unwind(AssertUnwindSafe(|| call.forward())).unwrap_err().downcast::<String>().unwrap();
            assert!(message.contains(op) && message.contains("'CPU' backend"), "{message}");
        }
    }
}
