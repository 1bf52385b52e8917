//! From a config to a run that is ready for its next step. Every refusal comes before the run's files change.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::Kind;

use super::feed::Feed;
use super::inputs::{self, Inputs};
use super::job::{Job, Workload};
use super::output::{self, Output, Past};
use super::resume::{Resumed, Search, Terms, changed_keys};
use super::run::{Outcome, Run};
use super::stop::{SaveSize, StopConditions};
use super::trainer::Trainer;
use super::{frozen_head, slurm};
use crate::checkpoint::{Base, Checkpoints, Progress, Provenance, Saver};
use crate::comm::{self, Binding, World};
use crate::config::{Config, Dtype};
use crate::data::{Order, Position, Prepared, RULES_VERSION, Split};
use crate::error::{Error, Result};
use crate::hub::{SideFiles, side_files};
use crate::logging;
use crate::model::{Source, base_hash};
use crate::plan::{self, RowLengths};
use crate::remote::{Patience, Uploader};
use crate::run_dir::LOG_FILE;
use crate::run_dir::lock::RunLock;
use crate::run_dir::metrics::Metrics;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub stop_after: Option<u64>,
    pub accept_changes: bool,
}

/// What a job has found out before it allocates, or writes more than caches and downloads.
struct Survey<'a> {
    job: Job<'a>,
    inputs: Inputs<'a>,
    data: Prepared,
    validation: Option<Prepared>,
    order: Order,
    source: Source,
    resumed: Option<Resumed>,
    progress: Progress,
    total_steps: u64,
}

/// A survey's run, in memory.
struct Loaded {
    trainer: Trainer,
    feed: Feed,
    /// Empty on all ranks but rank 0.
    base_files: SideFiles,
}

pub fn train(world: &World, config: &Config, options: &Options, mut conditions: StopConditions) -> Result<Outcome> {
    let flags = world.all_gather("comparing the flags", *options);
    let run = world.together("checking the config", || {
        if flags[0] != *options {
            return Err(Error::Refused("the ranks disagree on --stop-after or --accept-changes".into()));
        }
        config.output.dir.as_deref().ok_or_else(|| Error::config("output.dir", "is required"))
    })?;
    let mut binding = comm::bind(world, config.train.device, config.parallel.backend)?;
    let lock = RunLock::acquire(world, run)?;
    let past = world.on_rank_zero("reading the run's state", || {
        let past = output::look_back(run, config);
        match &lock {
            // First of all, since they may be what has filled the disk.
            Ok(_) if past.is_ok() => output::remove_leftovers(run, config).and(past),
            Err(unwritable) if matches!(past, Ok(Past::Unfinished)) => Err(unwritable.clone().into()),
            _ => past,
        }
    })?;
    conditions.limit_allocation(slurm::deadline(world)?);
    let patience = Patience { timeout: config.parallel.timeout.0, deadline: conditions.upload_deadline() };
    let uploader = world.together("checking the upload command", || {
        if world.is_rank_zero() { Uploader::start(&config.remote, run, patience) } else { Ok(None) }
    })?;
    if past != Past::Archived {
        // A finished run is surveyed too, so that edited data is refused rather than passed over.
        let terms = Terms {
            accept_changes: options.accept_changes,
            finished: past == Past::Finished,
            read_only: lock.is_err(),
        };
        let may_train = !terms.finished || terms.accept_changes;
        let mut search = Search::start(world, run)?;
        loop {
            let resumed = search.candidate(may_train)?;
            let survey =
                Survey::take(world, binding, config, run, resumed, terms).inspect_err(|_| search.name_faults())?;
            let has_work =
                |survey: &Survey| !terms.finished || (may_train && survey.progress.step < survey.total_steps);
            let Some(survey) = survey.filter(has_work) else { break };
            let claim = lock.as_ref().map(|lock| lock.claim.clone()).map_err(|unwritable| unwritable.clone().into());
            let claim = world.report_once(claim)?;
            let loaded = survey.load().inspect_err(|_| search.name_faults())?;
            let damage = match &survey.resumed {
                Some(resumed) => resumed.checkpoint.find_damage(world).inspect_err(|_| search.name_faults())?,
                None => None,
            };
            let Some(fault) = damage else {
                let (config, total_steps) = (survey.job.config.clone(), survey.total_steps);
                let output = Output { run: run.into(), config, total_steps, claim, uploader };
                return survey.start(loaded, &search.settle(), output, conditions, options.stop_after);
            };
            // An earlier checkpoint may have other settings, so it gets a survey of its own.
            search.pass_over(fault);
            binding = survey.job.binding;
        }
        search.settle();
    }
    log::info!("{} is finished already", run.display());
    world.patiently("uploading the model", || output::upload_final(run, config, uploader));
    Ok(Outcome::Finished)
}

impl<'a> Survey<'a> {
    /// `None` for a finished run whose inputs could not be prepared, and need not be.
    fn take(
        world: &'a World,
        binding: Binding,
        config: &'a Config,
        run: &Path,
        resumed: Option<Resumed>,
        terms: Terms,
    ) -> Result<Option<Self>> {
        // A read-only folder cannot take new copies, and remote files are never compared with their copies anyway.
        let is_unchanged = resumed.as_ref().is_some_and(|resumed| changed_keys(&resumed.config, config).is_empty());
        if terms.finished && terms.read_only && is_unchanged && inputs::any_remote(config) {
            return Ok(None);
        }
        let pinned = resumed.as_ref().map(|resumed| resumed.pinned(config)).unwrap_or_default();
        let inputs = Inputs::open(world, config, &run.join("fetched"), pinned)?;
        let mut job = Job::new(world, binding, config, &inputs.model)?;
        let excuse = |error: Error| match &resumed {
            Some(resumed) => resumed.excuse_data(error, config, terms),
            None => Err(error),
        };
        let prepare = |split| inputs.prepare_or(split, excuse);
        let Some(data) = prepare(Split::Train)? else { return Ok(None) };
        let validation = match config.data.validation.is_some().then(|| prepare(Split::Validation)).transpose()? {
            Some(None) => return Ok(None),
            prepared => prepared.flatten(),
        };
        let order = world.together("ordering the rows", || match Order::new(config, data.rows) {
            Ok(order) => Ok(Some(order)),
            Err(error) => excuse(error).map(|()| None),
        })?;
        let Some(order) = order else { return Ok(None) };
        let source = inputs.source(resumed.is_none())?;
        let setting = setting(&job, &inputs, &source, &data)?;

        job.config.model.revision.clone_from(&inputs.folder.revision);
        let mut workload = Workload::training(RowLengths::of(&data));
        workload.validation = validation.as_ref().map(RowLengths::of);
        if let Some(resumed) = &resumed {
            job.config.train.precision = resumed.precision(config);
            workload.earlier_micro_batch_tokens = resumed.micro_batch_tokens(config, &setting);
        }
        job.choose(workload);
        let mut progress = Progress { step: 0, position: Position::default(), loss_scale: None, setting };
        if let Some(resumed) = &resumed {
            world.on_rank_zero("comparing the settings", || {
                resumed.check_settings(&job.config, &progress.setting, terms)?;
                resumed.checkpoint.check_fits(&job.model)
            })?;
            progress = Progress { setting: progress.setting, ..resumed.checkpoint.progress().clone() };
        }
        let total_steps = order.total_steps(&config.train, progress.step, progress.position).max(progress.step);
        Ok(Some(Self { job, inputs, data, validation, order, source, resumed, progress, total_steps }))
    }

    fn load(&self) -> Result<Loaded> {
        let Self { job, inputs, data, source, .. } = self;
        let world = job.world;
        log::info!("rows: {}, steps: {}", data.rows, self.total_steps);
        let base_files = world.together("reading the model's other files", || {
            if !world.is_rank_zero() {
                return Ok(SideFiles::new());
            }
            let template = frozen_head::check(inputs, source, data)?;
            side_files(&inputs.folder, template.as_ref())
        })?;
        let feed = world.together("opening the data", || {
            Feed::start(&data.path, self.order.clone(), self.progress.position, job.packer(), job.topology.mesh.at.data)
        })?;
        let trainer = job.trainer(source, self.resumed.as_ref().map(|resumed| &resumed.checkpoint))?;
        Ok(Loaded { trainer, feed, base_files })
    }

    /// `damaged` has the steps of the checkpoints that were passed over.
    fn start(
        self,
        Loaded { trainer, feed, base_files }: Loaded,
        damaged: &[u64],
        output: Output,
        mut conditions: StopConditions,
        stop_after: Option<u64>,
    ) -> Result<Outcome> {
        let Self { job, validation, resumed, progress, total_steps, .. } = self;
        let (world, output) = (job.world, Arc::new(output));
        let checkpoint = resumed.as_ref().map(|resumed| &resumed.checkpoint);
        checkpoint.iter().for_each(|checkpoint| log::info!("resuming from {}", checkpoint.folder.display()));

        let saved_step = checkpoint.map(|_| progress.step);
        let metrics = world.together("opening the run's files", || {
            let begin = || {
                output.begin(saved_step, damaged)?;
                Metrics::open(&output.run, saved_step, total_steps)
            };
            let metrics = world.is_rank_zero().then(begin).transpose()?;
            logging::append_to(&output.run.join(LOG_FILE)).map(|()| metrics)
        })?;
        conditions.limit_time(job.config.train.time_limit, save_size(&job, &progress.setting));
        let saver = Saver::new(world, Checkpoints::of_run(&output.run), job.config.clone(), base_files, output.clone());
        Run { job: &job, trainer, feed, validation, saver, metrics, output, conditions, stop_after, progress }.run()
    }
}

fn save_size(job: &Job, setting: &Provenance) -> SaveSize {
    // An export reads each weight in fp32, and writes it in its own type.
    let exported = job.config.output.dtype.unwrap_or(setting.base.dtype).kind().elt_size_in_bytes();
    let export = job.model.parameters.trained_elements() * (size_of::<f32>() + exported);
    SaveSize {
        shards: plan::checkpoint_bytes(&job.model),
        export: if job.config.checkpoint.export { export as u64 } else { 0 },
    }
}

fn setting(job: &Job, inputs: &Inputs, source: &Source, data: &Prepared) -> Result<Provenance> {
    let dtype = match source.base_kind() {
        Some(Kind::BFloat16) => Dtype::Bf16,
        Some(Kind::Half) => Dtype::Fp16,
        _ => Dtype::Fp32,
    };
    let base = Base {
        folder: inputs.folder.dir.clone(),
        requested_revision: job.config.model.revision.clone(),
        hash: base_hash(job.world, &inputs.folder, source)?,
        dtype,
    };
    Ok(Provenance {
        mesh: job.topology.mesh.size,
        on_gpu: job.binding.device.is_cuda(),
        today: inputs.today.clone(),
        data_fingerprint: data.summary.fingerprint.clone(),
        data_rules: RULES_VERSION,
        base,
        lora: job.model.lora.clone(),
    })
}
