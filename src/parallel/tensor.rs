//! Tensor and sequence parallelism: the collectives at the edges of a tensor-parallel region.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::comm::Group;
use crate::device::{TensorExt, empty};
use crate::model::{PendingSum, TensorParallel};

pub struct TensorParallelGroup<'a> {
    pub group: &'a Group,
    /// Whether each rank has a range of the tokens outside the regions, rather than a copy of them all.
    pub is_sequence_parallel: bool,
}

impl TensorParallelGroup<'_> {
    fn splits_tokens(&self) -> bool {
        self.is_sequence_parallel && self.group.size > 1
    }

    /// A buffer for `count` tokens that divides evenly among the ranks. Nothing reads its rows past `count`.
    fn padded_buffer(&self, count: usize, like: &Tensor, kind: Kind) -> Tensor {
        empty([count.next_multiple_of(self.group.size), like.column_count()], (kind, like.device()))
    }
}

impl TensorParallel for TensorParallelGroup<'_> {
    fn token_parts(&self) -> usize {
        if self.splits_tokens() { self.group.size } else { 1 }
    }

    fn local_tokens(&self, count: usize) -> Range<usize> {
        if !self.splits_tokens() {
            return 0..count;
        }
        let start = |rank: usize| count.min(rank * count.div_ceil(self.group.size));
        start(self.group.index)..start(self.group.index + 1)
    }

    fn gather(&self, local: &Tensor, count: usize) -> Tensor {
        if !self.splits_tokens() {
            return local.shallow_clone();
        }
        let all = self.padded_buffer(count, local, local.kind());
        all.rows(self.local_tokens(count)).assign(local);
        self.group.all_gather(&all.view([-1])).wait();
        all.rows(0..count)
    }

    fn reduce(&self, partial: Tensor) -> PendingSum {
        if self.group.size == 1 {
            return Box::new(|| partial);
        }
        let kind = partial.kind();
        if !self.is_sequence_parallel {
            let sum = partial.fp32();
            let pending = self.group.all_reduce(&sum);
            return Box::new(move || {
                pending.wait();
                sum.to_kind(kind)
            });
        }
        let count = partial.row_count();
        let local = self.local_tokens(count);
        let sum = self.padded_buffer(count, &partial, Kind::Float);
        sum.rows(0..count).assign(&partial);
        let pending = self.group.reduce_scatter(&sum.view([-1]));
        Box::new(move || {
            pending.wait();
            // This makes a copy, since a view would keep the other ranks' tokens in memory.
            sum.rows(local).to_dtype(kind, false, true)
        })
    }

    fn stack(&self, own: Tensor) -> Tensor {
        let all = own.repeat([self.group.size as i64, 1, 1]);
        self.group.all_gather(&all.view([-1])).wait();
        all
    }
}
