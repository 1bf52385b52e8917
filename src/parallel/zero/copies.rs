//! Parameters that several tensor or pipeline ranks hold: summing their gradients, and counting them once.

use tch::Tensor;

use super::{Bucket, Span, Store};
use crate::comm::Group;
use crate::device::TensorExt;
use crate::mesh::split;
use crate::model::{Block, Sharing};
use crate::parallel::Groups;

impl Store {
    pub(super) fn sum_over_copies(&self) {
        let Groups { tied, tensor, kv_replicas, .. } = &*self.groups;
        for bucket in self.trained_buckets() {
            if bucket.layout.block == Block::TokenTable {
                tied.all_reduce(&bucket.trained().grad).wait();
            }
            self.sum_shared(bucket, tensor, &[Sharing::Outside, Sharing::Inside]);
            self.sum_shared(bucket, kv_replicas, &[Sharing::KvReplicas]);
        }
    }

    fn sum_shared(&self, bucket: &Bucket, group: &Group, sharings: &[Sharing]) {
        let spans: Vec<_> =
            bucket.layout.spans(bucket.shard.clone()).filter(|span| sharings.contains(&span.piece.sharing)).collect();
        if group.size == 1 || spans.is_empty() {
            return;
        }
        let mut grads: Vec<_> = spans.iter().map(|span| bucket.at(&bucket.trained().grad, &span.place)).collect();
        for (span, grad) in spans.iter().zip(&mut grads) {
            // Each rank has this whole gradient already, but only up to rounding. All take the first rank's.
            if span.piece.sharing == Sharing::Outside && !self.topology.sequence && group.index > 0 {
                drop(grad.zero_());
            }
        }
        let packed = Tensor::cat(&grads, 0);
        group.all_reduce(&packed).wait();
        let sums = packed.split_with_sizes(Vec::from_iter(spans.iter().map(|span| span.place.len() as i64)), 0);
        grads.iter().zip(sums).for_each(|(grad, sum)| grad.assign(&sum));
    }

    /// The trained elements that this rank answers for. Over all ranks, each logical element is here exactly once.
    pub fn owned(&self) -> impl Iterator<Item = (&Bucket, Span<'_>)> {
        let Groups { tied, tensor, kv_replicas, replicas, .. } = &*self.groups;
        let buckets =
            self.trained_buckets().filter(|bucket| bucket.layout.block != Block::TokenTable || tied.index == 0);
        let spans = buckets.flat_map(|bucket| {
            let (part, start) = (split(bucket.shard.len(), replicas.size, replicas.index), bucket.shard.start);
            bucket.layout.spans(start + part.start..start + part.end).map(move |span| (bucket, span))
        });
        spans.filter(|(_, span)| match span.piece.sharing {
            Sharing::Nobody => true,
            Sharing::Outside | Sharing::Inside => tensor.index == 0,
            Sharing::KvReplicas => kv_replicas.index == 0,
        })
    }
}
