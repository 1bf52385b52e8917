//! From a config to a run that is ready for its next step. All that can be refused is, before anything is written.

use std::path::Path;
use std::sync::Arc;

use tch::Kind;

use super::feed::Feed;
use super::inputs::Inputs;
use super::job::Job;
use super::lock::RunLock;
use super::metrics::Metrics;
use super::output::{self, Output};
use super::plan::{self, Rows};
use super::run::{Outcome, Run};
use super::stop::{self, StopConditions};
use super::{resume, warnings};
use crate::checkpoint::{Base, Checkpoints, Progress, Saver, Setting};
use crate::comm::{self, World};
use crate::config::{Config, Dtype};
use crate::data::{Order, Prepared, Split};
use crate::error::{Error, Result};
use crate::logging;
use crate::model::{Source, base_hash};
use crate::remote::Uploader;

pub struct Options {
    pub stop_after: Option<u64>,
    pub accept_changes: bool,
}

pub fn train(world: &World, config: &Config, options: &Options, mut conditions: StopConditions) -> Result<Outcome> {
    let run = world.together("checking the config", || {
        config.output.dir.as_deref().ok_or_else(|| Error::config("output.dir", "is required"))
    })?;
    let placement = comm::bind(world, config.train.device, config.parallel.backend)?;
    let lock = RunLock::acquire(world, run)?;
    let finished = world.on_leader("reading the run's state", || output::is_finished(run))?;
    if finished
        && world
            .on_leader("reading the run's config", || output::asks_for_the_same(run, config, options.accept_changes))?
    {
        return Ok(already_finished(run));
    }
    let uploader = world.together("checking the upload command", || {
        if world.is_leader() { Uploader::start(&config.remote, run) } else { Ok(None) }
    })?;

    let resumed = resume::find(world, run)?;
    let inputs = Inputs::open(
        world,
        config,
        &run.join("fetched"),
        resumed.as_ref().map(|resumed| resumed.pinned(config)).unwrap_or_default(),
    )?;
    let mut job = Job::new(world, placement, config, &inputs.model)?;
    let (data, validation) = (inputs.prepare(Split::Train)?, inputs.prepare_validation()?);
    let order = world.together("ordering the rows", || Order::new(config, data.rows))?;
    let source = inputs.source(resumed.is_none())?;
    let setting = setting(&job, &inputs, &source, &data)?;

    job.config.model.revision.clone_from(&inputs.folder.revision);
    resumed.iter().for_each(|resumed| resumed.repeat_choices(&mut job.config, &setting));
    job.choose(Rows::of(&data));
    let checkpoint = resumed.as_ref().map(|resumed| &resumed.checkpoint);
    if let Some(resumed) = &resumed {
        world.on_leader("comparing the settings", || {
            resumed.check_arithmetic(&job.config, &setting, options.accept_changes)?;
            resumed.checkpoint.check_fits(&job.model)
        })?;
    }
    let resumed_after = checkpoint.map(|checkpoint| checkpoint.progress().step);
    let (step, position) =
        (resumed_after.unwrap_or(0), checkpoint.map(|checkpoint| checkpoint.progress().position).unwrap_or_default());
    let total_steps = order.total_steps(&config.train, step, position).max(step);
    if finished && step == total_steps {
        return Ok(already_finished(run));
    }
    log::info!(
        "{} rows with {} tokens, {} of them labels; {total_steps} steps",
        data.rows,
        data.tokens,
        data.label_tokens
    );
    world.on_leader("looking at the head's rows", || warnings::untrained_head_rows(&inputs, &source, &data))?;
    let feed = world.together("opening the data", || {
        Feed::start(&data.path, order, position, job.dealer(), job.topology.mesh.at.data)
    })?;
    let trainer = job.trainer(&source, checkpoint)?;
    checkpoint.iter().for_each(|checkpoint| log::info!("resuming from {}", checkpoint.folder.display()));

    let output = Arc::new(Output {
        run: run.into(),
        config: job.config.clone(),
        total_steps,
        claim: lock.claim.clone(),
        uploader,
    });
    let metrics = world.together("opening the run's files", || {
        let begin = || output.begin(resumed_after, resumed.as_ref().map_or(&[], |resumed| &resumed.damaged));
        let metrics = world
            .is_leader()
            .then(|| begin().and_then(|()| Metrics::open(run, resumed_after, total_steps)))
            .transpose()?;
        logging::append_to(&run.join("train.log")).map(|()| metrics)
    })?;
    let allocation_left = world.on_leader("asking Slurm for the time limit", || Ok(stop::allocation_left()))?;
    conditions.limit_time(config.train.time_limit, allocation_left, plan::checkpoint_bytes(&job.model));
    let saver = Saver::new(
        world,
        Checkpoints::of_run(run),
        job.config.clone(),
        inputs.folder.clone(),
        data.template,
        output.clone(),
    );
    let progress = Progress { step, position, loss_scale: trainer.loss_scale, setting };
    Run {
        job: &job,
        trainer,
        feed,
        validation,
        saver,
        metrics,
        output,
        conditions,
        stop_after: options.stop_after,
        progress,
        saved_step: resumed_after,
    }
    .run()
}

fn already_finished(run: &Path) -> Outcome {
    log::info!("{} is finished already", run.display());
    Outcome::Finished
}

fn setting(job: &Job, inputs: &Inputs, source: &Source, data: &Prepared) -> Result<Setting> {
    let (world, operation) = (job.world, "hashing the model");
    let parts = world.share(operation, world.together(operation, || source.hash_part(world.rank, world.size))?);
    let dtype = match source.base_kind() {
        Some(Kind::BFloat16) => Dtype::Bf16,
        Some(Kind::Half) => Dtype::Fp16,
        _ => Dtype::Fp32,
    };
    let base = Base {
        folder: inputs.folder.dir.clone(),
        requested_revision: job.config.model.revision.clone(),
        hash: world.on_leader(operation, || base_hash(&inputs.folder, &parts))?,
        dtype,
    };
    Ok(Setting {
        mesh: job.topology.mesh.size,
        on_gpu: job.placement.device.is_cuda(),
        today: inputs.today.clone(),
        data_fingerprint: data.fingerprint.clone(),
        base,
        lora: job.model.lora.clone(),
    })
}
