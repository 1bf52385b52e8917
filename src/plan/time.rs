//! A rough time for a step, from computation, recomputation, the pipeline's bubble and traffic. It is good only for
//! putting layouts in order.

use tch::Kind;

use super::memory::{BucketSize, LargestRank};
use super::rows::RowLengths;
use crate::config::Recompute;
use crate::data::Cost;
use crate::model::{Model, Work};
use crate::parallel::Topology;
use crate::parallel::pipeline::stage_layers;

/// Typical speeds of one rank.
struct Hardware {
    multiply_adds_per_second: f64,
    bytes_per_second_in_node: f64,
    bytes_per_second_between_nodes: f64,
    /// The size of a micro-batch at which matmuls reach half their speed.
    half_speed_tokens: f64,
}

const GPU: Hardware = Hardware {
    multiply_adds_per_second: 250e12,
    bytes_per_second_in_node: 200e9,
    bytes_per_second_between_nodes: 25e9,
    half_speed_tokens: 512.0,
};
const CPU: Hardware = Hardware {
    multiply_adds_per_second: 40e9,
    bytes_per_second_in_node: 3e9,
    bytes_per_second_between_nodes: 3e9,
    half_speed_tokens: 32.0,
};
const RANKS_PER_NODE: usize = 8;
/// The time of the norms and activations that selective recomputation repeats, as a fraction of a forward pass.
const SELECTIVE_FRACTION: f64 = 0.05;
/// A zero-bubble schedule idles for this fraction of the time that 1F1B does.
const ZERO_BUBBLE_FRACTION: f64 = 1.0 / 3.0;

/// The rows that the busiest expert rank computes in a usual layer, over the mean.
const USUAL_IMBALANCE: f64 = 1.15;

/// All that a layout's time depends on.
pub struct TimeModel<'a> {
    pub model: &'a Model,
    pub largest: &'a LargestRank,
    pub topology: Topology,
    pub recompute: Recompute,
    /// The type that the run computes in.
    pub kind: Kind,
    pub on_gpu: bool,
    pub rows: RowLengths,
    /// The tokens that one data-parallel rank has in an average step.
    pub step_tokens: usize,
    /// The micro-batches of an average step.
    pub micro_batches: usize,
}

impl TimeModel<'_> {
    pub fn step_seconds(&self) -> f64 {
        let schedule = self.topology.schedule;
        let stages = stage_layers(&self.model.work, schedule.stages());
        let stage_seconds = stages.into_iter().map(|layers| {
            let recomputable = self.model.work.layers[layers.clone()].iter().copied().sum();
            self.stage_seconds(self.model.work.of_stage(layers), recomputable)
        });
        let slowest_rank = stage_seconds.fold(0.0, f64::max) * schedule.chunks as f64;
        let mut bubble = (schedule.ranks - 1) as f64 / (self.micro_batches * schedule.chunks) as f64;
        if schedule.splits_backward {
            bubble *= ZERO_BUBBLE_FRACTION;
        }
        slowest_rank * (1.0 + bubble) + self.data_parallel_seconds()
    }

    fn hardware(&self) -> Hardware {
        if self.on_gpu { GPU } else { CPU }
    }

    /// The amount of `cost` in an average step, on one data-parallel rank.
    fn per_step(&self, cost: Cost) -> f64 {
        let tokens = self.rows.mean as f64;
        cost.estimate(tokens, tokens * self.rows.label_fraction) * self.step_tokens as f64 / tokens
    }

    /// A stage's time for all its micro-batches. `recomputable` is the part of its `work` that lies in layers.
    fn stage_seconds(&self, work: Work, recomputable: Work) -> f64 {
        let mut multiply_adds = self.per_step(work.forward + work.backward);
        let mut reduced = self.per_step(work.forward_all_reduce + work.backward_all_reduce);
        let expert_fraction = self.per_step(work.in_experts) / multiply_adds;
        match self.recompute {
            Recompute::None => {}
            Recompute::Selective => multiply_adds += SELECTIVE_FRACTION * self.per_step(recomputable.forward),
            Recompute::Full => {
                multiply_adds += self.per_step(recomputable.forward);
                reduced += self.per_step(recomputable.forward_all_reduce);
            }
        }
        let tensor_ranks = self.topology.mesh.size.tensor;
        let micro_batch_tokens = self.step_tokens as f64 / self.micro_batches as f64;
        let compute_seconds = self.compute_seconds((1.0 - expert_fraction) * multiply_adds, micro_batch_tokens)
            + self.expert_seconds(expert_fraction * multiply_adds, micro_batch_tokens);
        // The sums are in fp32, and an all-reduce moves as much as a reduce-scatter and an all-gather together.
        let bytes = 2.0 * reduced * size_of::<f32>() as f64;
        let all_to_all_seconds =
            self.all_to_all_bytes(work) / self.speed_among(self.topology.expert_size, tensor_ranks);
        compute_seconds + bytes * self.seconds_per_byte(tensor_ranks, 1) + all_to_all_seconds
    }

    /// The time of the routed experts' `multiply_adds`, which are those of one rank's tokens.
    fn expert_seconds(&self, multiply_adds: f64, micro_batch_tokens: f64) -> f64 {
        let Some(mixture) = self.model.spec.mixture() else { return 0.0 };
        let ranks = self.topology.expert_size;
        let experts = mixture.experts.count;
        let rows_per_expert = micro_batch_tokens * (ranks * mixture.router.routing.top_k) as f64 / experts as f64;
        // All wait for the rank that has the most experts, and the router never loads the ranks quite evenly.
        let most_over_mean = (experts.div_ceil(ranks) * ranks) as f64 / experts as f64;
        let imbalance = if ranks > 1 { USUAL_IMBALANCE * most_over_mean } else { 1.0 };
        imbalance * self.compute_seconds(multiply_adds, rows_per_expert)
    }

    /// The time of matrix products that have this many `rows`.
    fn compute_seconds(&self, multiply_adds: f64, rows: f64) -> f64 {
        let hardware = self.hardware();
        let efficiency = rows / (rows + hardware.half_speed_tokens);
        multiply_adds / (hardware.multiply_adds_per_second * efficiency * self.topology.mesh.size.tensor as f64)
    }

    /// The bytes that one data-parallel rank sends to the others' experts and gets back in a step, for this `work`.
    pub fn all_to_all_bytes(&self, work: Work) -> f64 {
        let passes = if self.recompute == Recompute::Full { 3.0 } else { 2.0 };
        let ranks = self.topology.expert_size as f64;
        passes * self.per_step(work.all_to_all) * self.kind.elt_size_in_bytes() as f64 * (ranks - 1.0) / ranks
    }

    /// The time of ZeRO's gathers and reductions.
    fn data_parallel_seconds(&self) -> f64 {
        let topology = self.topology;
        let size = topology.mesh.size;
        let bucket_seconds = |bucket: &BucketSize| {
            let reductions = if topology.shards_gradients() { self.micro_batches } else { 1 };
            // ZeRO 3 gathers for every forward and backward pass. The other stages gather what an update has changed.
            let gathers =
                if topology.shards_weights() { 2 * self.micro_batches } else { usize::from(bucket.key.is_trained) };
            let gradient_bytes = bucket.gradient_bytes() as f64;
            let sharded_bytes =
                reductions as f64 * gradient_bytes + gathers as f64 * bucket.weight_bytes(self.kind) as f64;
            let shards = topology.shard_size(bucket.key.has_experts);
            let stride = size.tensor * if bucket.key.has_experts { topology.expert_size } else { 1 };
            let replicas = topology.replica_count(bucket.key.has_experts);
            sharded_bytes * self.seconds_per_byte(shards, stride)
                + 2.0 * gradient_bytes / shards as f64 * self.seconds_per_byte(replicas, stride * shards)
        };
        self.largest.all_buckets().map(bucket_seconds).sum::<f64>() / size.pipeline as f64
    }

    /// The time for each byte of an all-gather or a reduce-scatter, in a ring of `ranks` that lie `stride` apart.
    fn seconds_per_byte(&self, ranks: usize, stride: usize) -> f64 {
        (ranks - 1) as f64 / ranks as f64 / self.speed_among(ranks, stride)
    }

    /// In bytes a second.
    fn speed_among(&self, ranks: usize, stride: usize) -> f64 {
        let hardware = self.hardware();
        let spans_nodes = ranks * stride > RANKS_PER_NODE;
        if spans_nodes { hardware.bytes_per_second_between_nodes } else { hardware.bytes_per_second_in_node }
    }
}
