//! Predicts a layout's memory from the rules that allocate it, and ranks layouts by a rough estimate of their speed.

mod load;
mod memory;
mod speed;

use std::collections::BTreeMap;

use bytesize::ByteSize;
use serde::Serialize;

use crate::config::{self, Config, Recompute};
use crate::data::Packer;
use crate::model::Model;
use crate::parallel::Topology;
use crate::parallel::zero::State;
use load::PeakLoad;
pub use load::RowLengths;
use memory::{Footprint, Sizes};

/// What is left of a device after its context, communication buffers and the allocator's fragments.
const USABLE_SHARE: f64 = 0.88;

pub struct Planner<'a> {
    /// With its precision chosen.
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
    pub zero: u8,
    pub recompute: Recompute,
    pub peak_memory_bytes: u64,
    pub micro_batch_tokens: usize,
    /// For comparing layouts only: it assumes typical hardware.
    pub estimated_step_seconds: f64,
    #[serde(skip)]
    pub footprint: Footprint,
}

/// One layout, on the way to being estimated.
struct Case<'a> {
    planner: &'a Planner<'a>,
    topology: Topology,
    recompute: Recompute,
    sizes: &'a Sizes,
    /// Tokens in a data-parallel rank's rows of an average step, which time goes by.
    step_tokens: usize,
    /// Of an average step.
    micro_batches: usize,
    /// Memory goes by the worst step instead.
    peak: PeakLoad,
    /// False while rows are evaluated.
    has_backward: bool,
}

pub fn checkpoint_bytes(model: &Model) -> u64 {
    (model.trained_elements() * State::ALL.len() * size_of::<f32>()) as u64
}

/// Packs a step's rows for `topology`, in micro-batches of up to `budget` tokens.
pub fn packer(config: &Config, model: &Model, topology: Topology, budget: usize) -> Packer {
    Packer {
        ranks: topology.mesh.size.data,
        token_budget: budget,
        min_micro_batches: topology.mesh.size.pipeline,
        share_prefixes: model.shares_prefixes(config.train.share_prefix),
        cost: model.architecture.cost(),
    }
}

impl Planner<'_> {
    pub fn fits(&self, layout: &Estimate) -> bool {
        layout.peak_memory_bytes as f64 <= self.capacity as f64 * if self.on_gpu { USABLE_SHARE } else { 1.0 }
    }

    /// The config's own layout.
    pub fn estimate(&self, topology: Topology) -> Estimate {
        self.estimate_with(
            topology,
            self.config.parallel.zero,
            self.config.train.recompute,
            &Sizes::new(self.model, topology.mesh.size.tensor),
        )
    }

    /// The config's own layout, with micro-batches of up to `budget` tokens.
    pub fn estimate_at(&self, topology: Topology, budget: usize) -> Estimate {
        let mut config = self.config.clone();
        config.train.micro_batch_tokens = Some(budget);
        Planner { config: &config, ..*self }.estimate(topology)
    }

    /// Takes the largest of the usual micro-batch sizes that fits, unless the config names one.
    fn estimate_with(&self, topology: Topology, zero: u8, recompute: Recompute, sizes: &Sizes) -> Estimate {
        let (batch, size) = (self.config.train.global_batch_size, topology.mesh.size);
        let rows = batch.div_ceil(size.data);
        let step_tokens = rows.saturating_mul(self.rows.mean);
        let with_budget = |budget: usize| {
            let packer = packer(self.config, self.model, topology, budget);
            let case = Case {
                planner: self,
                step_tokens,
                topology,
                recompute,
                sizes,
                micro_batches: step_tokens.div_ceil(budget).max(size.pipeline).min(rows),
                peak: self.rows.peak_load(batch, &packer),
                has_backward: self.trains,
            };
            let mut footprint = case.footprint();
            if let Some(validation) = self.validation {
                let peak = validation.peak_load(batch, &packer);
                let validating = Case { peak, has_backward: false, ..case }.footprint();
                footprint = std::cmp::max_by_key(footprint, validating, Footprint::total);
            }
            Estimate {
                tensor: size.tensor,
                pipeline: size.pipeline,
                zero,
                recompute,
                peak_memory_bytes: footprint.total(),
                micro_batch_tokens: budget,
                estimated_step_seconds: case.step_seconds(),
                footprint,
            }
        };
        if let Some(budget) = self.config.train.micro_batch_tokens {
            return with_budget(budget);
        }
        // A CPU's matmul is near full speed from a few hundred tokens, and gains the last few percent where LoRA leaves
        // memory free. Room for a few rows lets them share a prefix.
        let enough = if self.config.lora.is_some() { 1536 } else { 512 };
        let (least, most) = if self.on_gpu { (1024, 16_384) } else { (256, (2 * self.rows.mean).clamp(enough, 4096)) };
        // A pipeline idles less with several micro-batches for each stage.
        let most = if size.pipeline > 1 { (step_tokens / (4 * size.pipeline)).clamp(least, most) } else { most };
        let budgets = std::iter::successors(Some(most), |budget| Some(budget / 2)).take_while(|&budget| budget > least);
        budgets.map(with_budget).find(|layout| self.fits(layout)).unwrap_or_else(|| with_budget(least))
    }

    /// Every layout that fits on `ranks`, the likely fastest first. The config's other settings stay as they are.
    pub fn alternatives(&self, ranks: usize) -> Vec<Estimate> {
        let (given, architecture) = (&self.config.parallel, &self.model.architecture);
        let (mut sizes, mut layouts) = (BTreeMap::new(), Vec::new());
        for (tensor, pipeline) in Topology::possible_sizes(architecture, ranks, given.chunks_per_rank()) {
            let sizes = sizes.entry(tensor).or_insert_with(|| Sizes::new(self.model, tensor));
            // With one data-parallel rank the stages are all the same.
            let stages = if tensor * pipeline == ranks {
                given.zero..=given.zero
            } else {
                u8::from(given.zero_group.is_some())..=3
            };
            for zero in stages {
                let Ok(topology) = Topology::new(
                    &config::Parallel { tensor, pipeline, zero, ..given.clone() },
                    architecture,
                    ranks,
                    0,
                ) else {
                    continue;
                };
                let by_recompute = [Recompute::None, Recompute::Selective, Recompute::Full]
                    .map(|recompute| self.estimate_with(topology, zero, recompute, sizes));
                layouts.extend(by_recompute.into_iter().filter(|layout| self.fits(layout)));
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
