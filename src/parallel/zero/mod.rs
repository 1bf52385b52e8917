//! ZeRO data parallelism: the owner of every weight, gradient and moment on a rank.

mod bucket;
mod layout;

use std::collections::HashMap;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::{Groups, Topology};
use crate::comm::{Group, Pending};
use crate::device::TensorExt;
use crate::error::Result;
use crate::hub::weights::BAND_ELEMENTS;
use crate::mesh::{Region, split};
use crate::model::{Block, Contribution, Piece, Sharing, SlotId, Weights};
pub use bucket::Bucket;
pub use layout::{Layout, Span, lay_out};

/// What a checkpoint keeps of each trained element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Weight,
    Mean,
    Variance,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Weight, Self::Mean, Self::Variance];
}

pub struct Store {
    pub buckets: Vec<Bucket>,
    topology: Topology,
    groups: Rc<Groups>,
    /// Each slot's bucket, and its index there.
    places: HashMap<SlotId, (usize, usize)>,
    /// The reduce-scatters that run beside the next unit's backward pass, each with its bucket and whole gradient.
    reducing: Vec<(usize, Tensor, Pending)>,
    /// Finished gradients, being summed over the replicas of their shard.
    replicating: Vec<Pending>,
}

impl Store {
    pub fn new(
        layouts: Vec<Layout>,
        topology: Topology,
        groups: Rc<Groups>,
        options: (Kind, Device),
        offload: bool,
    ) -> Self {
        let slots = layouts.iter().enumerate().flat_map(|(bucket, layout)| {
            layout.slots.iter().enumerate().map(move |(index, (slot, _))| (slot.id, (bucket, index)))
        });
        Self {
            places: slots.collect(),
            buckets: layouts.into_iter().map(|layout| Bucket::new(layout, &topology, options, offload)).collect(),
            topology,
            groups,
            reducing: Vec::new(),
            replicating: Vec::new(),
        }
    }

    pub fn trained_buckets(&self) -> impl Iterator<Item = &Bucket> {
        self.buckets.iter().filter(|bucket| bucket.layout.trained)
    }

    /// Fills this rank's shards of one state, in the trained buckets or in the frozen ones. It does not communicate,
    /// so call [`Store::publish`] afterwards.
    pub fn load(&self, trained: bool, state: State, read: &dyn Fn(&Piece, &Region) -> Result<Tensor>) -> Result<()> {
        for bucket in self.buckets.iter().filter(|bucket| bucket.layout.trained == trained) {
            let target = if trained { bucket.state(state) } else { bucket.weights_shard() };
            for span in bucket.layout.spans(bucket.shard.clone()) {
                for (region, place) in span.boxes() {
                    for band in region.bands(BAND_ELEMENTS) {
                        let start = place.start + (band.rows.start - region.rows.start) * band.columns.len();
                        bucket.at(&target, &(start..start + band.len())).assign(&read(span.piece, &band)?.view([-1]));
                    }
                }
            }
            if state == State::Weight {
                bucket.weights_shard().assign(&target);
            }
        }
        Ok(())
    }

    /// Has changed weights spread to the ranks that keep them whole. A pass waits only for those that it needs.
    pub fn publish(&mut self) {
        // NCCL starts calls in order, so the first layer's tensor-parallel sum would wait for nearly all these gathers.
        // There each is left to its prefetch. Later stages wait for their input anyway.
        let at_once = self.groups.tensor.size == 1 || self.groups.pipeline.index > 0;
        for bucket in &mut self.buckets {
            if bucket.mark_changed() && at_once {
                bucket.prefetch(&self.groups.shards);
            }
        }
    }

    pub fn prefetch(&mut self, blocks: &[Block]) {
        self.buckets
            .iter_mut()
            .filter(|bucket| blocks.contains(&bucket.layout.block))
            .for_each(|bucket| bucket.prefetch(&self.groups.shards));
    }

    pub fn weights(&mut self, blocks: &[Block]) -> Weights {
        let mut weights = Weights::new();
        for bucket in self.buckets.iter_mut().filter(|bucket| blocks.contains(&bucket.layout.block)) {
            let whole = bucket.whole_weights(&self.groups.shards);
            weights.extend(
                bucket.layout.slots.iter().enumerate().map(|(index, (slot, _))| (slot.id, bucket.slot(&whole, index))),
            );
        }
        weights
    }

    /// Begins a step, in which each entry of `uses` has a backward pass for each micro-batch.
    pub fn expect_passes(&mut self, uses: &[Block], micro_batches: usize) {
        for bucket in self.buckets.iter_mut().filter(|bucket| bucket.layout.trained) {
            let users = uses.iter().filter(|&&block| block == bucket.layout.block).count();
            bucket.trained_mut().expect_passes(users * micro_batches);
        }
    }

    pub fn add_gradient(&mut self, slot: SlotId, contribution: Contribution) {
        let (bucket, index) = self.places[&slot];
        self.buckets[bucket].add_gradient(index, contribution);
    }

    /// A unit has made all its contributions for one micro-batch.
    pub fn end_pass(&mut self, blocks: &[Block]) {
        // First, since the same bucket may be in flight, and its count of passes tells that one from the last.
        self.finish_reducing();
        for (index, bucket) in self.buckets.iter_mut().enumerate() {
            if blocks.contains(&bucket.layout.block)
                && let Some(whole) = bucket.end_pass()
            {
                self.reducing.push((index, whole.shallow_clone(), self.groups.shards.reduce_scatter(&whole)));
            }
        }
    }

    fn finish_reducing(&mut self) {
        for (index, whole, pending) in self.reducing.drain(..) {
            pending.wait();
            self.buckets[index].keep_reduced(&whole);
            let training = self.buckets[index].trained();
            if training.passes_left == 0 {
                self.replicating.push(self.groups.replicas.all_reduce(&training.grad));
            }
        }
    }

    /// Ends a step's backward passes. Every copy of a parameter then has the same, complete gradient, to the bit.
    pub fn finish_gradients(&mut self) {
        self.finish_reducing();
        self.replicating.drain(..).for_each(Pending::wait);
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

impl Bucket {
    /// The shard of one state of a trained bucket.
    pub fn state(&self, state: State) -> Tensor {
        let training = self.trained();
        match state {
            State::Weight => &training.master,
            State::Mean => &training.mean,
            State::Variance => &training.variance,
        }
        .shallow_clone()
    }
}

impl Drop for Store {
    /// The last update's weights may still be on their way.
    fn drop(&mut self) {
        self.buckets.iter_mut().for_each(|bucket| drop(bucket.settle()));
    }
}
