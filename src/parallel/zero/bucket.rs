//! One flat bucket's weights, gradients and optimizer state.
//!
//! | Stage | Weights | Gradients | Master weights and moments |
//! |---|---|---|---|
//! | 0 | whole | whole | whole |
//! | 1 | whole | whole | shard |
//! | 2 | whole | shard; whole during a unit's backward pass | shard |
//! | 3 | shard; whole during a unit's pass | as 2 | shard |

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::layout::Layout;
use crate::comm::{Group, Pending};
use crate::device::{TensorExt, empty, staging, zeros};
use crate::mesh::{relative, split};
use crate::model::Contribution;
use crate::parallel::Topology;

pub struct Bucket {
    pub layout: Layout,
    /// This rank's range of the bucket.
    pub shard: Range<usize>,
    /// In the run's precision.
    weights: Tensor,
    /// The whole weights, while an all-gather fills them.
    arriving: Option<(Tensor, Pending)>,
    /// Under stages 1 and 2: the other ranks' shards of `weights` are older than their last update.
    stale: bool,
    training: Option<Training>,
}

/// All fp32, and of the shard unless said otherwise.
pub struct Training {
    /// The weights themselves, where those are fp32 and in the same memory.
    pub master: Tensor,
    pub mean: Tensor,
    pub variance: Tensor,
    pub grad: Tensor,
    pub offloaded: Option<HostCopies>,
    /// The whole gradient, of which `grad` is a view, if it is kept between passes.
    kept: Option<Tensor>,
    collecting: Option<Collecting>,
    /// Backward passes still to come in this step.
    pub(super) passes_left: usize,
    /// Whether `grad` holds any of this step's passes yet.
    grad_started: bool,
}

/// What an offloaded update reads and writes on the host.
pub struct HostCopies {
    pub grad: Tensor,
    /// The weights' shard, in the run's precision.
    pub weights: Tensor,
}

/// The whole gradient that contributions go to now.
struct Collecting {
    whole: Tensor,
    /// Whether each slot has had one.
    written: Vec<bool>,
}

impl Bucket {
    pub fn new(layout: Layout, topology: &Topology, options: (Kind, Device), offload: bool) -> Self {
        let shard = split(layout.len, topology.shards, topology.mesh.at.data % topology.shards);
        // Frozen weights are never updated, so nothing would be gained by sharding them below stage 3.
        let shard = if layout.trained || topology.shards_weights() { shard } else { 0..layout.len };
        let weights = zeros([if topology.shards_weights() { shard.len() } else { layout.len }], options);
        let mut bucket = Self { layout, shard, weights, arriving: None, stale: false, training: None };
        bucket.training = bucket.layout.trained.then(|| Training::new(&bucket, topology, offload));
        bucket
    }

    fn holds_whole_weights(&self) -> bool {
        self.weights.numel() == self.layout.len
    }

    pub fn weights_shard(&self) -> Tensor {
        self.weights.rows(if self.holds_whole_weights() { self.shard.clone() } else { 0..self.shard.len() })
    }

    /// The view of a shard-sized tensor at a `place` in the bucket.
    pub fn at(&self, shard: &Tensor, place: &Range<usize>) -> Tensor {
        shard.rows(relative(place, self.shard.start))
    }

    /// Starts gathering the weights for a pass, unless this rank has them all.
    pub fn prefetch(&mut self, shards: &Group) {
        if std::mem::take(&mut self.stale) {
            self.arriving = Some((self.weights.shallow_clone(), shards.all_gather(&self.weights)));
        } else if !self.holds_whole_weights() && self.arriving.is_none() {
            let whole = empty([self.layout.len], self.weights.options());
            whole.rows(self.shard.clone()).assign(&self.weights);
            self.arriving = Some((whole.shallow_clone(), shards.all_gather(&whole)));
        }
    }

    /// Notes that every rank has changed its shard. Returns whether this one keeps a copy of the others'.
    pub fn mark_changed(&mut self) -> bool {
        self.stale = self.holds_whole_weights() && self.shard.len() < self.layout.len;
        self.stale
    }

    /// Waits for a gather in flight, and returns what it filled.
    pub fn settle(&mut self) -> Option<Tensor> {
        self.arriving.take().map(|(whole, pending)| {
            pending.wait();
            whole
        })
    }

    /// Under stage 3, the memory is freed when the last view of the result is dropped.
    pub fn whole_weights(&mut self, shards: &Group) -> Tensor {
        self.prefetch(shards);
        self.settle().unwrap_or_else(|| self.weights.shallow_clone())
    }

    /// The view of a whole-bucket tensor that is one of the layout's slots.
    pub fn slot(&self, whole: &Tensor, index: usize) -> Tensor {
        let (slot, offset) = &self.layout.slots[index];
        whole.rows(*offset..offset + slot.len()).view(&slot.shape()[..])
    }

    pub fn trained(&self) -> &Training {
        self.training.as_ref().expect("only trained slots have gradients")
    }

    pub(super) fn trained_mut(&mut self) -> &mut Training {
        self.training.as_mut().expect("only trained slots have gradients")
    }

    fn take_collecting(&mut self) -> Collecting {
        let (length, slots, training) = (self.layout.len, self.layout.slots.len(), self.trained_mut());
        let whole = |training: &Training| {
            training.kept.as_ref().map_or_else(|| empty([length], training.grad.options()), Tensor::shallow_clone)
        };
        training.collecting.take().unwrap_or_else(|| Collecting { whole: whole(training), written: vec![false; slots] })
    }

    pub fn add_gradient(&mut self, slot: usize, contribution: Contribution) {
        let Collecting { whole, mut written } = self.take_collecting();
        contribution.add_to(self.slot(&whole, slot), !std::mem::replace(&mut written[slot], true));
        self.trained_mut().collecting = Some(Collecting { whole, written });
    }

    /// Counts one backward pass, and returns the whole gradient if it is now to be reduced.
    pub fn end_pass(&mut self) -> Option<Tensor> {
        let training = self.training.as_mut()?;
        training.passes_left -= 1;
        if training.kept.is_some() && training.passes_left > 0 {
            return None;
        }
        let Collecting { whole, written } = self.take_collecting();
        (0..written.len()).filter(|&slot| !written[slot]).for_each(|slot| drop(self.slot(&whole, slot).zero_()));
        Some(whole)
    }

    /// Takes this rank's shard from a whole gradient that has been reduced.
    pub fn keep_reduced(&mut self, whole: &Tensor) {
        let (reduced, training) = (whole.rows(self.shard.clone()), self.trained_mut());
        if training.kept.is_none() {
            let started = std::mem::replace(&mut training.grad_started, true);
            if started { training.grad.accumulate(&reduced) } else { training.grad.assign(&reduced) }
        }
    }
}

impl Training {
    fn new(bucket: &Bucket, topology: &Topology, offload: bool) -> Self {
        let ((kind, device), length) = (bucket.weights.options(), bucket.shard.len());
        let state = || zeros([length], (Kind::Float, if offload { Device::Cpu } else { device }));
        let on_host = |kind| staging(length, kind, device).zero_();
        let kept = (!topology.shards_gradients()).then(|| zeros([bucket.layout.len], (Kind::Float, device)));
        Self {
            master: if kind == Kind::Float && !offload { bucket.weights_shard() } else { state() },
            mean: state(),
            variance: state(),
            grad: kept
                .as_ref()
                .map_or_else(|| zeros([length], (Kind::Float, device)), |whole| whole.rows(bucket.shard.clone())),
            offloaded: offload.then(|| HostCopies { grad: on_host(Kind::Float), weights: on_host(kind) }),
            kept,
            collecting: None,
            passes_left: 0,
            grad_started: false,
        }
    }

    pub(super) fn expect_passes(&mut self, passes: usize) {
        (self.passes_left, self.grad_started) = (passes, false);
    }
}

#[cfg(test)]
impl Bucket {
    /// The elements of all the buffers that it keeps alive, with each view counted as the buffer behind it.
    pub fn elements_held(&self) -> usize {
        let training = self.trained();
        let mut buffers = vec![&self.weights, &training.master, &training.mean, &training.variance, &training.grad];
        buffers.extend(
            training
                .kept
                .iter()
                .chain(training.collecting.iter().map(|collecting| &collecting.whole))
                .chain(self.arriving.iter().map(|(whole, _)| whole)),
        );
        let extent = |buffer: &Tensor| {
            buffer.data_ptr() as usize..buffer.data_ptr() as usize + buffer.numel() * size_of::<f32>()
        };
        let is_view = |buffer: &Tensor, of: &Tensor| extent(of).contains(&extent(buffer).start);
        buffers.sort_by_key(|buffer| std::cmp::Reverse(buffer.numel()));
        (0..buffers.len())
            .filter(|&index| !buffers[..index].iter().any(|larger| is_view(buffers[index], larger)))
            .map(|index| buffers[index].numel())
            .sum()
    }
}
