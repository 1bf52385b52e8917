//! The run's folder, apart from its metrics and checkpoints: its state, the exports and the uploads.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::resume::{changed_keys, list_changes};
use crate::checkpoint::{self, CONFIG_FILE, Checkpoint, Checkpoints, Hooks, MODEL_FOLDER};
use crate::config::Config;
use crate::error::{Error, FileContext, Result};
use crate::files::{self, Staged};
use crate::logging;
use crate::remote::Uploader;
use crate::run_dir::lock::{Claim, DELETION_GRACE};
use crate::run_dir::metrics::{self, Metrics};
use crate::run_dir::status::{self, RunState, RunStatus};
use crate::run_dir::tensorboard;
use crate::run_dir::{FINAL, LOG_FILE};

/// Names the `remote.dir` that the final model has reached.
const UPLOAD_RECEIPT: &str = ".final-uploaded";

/// Only rank 0's has an uploader, and only rank 0 calls its methods.
pub struct Output {
    pub run: PathBuf,
    pub config: Config,
    pub total_steps: u64,
    pub claim: Claim,
    pub uploader: Option<Uploader>,
}

/// What earlier jobs left in a run's folder.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Past {
    /// Nothing, or a run with steps or an export still to do.
    Unfinished,
    Finished,
    /// Finished with this config's settings, and its checkpoints deleted since.
    Archived,
}

/// Refuses a folder that going on would lose something in.
pub fn look_back(run: &Path, config: &Config) -> Result<Past> {
    let (checkpoints, refuse) = (Checkpoints::of_run(run), |problem: String| {
        Err(Error::config("output.dir", format!("{} {problem}", run.display())))
    });
    let (state, has_checkpoints) = (RunStatus::read(run)?.map(|status| status.state), !checkpoints.steps()?.is_empty());
    let foreign = [CONFIG_FILE, metrics::FILE, FINAL].into_iter().find(|name| run.join(name).exists());
    if let Some(name) = foreign.filter(|_| state.is_none() && !has_checkpoints) {
        return refuse(format!("is not a run's folder, and its {name} would be overwritten"));
    }
    let exported_with = (state == Some(RunState::Finished) && run.join(FINAL).is_dir())
        .then(|| Config::load(&run.join(CONFIG_FILE), &[]))
        .transpose()?;
    match exported_with.filter(|old| old.output.dtype == config.output.dtype).map(|old| changed_keys(&old, config)) {
        Some(_) if has_checkpoints => Ok(Past::Finished),
        Some(changes) if changes.is_empty() => Ok(Past::Archived),
        Some(changes) => {
            refuse(format!("has a finished run with other settings and no checkpoint:{}", list_changes(&changes)))
        }
        None if !has_checkpoints && matches!(state, Some(RunState::Stopped | RunState::Finished)) => {
            refuse("has a run whose checkpoints are gone; to start again, remove it or use another folder".into())
        }
        None => Ok(Past::Unfinished),
    }
}

/// Removes what killed jobs left half written. Only the holder of the run's lock may call this.
pub fn remove_leftovers(run: &Path, config: &Config) -> Result<()> {
    files::remove_staged(run);
    // A cache anywhere else may have another job writing to it.
    if let (Some(Ok(cache)), Ok(run)) = (config.data.cache_dir.as_ref().map(fs::canonicalize), run.canonicalize())
        && cache.starts_with(run)
    {
        files::remove_staged(&cache);
    }
    files::remove_staged(&run.join(tensorboard::FOLDER));
    checkpoint::remove_unfinished_export(&run.join(FINAL));
    Checkpoints::of_run(run).remove_partial()
}

/// Uploads the final model unless an earlier job did, to the same place. Ends the uploader.
pub fn upload_final(run: &Path, config: &Config, uploader: Option<Uploader>) {
    let (Some(uploader), Some(place)) = (uploader, &config.remote.dir) else { return };
    let receipt = run.join(UPLOAD_RECEIPT);
    if !fs::read_to_string(&receipt).is_ok_and(|uploaded_to| uploaded_to == *place) {
        uploader.send(FINAL.as_ref());
    }
    if uploader.finish().is_some_and(|last| last == Path::new(FINAL))
        && let Err(error) = Staged::write(&receipt, place.as_bytes())
    {
        log::warn!("{error}; the next job will upload {FINAL} again");
    }
}

impl Output {
    pub fn set_state(&self, state: RunState) -> Result<()> {
        self.claim.write_status(RunStatus::new(self.total_steps, state))
    }

    fn write_config(&self) -> Result<()> {
        Staged::write(&self.run.join(CONFIG_FILE), self.config.to_table().to_string().as_bytes())
    }

    /// Clears up after earlier jobs, and does what the last left undone for the checkpoint at `resumed_after`.
    pub fn begin(&self, resumed_after: Option<u64>, damaged: &[u64]) -> Result<()> {
        self.set_state(RunState::Running)?;
        self.write_config()?;
        let checkpoints = Checkpoints::of_run(&self.run);
        let last_model = self.run.join(FINAL);
        if let Some(step) = resumed_after.filter(|&step| step < self.total_steps && last_model.exists()) {
            // The run goes on past the model that it once ended with.
            let kept = checkpoint::set_aside(&last_model, "earlier")?;
            log::info!("training on from step {step}; the earlier {FINAL} is now {}", kept.display());
        }
        for &step in damaged {
            checkpoint::set_aside(&checkpoints.folder(step), "damaged")?;
        }
        checkpoints.rotate(self.config.checkpoint.keep)?;
        resumed_after.map_or(Ok(()), |step| self.after_commit(&checkpoints.folder(step)))
    }

    /// Puts back the run's files that were moved or deleted under it. It fails only if the folder is no longer ours.
    pub fn restore_files(&self, metrics: &mut Metrics) -> Result<()> {
        let is_missing = |name: &str| !self.run.join(name).exists();
        if metrics.journals().iter().any(|journal| !journal.is_in_place())
            || [status::FILE, CONFIG_FILE, LOG_FILE].into_iter().any(is_missing)
        {
            std::thread::sleep(DELETION_GRACE);
        }
        self.claim.check()?;
        let mut outcomes = Vec::new();
        if is_missing(LOG_FILE) {
            outcomes.push(logging::append_to(&self.run.join(LOG_FILE)));
        }
        if is_missing(status::FILE) {
            outcomes.push(self.set_state(RunState::Running));
        }
        if is_missing(CONFIG_FILE) {
            outcomes.push(self.write_config());
        }
        outcomes.extend(metrics.journals().map(|journal| journal.restore()));
        outcomes.into_iter().filter_map(Result::err).for_each(|error| log::warn!("{error}"));
        Ok(())
    }

    fn export(&self, checkpoint: &Path, to: &Path) -> Result<()> {
        checkpoint::export(&Checkpoint::open(checkpoint)?, to, false, self.config.output.dtype)
    }

    /// Returns false if the checkpoint of `step` was deleted before it was all read.
    pub fn export_final(&self, step: u64) -> Result<bool> {
        let (checkpoint, folder) = (Checkpoints::of_run(&self.run).folder(step), self.run.join(FINAL));
        self.claim.check()?;
        // There is none unless an earlier model was uploaded.
        drop(fs::remove_file(self.run.join(UPLOAD_RECEIPT)));
        if let Err(error) = self.export(&checkpoint, &folder) {
            self.claim.check()?;
            return if checkpoint::is_still_whole(&checkpoint)? { Err(error) } else { Ok(false) };
        }
        log::info!("the {} is in {}", if self.config.lora.is_some() { "adapter" } else { "model" }, folder.display());
        Ok(true)
    }

    pub fn finish(&self) -> Result<()> {
        self.set_state(RunState::Finished)?;
        upload_final(&self.run, &self.config, self.uploader.clone());
        Ok(())
    }

    pub fn wait_for_uploads(&self) {
        self.uploader.clone().map(Uploader::finish);
    }
}

impl Hooks for Output {
    fn may_write(&self) -> Result<()> {
        self.claim.check()
    }

    fn before_commit(&self) -> Result<()> {
        // A resume keeps the lines up to its checkpoint, so they must be as safe as it is.
        let path = self.run.join(metrics::FILE);
        match File::open(&path).and_then(|file| file.sync_all()) {
            // It has gone since this save began, and the next puts it back.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            synced => synced.while_trying("write", &path),
        }
    }

    fn after_commit(&self, checkpoint: &Path) -> Result<()> {
        let model = checkpoint.join(MODEL_FOLDER);
        if self.config.checkpoint.export && !model.exists() {
            self.export(checkpoint, &model)?;
        }
        if let Some(uploader) = &self.uploader {
            uploader.send(checkpoint.strip_prefix(&self.run).expect("checkpoints are in the run's folder"));
        }
        Ok(())
    }
}
