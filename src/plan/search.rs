//! Estimates one layout, chooses its micro-batch size, and searches all the layouts of a job.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use serde::Serialize;
use tch::Kind;

use super::memory::{Footprint, LargestRank, MemoryModel};
use super::rows::RowLengths;
use super::time::TimeModel;
use crate::config::{self, Config, KernelChoice, Recompute};
use crate::data::Packer;
use crate::model::{Model, Sizing};
use crate::parallel::Topology;
use crate::parallel::zero::State;

/// The fraction of a GPU's memory that is left after its context, communication buffers and fragmentation.
const USABLE_FRACTION: f64 = 0.88;
/// The rows from which a CPU multiplies by an expert's matrices at nearly full speed.
const MIN_ROWS_PER_EXPERT: usize = 384;

pub struct Planner<'a> {
    /// Its precision must have been chosen, and not be "auto".
    pub config: &'a Config,
    pub model: &'a Model,
    pub rows: RowLengths,
    /// The rows that are evaluated between steps.
    pub validation: Option<RowLengths>,
    pub on_gpu: bool,
    /// False for evaluation alone.
    pub trains: bool,
    /// Bytes that one rank may use.
    pub capacity: u64,
}

/// A layout, and what it is predicted to cost.
#[derive(Clone, Serialize)]
pub struct Estimate {
    pub tensor: usize,
    pub pipeline: usize,
    pub expert: usize,
    pub zero: u8,
    pub recompute: Recompute,
    pub peak_memory_bytes: u64,
    pub micro_batch_tokens: usize,
    /// This assumes typical hardware, so it serves only to compare layouts.
    pub estimated_step_seconds: f64,
    /// What a rank sends to other ranks' experts and gets back, in an average step.
    pub all_to_all_bytes: u64,
    #[serde(skip)]
    pub footprint: Footprint,
}

pub fn checkpoint_bytes(model: &Model) -> u64 {
    (model.parameters.trained_elements() * State::ALL.len() * size_of::<f32>()) as u64
}

/// Packs a step's rows for `topology`, in micro-batches of up to `budget` tokens.
pub fn packer(config: &Config, model: &Model, topology: Topology, budget: usize) -> Packer {
    Packer {
        ranks: topology.mesh.size.data,
        token_budget: budget,
        max_rows: model.max_rows_in(budget),
        min_micro_batches: topology.mesh.size.pipeline,
        share_prefixes: model.shares_prefixes(config.train.share_prefix),
        computes_whole_rows: model.spec.has_balance_loss(),
        max_short_row_tokens: model.spec.max_short_row_tokens(),
        cost: model.work.total().forward,
    }
}

impl Planner<'_> {
    pub fn fits(&self, layout: &Estimate) -> bool {
        layout.peak_memory_bytes as f64 <= self.capacity as f64 * if self.on_gpu { USABLE_FRACTION } else { 1.0 }
    }

    /// Estimates the config's own layout.
    pub fn estimate(&self, topology: Topology) -> Estimate {
        let largest = LargestRank::new(self.model, topology, self.trains);
        self.estimate_with(topology, self.config.parallel.zero, self.config.train.recompute, &largest)
    }

    /// Estimates the config's own layout, with micro-batches of up to `budget` tokens.
    pub fn estimate_at(&self, topology: Topology, budget: usize) -> Estimate {
        let mut config = self.config.clone();
        config.train.micro_batch_tokens = Some(budget);
        Planner { config: &config, ..*self }.estimate(topology)
    }

    /// Takes the largest of the usual micro-batch sizes that fits, unless the config names one.
    fn estimate_with(&self, topology: Topology, zero: u8, recompute: Recompute, largest: &LargestRank) -> Estimate {
        let with_budget = |budget: usize| {
            let footprint = self.footprint(topology, recompute, largest, budget);
            let time = self.time(topology, recompute, largest, budget);
            Estimate {
                tensor: topology.mesh.size.tensor,
                pipeline: topology.mesh.size.pipeline,
                expert: topology.expert_size,
                zero,
                recompute,
                peak_memory_bytes: footprint.total(),
                micro_batch_tokens: budget,
                estimated_step_seconds: time.step_seconds(),
                all_to_all_bytes: (time.all_to_all_bytes(self.model.work.total()) / topology.mesh.size.pipeline as f64)
                    as u64,
                footprint,
            }
        };
        if let Some(budget) = self.config.train.micro_batch_tokens {
            return with_budget(budget);
        }
        let budgets = self.usual_budgets(topology);
        let mut budget = *budgets.end();
        while budget > *budgets.start() {
            let estimate = with_budget(budget);
            if self.fits(&estimate) {
                return estimate;
            }
            budget /= 2;
        }
        with_budget(*budgets.start())
    }

    /// The sizes of micro-batches, in tokens, that are worth trying.
    fn usual_budgets(&self, topology: Topology) -> RangeInclusive<usize> {
        let min = if self.on_gpu { 1024 } else { 256 };
        let mut max = if self.on_gpu {
            16_384
        } else {
            // A CPU's matmul is near full speed from a few hundred tokens. The last few percent are worth having where
            // frozen weights leave memory free. Room for two rows lets them share a prefix.
            let enough = if self.model.parameters.is_mostly_frozen() { 1536 } else { 512 };
            // Each expert gets only a part of the tokens.
            let sparsity =
                self.model.spec.mixture().map_or(1, |mixture| mixture.experts.count / mixture.router.routing.top_k);
            (2 * self.rows.mean).max(enough).max(MIN_ROWS_PER_EXPERT * sparsity).min(4096)
        };
        let stages = topology.mesh.size.pipeline;
        if stages > 1 {
            // A pipeline idles less with several micro-batches for each stage.
            max = (self.step_tokens(topology) / (4 * stages)).clamp(min, max);
        }
        min..=max
    }

    fn rows_per_rank(&self, topology: Topology) -> usize {
        self.config.train.global_batch_size.div_ceil(topology.mesh.size.data)
    }

    /// The tokens that one data-parallel rank has in an average step.
    fn step_tokens(&self, topology: Topology) -> usize {
        self.rows_per_rank(topology).saturating_mul(self.rows.mean)
    }

    fn kind(&self) -> Kind {
        self.config.train.precision.dtype().expect("a precision was chosen").kind()
    }

    /// Memory is judged by the fullest step or validation batch that the rows could make.
    fn footprint(&self, topology: Topology, recompute: Recompute, largest: &LargestRank, budget: usize) -> Footprint {
        let packer = packer(self.config, self.model, topology, budget);
        let footprint_for = |rows: RowLengths, has_backward: bool| {
            let peak = rows.largest_micro_batch(self.config.train.global_batch_size, &packer);
            let sizing = Sizing {
                tokens: peak.tokens,
                labels: peak.labels,
                prefix_tokens: peak.prefix_tokens,
                segments: peak.segments,
                tensor_ranks: topology.mesh.size.tensor,
                is_sequence_parallel: topology.is_sequence_parallel,
                has_backward,
                recompute,
                kind: self.kind(),
                on_gpu: self.on_gpu,
                uses_references: self.config.train.kernels == KernelChoice::Reference,
            };
            let offload = self.config.optimizer.offload;
            MemoryModel { model: self.model, largest, topology, sizing, micro_batches: peak.micro_batches, offload }
                .footprint()
        };
        let footprint = footprint_for(self.rows, self.trains);
        match self.validation {
            Some(validation) => std::cmp::max_by_key(footprint, footprint_for(validation, false), Footprint::total),
            None => footprint,
        }
    }

    /// Time is judged by an average step.
    fn time<'a>(
        &'a self,
        topology: Topology,
        recompute: Recompute,
        largest: &'a LargestRank,
        budget: usize,
    ) -> TimeModel<'a> {
        let step_tokens = self.step_tokens(topology);
        let wanted_micro_batches = step_tokens.div_ceil(budget).max(topology.mesh.size.pipeline);
        TimeModel {
            model: self.model,
            largest,
            topology,
            recompute,
            kind: self.kind(),
            on_gpu: self.on_gpu,
            rows: self.rows,
            step_tokens,
            micro_batches: wanted_micro_batches.min(self.rows_per_rank(topology)),
        }
    }

    /// Every layout that fits on `ranks`, the likely fastest first. The config's other settings stay as they are.
    pub fn alternatives(&self, ranks: usize) -> Vec<Estimate> {
        let given = &self.config.parallel;
        let mut largest_by_sizes = HashMap::new();
        let mut layouts = Vec::new();
        for size in Topology::possible_sizes(self.model, ranks, given.chunks_per_rank()) {
            let zero_stages = if size.data == 1 {
                // With one data-parallel rank, all ZeRO stages are the same.
                given.zero..=given.zero
            } else if given.zero_group.is_some() {
                1..=3
            } else {
                0..=3
            };
            let expert_sizes = Topology::possible_expert_sizes(given, self.model, size.data);
            for (zero, expert) in zero_stages.flat_map(|zero| expert_sizes.iter().map(move |&expert| (zero, expert))) {
                let settings =
                    config::Parallel { tensor: size.tensor, pipeline: size.pipeline, expert, zero, ..given.clone() };
                let Ok(topology) = Topology::new(&settings, self.model, ranks, 0) else { continue };
                let largest = largest_by_sizes
                    .entry((size.tensor, expert))
                    .or_insert_with(|| LargestRank::new(self.model, topology, self.trains));
                for recompute in [Recompute::None, Recompute::Selective, Recompute::Full] {
                    let layout = self.estimate_with(topology, zero, recompute, largest);
                    if self.fits(&layout) {
                        layouts.push(layout);
                    }
                }
            }
        }
        layouts.sort_by(|a, b| {
            a.estimated_step_seconds
                .total_cmp(&b.estimated_step_seconds)
                .then(a.peak_memory_bytes.cmp(&b.peak_memory_bytes))
        });
        layouts
    }

    /// The sizes behind a layout's memory, and the settings that would lower it.
    pub fn advice(&self, layout: &Estimate) -> String {
        let config = self.config;
        let remedies = [
            (layout.micro_batch_tokens > self.rows.longest, "a lower train.micro_batch_tokens"),
            (layout.micro_batch_tokens <= self.rows.longest, "a lower data.max_length"),
            (self.trains && layout.recompute != Recompute::Full, "train.recompute=full"),
            (layout.zero < 3, "parallel.zero=3 on several ranks"),
            (self.trains && self.on_gpu && !config.optimizer.offload, "optimizer.offload=true"),
            (self.trains && config.lora.is_none(), "LoRA"),
            (self.model.spec.mixture().is_some() && layout.zero < 3, "a higher parallel.expert"),
            (true, "a higher parallel.tensor or parallel.pipeline"),
        ];
        format!(
            "A rank needs about {} and has {}. These would help: {}. `meshtune plan` lists the layouts that fit.",
            layout.footprint,
            ByteSize(self.capacity),
            Vec::from_iter(remedies.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy)).join(", ")
        )
    }
}
