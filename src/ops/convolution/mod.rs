//! A short causal convolution of each column on its own, followed by SiLU.
//!
//! ```text
//! sum[t, c] = sum over taps j of weight[c, j] * x[sources[t, j], c]    x: [tokens, width]   weight: [width, taps]
//! y[t, c]   = silu(sum[t, c])
//! ```
//!
//! A token's last tap is the token itself, and the others are those before it in its row. So the window is empty at a
//! row's start, and reaches back into a shared prefix. The backward pass computes the sums again.

mod cpu;
mod cuda;

use tch::{Device, Kind, Tensor};

use super::Kernels;
use super::segment::Segment;
use crate::device::{TensorExt, upload_indices, zeros};

/// Which tokens of a micro-batch each token's window has.
pub struct Windows {
    taps: usize,
    /// `[tokens * taps]`: the token that each tap reads. Before a row's start it is the number of tokens.
    sources: Tensor,
    /// The indices into `sources` of the taps that read a token, sorted by that token. With these a kernel gathers each
    /// token's gradient, in a fixed order.
    readers: Tensor,
    /// `[tokens + 1]`: where each token's readers start.
    reader_starts: Tensor,
}

pub struct Convolution<'a> {
    pub windows: &'a Windows,
    pub weight: &'a Tensor,
}

impl Windows {
    /// The segments cover the tokens, in order.
    pub fn new(segments: &[Segment], taps: usize, device: Device) -> Self {
        let tokens = segments.last().map_or(0, |last| last.tokens.end);
        let mut sources = vec![tokens; tokens * taps];
        for segment in segments {
            for token in segment.tokens.clone() {
                let history = segment.prefixes.iter().cloned().flatten().chain(segment.tokens.start..token + 1);
                for (source, earlier) in sources[token * taps..][..taps].iter_mut().rev().zip(history.rev()) {
                    *source = earlier;
                }
            }
        }
        let mut readers = Vec::from_iter(0..sources.len());
        readers.sort_by_key(|&tap| sources[tap]);
        let reader_starts = (0..=tokens).map(|token| readers.partition_point(|&tap| sources[tap] < token));
        Self {
            taps,
            reader_starts: upload_indices(reader_starts, device),
            readers: upload_indices(readers, device),
            sources: upload_indices(sources, device),
        }
    }
}

impl Convolution<'_> {
    /// `x` may be some of the columns of a wider matrix.
    pub fn forward(&self, kernels: &Kernels, x: &Tensor) -> Tensor {
        let output = match kernels {
            Kernels::Cpu => cpu::forward(self, &x.fp32()),
            Kernels::Cuda(gpu) => cuda::forward(&**gpu, self, x),
            Kernels::Reference => self.reference_sums(&self.gather_windows(x)).silu(),
        };
        output.to_kind(x.kind())
    }

    /// Fills `grad_x`, which may be some columns too, and returns the weight's gradient in fp32.
    pub fn backward(&self, kernels: &Kernels, x: &Tensor, grad: &Tensor, grad_x: &Tensor) -> Tensor {
        let grad_by_tap = match kernels {
            Kernels::Cpu => cpu::backward(self, &x.fp32(), &grad.fp32(), grad_x),
            Kernels::Cuda(gpu) => cuda::backward(&**gpu, self, x, grad, grad_x),
            Kernels::Reference => self.reference_backward(x, grad, grad_x),
        };
        grad_by_tap.tr()
    }

    /// The weight as `[taps, width]` in fp32, so that a kernel reads neighbouring columns together.
    fn weight_by_tap(&self) -> Tensor {
        self.weight.tr().fp32().contiguous()
    }

    /// `[tokens, taps, width]` in fp32.
    fn gather_windows(&self, x: &Tensor) -> Tensor {
        let with_zero_row = x.fp32().constant_pad_nd([0, 0, 0, 1]);
        with_zero_row.index_select(0, &self.windows.sources).unflatten(0, [-1, self.windows.taps as i64])
    }

    fn reference_sums(&self, windows: &Tensor) -> Tensor {
        (windows * self.weight_by_tap()).sum_dim_intlist(1, false, Kind::Float)
    }

    fn reference_backward(&self, x: &Tensor, grad: &Tensor, grad_x: &Tensor) -> Tensor {
        let windows = self.gather_windows(x);
        let grad_sums = self.reference_sums(&windows).silu_backward(&grad.fp32()).unsqueeze(1);
        let grad_windows = (&grad_sums * self.weight_by_tap()).flatten(0, 1);
        let mut with_spare_row = zeros([x.row_count() + 1, x.column_count()], grad_windows.options());
        grad_x.assign(&with_spare_row.index_add_(0, &self.windows.sources, &grad_windows).rows(0..x.row_count()));
        (windows * grad_sums).sum_dim_intlist(0, false, Kind::Float)
    }
}
