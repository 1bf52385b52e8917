//! The collectives at the edges of a tensor-parallel region.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::comm::Group;
use crate::device::{TensorExt, empty};
use crate::model::Seams;

pub struct TensorSeams<'a> {
    pub group: &'a Group,
    /// Outside the regions each rank has a run of the tokens, rather than a copy of them all.
    pub sequence: bool,
}

impl TensorSeams<'_> {
    fn splits_tokens(&self) -> bool {
        self.sequence && self.group.size > 1
    }

    /// Room for `count` tokens that divides evenly among the ranks. Nothing reads the rows past `count`.
    fn padded(&self, count: usize, like: &Tensor, kind: Kind) -> Tensor {
        empty([count.next_multiple_of(self.group.size), like.column_count()], (kind, like.device()))
    }
}

impl Seams for TensorSeams<'_> {
    fn own_tokens(&self, count: usize) -> Range<usize> {
        if !self.splits_tokens() {
            return 0..count;
        }
        let start = |rank: usize| count.min(rank * count.div_ceil(self.group.size));
        start(self.group.index)..start(self.group.index + 1)
    }

    fn enter(&self, own: &Tensor, count: usize) -> Tensor {
        if !self.splits_tokens() {
            return own.shallow_clone();
        }
        let all = self.padded(count, own, own.kind());
        all.rows(self.own_tokens(count)).assign(own);
        self.group.all_gather(&all.view([-1])).wait();
        all.rows(0..count)
    }

    fn leave(&self, partial: Tensor) -> Box<dyn FnOnce() -> Tensor> {
        if self.group.size == 1 {
            return Box::new(|| partial);
        }
        let (kind, count, own) = (partial.kind(), partial.row_count(), self.own_tokens(partial.row_count()));
        if !self.sequence {
            let sum = partial.fp32();
            let pending = self.group.all_reduce(&sum);
            return Box::new(move || {
                pending.wait();
                sum.to_kind(kind)
            });
        }
        let sum = self.padded(count, &partial, Kind::Float);
        sum.rows(0..count).assign(&partial);
        let pending = self.group.reduce_scatter(&sum.view([-1]));
        Box::new(move || {
            pending.wait();
            // A copy, since a view would keep the other ranks' tokens in memory.
            sum.rows(own).to_dtype(kind, false, true)
        })
    }

    fn stack(&self, own: Tensor) -> Tensor {
        let all = own.repeat([self.group.size as i64, 1, 1]);
        self.group.all_gather(&all.view([-1])).wait();
        all
    }
}
