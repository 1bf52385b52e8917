//! A rough time for a step, good only for ordering layouts: arithmetic, recomputation, the bubble and traffic.

use super::Case;
use super::memory::Elements;
use crate::config::Recompute;
use crate::model::Block;
use crate::parallel::pipeline::stage_layers;

/// Typical rates of one rank.
struct Hardware {
    multiply_adds: f64,
    /// Bytes per second to ranks on its node, and to the others.
    links: [f64; 2],
    /// The micro-batch at which matmuls reach half their rate.
    half_rate_tokens: f64,
}

const GPU: Hardware = Hardware { multiply_adds: 250e12, links: [200e9, 25e9], half_rate_tokens: 512.0 };
const CPU: Hardware = Hardware { multiply_adds: 40e9, links: [3e9, 3e9], half_rate_tokens: 32.0 };
const RANKS_PER_NODE: usize = 8;

impl Case<'_> {
    pub fn step_seconds(&self) -> f64 {
        let (planner, topology) = (self.planner, self.topology);
        let (model, size, schedule) = (&planner.model.architecture, topology.mesh.size, topology.schedule);
        let hardware = if planner.on_gpu { GPU } else { CPU };
        let tokens = self.step_tokens as f64;
        let micro_batches = self.micro_batches as f64;
        // Each rank of a ring moves this share of a buffer in a gather or a scatter.
        let seconds_per_byte = |ranks: usize, stride: usize| {
            (ranks - 1) as f64 / ranks as f64 / hardware.links[usize::from(ranks * stride > RANKS_PER_NODE)]
        };

        let passes = if planner.model.lora.is_some() { 2.0 } else { 3.0 };
        let redone: f64 = match self.recompute {
            Recompute::None => 0.0,
            Recompute::Selective => 0.05,
            Recompute::Full => 1.0,
        };
        let rate =
            hardware.multiply_adds * size.tensor as f64 / (1.0 + hardware.half_rate_tokens * micro_batches / tokens);
        let layer_work = model.cost().of_row(planner.rows.mean, 0) as f64 / (planner.rows.mean * model.layers) as f64;
        // Each sweep through a layer all-reduces twice, and an all-reduce is a scatter and a gather.
        let sweeps = if self.recompute == Recompute::Full { 3 } else { 2 };
        let layer_bytes = sweeps * 2 * 2 * model.hidden * size_of::<f32>();
        let layer_traffic = layer_bytes as f64 * seconds_per_byte(size.tensor, 1);
        let layer = (passes + redone) * layer_work / rate + layer_traffic;
        let head = passes * planner.rows.label_share * model.head_size() as f64 / rate;
        let stages = stage_layers(model, schedule.stages());
        let stage = |(index, layers): (usize, &std::ops::Range<usize>)| {
            layers.len() as f64 * layer + if index + 1 == stages.len() { head } else { 0.0 }
        };
        let slowest_rank = stages.iter().enumerate().map(stage).fold(0.0, f64::max) * schedule.chunks as f64;
        let bubble = (size.pipeline - 1) as f64
            / (micro_batches * schedule.chunks as f64)
            / if schedule.splits_backward { 3.0 } else { 1.0 };

        let blocks = (0..model.layers).map(Block::Layer).chain([Block::TokenTable, Block::Input, Block::Output]);
        let Elements { frozen, trained } = self.sizes.of(blocks);
        let [frozen, trained] = [frozen, trained].map(|elements| elements as f64 / size.pipeline as f64);
        let (gradients, element) = (trained * size_of::<f32>() as f64, self.element_bytes() as f64);
        let scattered = gradients * if topology.shards_gradients() { micro_batches } else { 1.0 };
        let gathered =
            element * if topology.shards_weights() { 2.0 * micro_batches * (frozen + trained) } else { trained };
        let replicated = 2.0 * gradients / topology.shards as f64
            * seconds_per_byte(size.data / topology.shards, size.tensor * topology.shards);
        tokens * slowest_rank * (1.0 + bubble)
            + (scattered + gathered) * seconds_per_byte(topology.shards, size.tensor)
            + replicated
    }
}
