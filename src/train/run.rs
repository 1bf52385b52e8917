//! The training loop. Every decision in it is taken by all ranks alike.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::feed::Feed;
use super::job::Job;
use super::output::Output;
use super::stop::{Cause, StopConditions};
use super::trainer::Trainer;
use super::validate::validate;
use super::warnings;
use crate::checkpoint::{Progress, Saver};
use crate::comm::World;
use crate::data::Prepared;
use crate::device::{Stopwatch, memory};
use crate::error::{Error, Result};
use crate::optim::learning_rate;
use crate::run_dir::metrics::{Metrics, StepRecord};
use crate::run_dir::status::RunState;

/// Enough for a save that fails and a checkpoint that is deleted. More would only spend the allocation.
const MAX_LOOKS_FOR_LAST_CHECKPOINT: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Finished,
    /// With a good checkpoint.
    Stopped(Cause),
}

pub struct Run<'a> {
    pub job: &'a Job<'a>,
    pub trainer: Trainer,
    pub feed: Feed,
    pub validation: Option<Prepared>,
    pub saver: Saver<'a>,
    /// On rank 0.
    pub metrics: Option<Metrics>,
    pub output: Arc<Output>,
    pub conditions: StopConditions,
    pub stop_after: Option<u64>,
    pub progress: Progress,
}

/// What one rank knows between steps; or, combined, what they all do.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Vote {
    stop: Option<Cause>,
    saver_ready: bool,
    save_overdue: bool,
    peak_memory_bytes: u64,
    computed_tokens: usize,
}

impl Vote {
    /// This rank's view, before work that takes about `next`.
    fn new(conditions: &StopConditions, saver: &Saver, next: Duration) -> Self {
        Self {
            stop: conditions.cause(next, saver.times()),
            saver_ready: saver.is_ready(),
            save_overdue: false,
            peak_memory_bytes: 0,
            computed_tokens: 0,
        }
    }

    fn count(self, world: &World) -> Self {
        let combine = |a: Self, b: Self| Self {
            stop: a.stop.or(b.stop),
            saver_ready: a.saver_ready && b.saver_ready,
            save_overdue: a.save_overdue || b.save_overdue,
            peak_memory_bytes: a.peak_memory_bytes.max(b.peak_memory_bytes),
            computed_tokens: a.computed_tokens + b.computed_tokens,
        };
        world.all_gather("agreeing on the next step", self).into_iter().reduce(combine).expect("this rank voted")
    }
}

impl Run<'_> {
    pub fn run(mut self) -> Result<Outcome> {
        let (world, first_step) = (self.job.world, self.progress.step);
        let outcome = self.train().and_then(|outcome| self.keep_result(outcome).map(|()| outcome));
        // A save under way is worth finishing whatever else went wrong.
        let saved = self.saver.finish();
        let Self { output, progress: Progress { step, .. }, trainer, metrics, .. } = self;
        drop((trainer, metrics));
        let conclude = |outcome| match outcome {
            Outcome::Finished => output.finish(),
            Outcome::Stopped(cause) => {
                log::info!("stopped after step {step} ({}); the same command goes on from there", cause.name());
                output.set_state(RunState::Stopped)?;
                cause.report_to_script(step - first_step).inspect(|()| output.wait_for_uploads())
            }
        };
        let result = saved
            .and(outcome)
            .and_then(|outcome| world.on_rank_zero("concluding the run", || conclude(outcome)).map(|()| outcome));
        if result.is_err() && world.is_rank_zero() {
            // The failure itself has been printed, and may well be what keeps this from being written.
            drop(output.set_state(RunState::Failed));
        }
        result
    }

    fn train(&mut self) -> Result<Outcome> {
        let (world, settings, total) = (self.job.world, &self.job.config.checkpoint, self.output.total_steps);
        let mut starts_validated = world.on_rank_zero("reading the metrics", || {
            Ok(self.metrics.as_ref().is_some_and(|metrics| metrics.starts_validated))
        })?;
        let (mut last_save, saving, mut stop) = (Instant::now(), Stopwatch::new(tch::Device::Cpu), None);
        loop {
            // A step is saved before it is validated, so a stop need not wait: the next job validates instead.
            let (step, validated) = (self.progress.step, std::mem::take(&mut starts_validated));
            if self.validation_is_due() && !validated {
                stop = if stop.is_none() { self.validate()? } else { stop };
            } else if step == total {
                stop = None;
            }
            if let Some(cause) =
                stop.or(self.stop_after.filter(|&last| step >= last && step < total).map(|_| Cause::StopAfter))
            {
                return Ok(Outcome::Stopped(cause));
            }
            if step == total {
                return Ok(Outcome::Finished);
            }

            let vote = self.step(&saving, last_save.elapsed() >= settings.every.0)?;
            let by_step = settings.every_steps.is_some_and(|every| self.progress.step.is_multiple_of(every));
            if vote.save_overdue || by_step || self.saver.owes_save() || self.ends_epoch_or_run() {
                saving.time(|| self.save())?;
                last_save = Instant::now();
            } else if vote.saver_ready {
                saving.time(|| self.saver.advance())?;
            }
            stop = vote.stop;
        }
    }

    fn ends_epoch_or_run(&self) -> bool {
        self.progress.position.rows == 0 || self.progress.step == self.output.total_steps
    }

    fn validation_is_due(&self) -> bool {
        let (step, train) = (self.progress.step, &self.job.config.train);
        let periodic = train.validate_every_steps.is_some_and(|every| step.is_multiple_of(every));
        self.validation.is_some() && if step == 0 { train.validate_first } else { periodic || self.ends_epoch_or_run() }
    }

    /// Makes sure of a checkpoint of the last step, and of a finished run's export. The weights are still in memory,
    /// so a checkpoint that was deleted meanwhile is simply saved again.
    fn keep_result(&mut self, outcome: Outcome) -> Result<()> {
        let (world, step) = (self.job.world, self.progress.step);
        for _ in 0..MAX_LOOKS_FOR_LAST_CHECKPOINT {
            if !self.saver.has_checkpoint(step)? {
                self.save()?;
            } else if outcome != Outcome::Finished
                || world.on_rank_zero("exporting the model", || self.output.export_final(step))?
            {
                return self.restore_files();
            }
        }
        let run = self.output.run.display();
        world.report_once(Err(Error::Failed(format!("the checkpoint of step {step} keeps vanishing from {run}"))))
    }

    fn restore_files(&mut self) -> Result<()> {
        self.job.world.together("checking the run's files", || {
            self.metrics.as_mut().map_or(Ok(()), |metrics| self.output.restore_files(metrics))
        })
    }

    fn save(&mut self) -> Result<()> {
        self.saver.finish()?;
        self.restore_files()?;
        self.saver.begin(Progress { loss_scale: self.trainer.loss_scale, ..self.progress.clone() }, &self.trainer.store)
    }

    /// Returns the cause of a stop that cut it short.
    fn validate(&mut self) -> Result<Option<Cause>> {
        let Some(data) = &self.validation else { return Ok(None) };
        let (world, mut stop, mut batch_started) = (self.job.world, None, Instant::now());
        let validation = validate(self.job, &mut self.trainer, data, || {
            let batch_took = std::mem::replace(&mut batch_started, Instant::now()).elapsed();
            let vote = Vote::new(&self.conditions, &self.saver, batch_took).count(world);
            stop = vote.stop;
            if vote.saver_ready { self.saver.advance() } else { Ok(()) }.map(|()| stop.is_none())
        })?;
        if let Some((metrics, validation)) = self.metrics.as_mut().zip(validation) {
            world.or_abort(metrics.validation(self.progress.step, validation))?;
        }
        Ok(stop)
    }

    /// `saving` times all that saving holds training up for.
    fn step(&mut self, saving: &Stopwatch, save_overdue: bool) -> Result<Vote> {
        let Job { world, config, topology, model, .. } = self.job;
        let (step, started, saved_before) = (self.progress.step + 1, Instant::now(), saving.take());
        let (packed, position) = world.or_abort(self.feed.next())?;
        let (data_seconds, lr) =
            (started.elapsed().as_secs_f64(), learning_rate(&config.optimizer, step, self.output.total_steps));
        let result = self.trainer.step(step, lr, &packed, || saving.time(|| self.saver.wait_for_buffers()));
        let result = world.report_once(result)?;
        let (took, saved_during) = (started.elapsed(), saving.take());
        (self.progress.step, self.progress.position) = (step, position);

        if world.is_rank_zero() {
            // A job that was frozen for a minute may have been replaced, and must then write nothing more.
            world.or_abort(self.output.claim.check_leniently())?;
        }
        let feeds_first_layer = topology.mesh.at.tensor == 0 && topology.mesh.at.pipeline == 0;
        let computed_tokens =
            packed.micro_batches.iter().filter(|_| feeds_first_layer).map(|batch| batch.tokens.len()).sum();
        let peak_memory_bytes = memory::peak_bytes(self.trainer.device);
        let vote =
            Vote { save_overdue, peak_memory_bytes, computed_tokens, ..Vote::new(&self.conditions, &self.saver, took) }
                .count(world);
        if let Some(metrics) = &mut self.metrics {
            let not_compute = result.communication_seconds + result.optimizer_seconds + data_seconds + saved_during;
            world.or_abort(metrics.step(&StepRecord {
                step,
                epoch: position.epochs + u64::from(position.rows > 0),
                loss: result.metrics.loss,
                grad_norm: result.grad_norm,
                lr,
                accuracy: result.metrics.accuracy,
                tokens: packed.tokens,
                label_tokens: packed.label_tokens,
                computed_tokens: vote.computed_tokens,
                seconds: took.as_secs_f64(),
                compute_seconds: (took.as_secs_f64() - not_compute).max(0.0),
                communication_seconds: result.communication_seconds,
                optimizer_seconds: result.optimizer_seconds,
                data_seconds,
                save_seconds: saved_before + saved_during,
                peak_memory_bytes: vote.peak_memory_bytes,
                loss_scale: self.trainer.loss_scale.map(|scale| scale.value),
            }))?;
            if step == 1 {
                warnings::loss_of_random_weights(config, &model.spec, result.metrics.loss);
            }
        }
        Ok(vote)
    }
}
