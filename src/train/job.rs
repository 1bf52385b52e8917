//! What every command that runs the model does first: choose the automatic settings, and build this rank's part.

use bytesize::ByteSize;
use tch::Device;

use super::trainer::Trainer;
use crate::checkpoint::Checkpoint;
use crate::comm::{Binding, World, failure};
use crate::config::{Config, Switch};
use crate::data::Packer;
use crate::device::{self, memory};
use crate::error::{Error, Result};
use crate::model::{Model, Source};
use crate::ops::Kernels;
use crate::ops::cases::{self, Inputs};
use crate::parallel::Topology;
use crate::parallel::zero::State;
use crate::plan::{self, RowLengths};

pub struct Job<'a> {
    pub world: &'a World,
    pub binding: Binding,
    /// With the automatic choices made, after [`Job::choose`].
    pub config: Config,
    pub model: Model,
    pub topology: Topology,
    trains: bool,
}

/// What a job is about to do, as far as its memory depends on it.
pub struct Workload {
    pub rows: RowLengths,
    /// Unless it trains, it can only evaluate, and holds nothing but weights.
    pub trains: bool,
    /// The rows that are evaluated between steps.
    pub validation: Option<RowLengths>,
    /// The size to keep if it still fits, so that a resume rounds as the job before it did.
    pub earlier_micro_batch_tokens: Option<usize>,
}

impl Workload {
    pub fn training(rows: RowLengths) -> Self {
        Self { rows, trains: true, validation: None, earlier_micro_batch_tokens: None }
    }

    pub fn evaluation(rows: RowLengths) -> Self {
        Self { trains: false, ..Self::training(rows) }
    }
}

impl<'a> Job<'a> {
    /// Refuses a mesh that suits neither the ranks nor the model.
    pub fn new(world: &'a World, binding: Binding, config: &Config, model: &Model) -> Result<Self> {
        let topology = world.together("checking the mesh", || {
            if config.train.share_prefix == Switch::Set(true) && model.has_dropout() {
                return Err(Error::config(
                    "train.share_prefix",
                    "cannot be true with dropout, which gives each row's prefix its own mask",
                ));
            }
            Topology::new(&config.parallel, &model.architecture, world.size, world.rank)
        })?;
        Ok(Self { world, binding, config: config.clone(), model: model.clone(), topology, trains: true })
    }

    /// Makes the automatic choices that are still open, the same on every rank, and warns if the job cannot fit.
    pub fn choose(&mut self, Workload { rows, trains, validation, earlier_micro_batch_tokens }: Workload) {
        let device = self.binding.device;
        self.config.train.precision = self.config.train.precision.chosen(self.binding.has_bf16);
        let own = (self.binding.host.clone(), memory::capacity_bytes(device) / self.binding.ranks_on_device as u64);
        let ranks = self.world.all_gather("comparing devices", own);
        let capacity = ranks.iter().map(|(_, capacity)| *capacity).min().unwrap_or(0);
        let planner = plan::Planner {
            config: &self.config,
            model: &self.model,
            rows,
            validation,
            on_gpu: device.is_cuda(),
            trains,
            capacity,
        };
        let earlier = earlier_micro_batch_tokens.filter(|_| self.config.train.micro_batch_tokens.is_none());
        let own_choice = match earlier {
            Some(tokens) if planner.fits(&planner.estimate_at(self.topology, tokens)) => tokens,
            Some(tokens) => tokens.min(planner.estimate(self.topology).micro_batch_tokens),
            None => planner.estimate(self.topology).micro_batch_tokens,
        };
        // Unlike nodes predict unlike memory, and ranks that packed a step differently would not match their calls.
        let choices = self.world.all_gather("agreeing on the micro-batch size", own_choice);
        let tokens = choices.into_iter().min().expect("this rank chose");
        if let Some(earlier) = earlier.filter(|&earlier| tokens < earlier) {
            log::info!("the earlier job's micro-batches of {earlier} tokens may not fit here, so they get {tokens}");
        }
        let layout = planner.estimate_at(self.topology, tokens);
        let advice = planner.advice(&layout);
        if !planner.fits(&layout) {
            log::warn!("this job is likely to run out of memory. {advice}");
        }
        failure::set_memory_advice(advice);
        let neighbours = ranks.iter().filter(|(host, _)| *host == self.binding.host).count() as u64;
        let (needed, host_has) =
            (ByteSize(neighbours * layout.footprint.host), ByteSize(memory::capacity_bytes(Device::Cpu)));
        if needed > host_has {
            log::warn!(
                "the optimizer's state needs {needed} of host memory on {}, to offload or to save it, \
                 and the job has {host_has} there",
                self.binding.host
            );
        }
        (self.config.train.micro_batch_tokens, self.trains) = (Some(layout.micro_batch_tokens), trains);
    }

    pub fn packer(&self) -> Packer {
        let budget = self.config.train.micro_batch_tokens.expect("a micro-batch size was chosen");
        plan::packer(&self.config, &self.model, self.topology, budget)
    }

    /// A trainer with its weights loaded: the trained ones from `resumed` if there is one, and the rest from `source`.
    pub fn trainer(&self, source: &Source, resumed: Option<&Checkpoint>) -> Result<Trainer> {
        let (config, device) = (&self.config, self.binding.device);
        self.describe();
        let kernels = self.world.together("building the kernels", || {
            let kind = config.train.precision.dtype().expect("a precision was chosen").kind();
            device::set_deterministic(config.train.deterministic);
            let kernels = Kernels::new(config.train.kernels, device)?;
            // The CPU kernels are tested with the binary. The CUDA ones meet their compiler and card only now.
            if device.is_cuda() {
                cases::require(&kernels, Inputs { kind, device })?;
            }
            Ok(kernels)
        })?;
        let mut trainer = self.world.or_abort(Trainer::new(
            config,
            &self.model,
            self.topology,
            &*self.binding.backend,
            kernels,
            device,
            self.trains,
        ))?;
        self.world.together("loading the weights", || {
            let store = &trainer.store;
            store.load_frozen(&|piece, region| source.read(piece, region))?;
            match resumed {
                None => store.load_trained(State::Weight, &|piece, region| source.read(piece, region)),
                Some(checkpoint) => State::ALL.into_iter().try_for_each(|state| {
                    store.load_trained(state, &|piece, region| Ok(checkpoint.read(&piece.name, state, region)))
                }),
            }
        })?;
        trainer.store.publish();
        trainer.loss_scale = trainer
            .loss_scale
            .map(|first| resumed.and_then(|checkpoint| checkpoint.progress().loss_scale).unwrap_or(first));
        memory::release_freed_memory();
        Ok(trainer)
    }

    fn describe(&self) {
        let (size, train) = (self.topology.mesh.size, &self.config.train);
        log::info!(
            "{} on {} x {}: data {} (ZeRO {}), pipeline {}, tensor {}; threads a rank: {}; \
             micro-batches of up to {} tokens",
            train.precision,
            self.world.size,
            device::name(self.binding.device),
            size.data,
            self.topology.zero,
            size.pipeline,
            size.tensor,
            tch::get_num_threads(),
            self.packer().token_budget
        );
        if size.pipeline > 1 && self.topology.shards_gradients() {
            log::warn!(
                "ZeRO {} reduces gradients after every micro-batch, which is slow in a pipeline; \
                 ZeRO 1 does it once a step",
                self.topology.zero
            );
        }
    }
}
