//! The run's folder, apart from its metrics and checkpoints: its state, the exports and the uploads.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::lock::Claim;
use super::metrics;
use super::resume::{changed_keys, list_changes};
use super::status::{RunState, RunStatus};
use crate::checkpoint::{self, CONFIG_FILE, Checkpoint, Checkpoints, Hooks, MODEL_FOLDER};
use crate::config::Config;
use crate::error::{Error, FileContext, Result};
use crate::hub::Staged;
use crate::remote::Uploader;

const FINAL: &str = "final";

/// Only the leader's has an uploader, and only the leader calls its methods.
pub struct Output {
    pub run: PathBuf,
    pub config: Config,
    pub total_steps: u64,
    pub claim: Claim,
    pub uploader: Option<Uploader>,
}

/// Whether the folder holds a run that was trained and exported. Refuses one with files that are not ours to replace.
pub fn is_finished(run: &Path) -> Result<bool> {
    if let Some(status) = RunStatus::read(run)? {
        return Ok(status.state == RunState::Finished && run.join(FINAL).is_dir());
    }
    let has_checkpoints = !Checkpoints::of_run(run).steps()?.is_empty();
    match [CONFIG_FILE, metrics::FILE, FINAL].into_iter().find(|name| !has_checkpoints && run.join(name).exists()) {
        Some(name) => Err(Error::config(
            "output.dir",
            format!("{} is not a run's folder, and its {name} would be overwritten", run.display()),
        )),
        None => Ok(false),
    }
}

/// For a finished run: whether `config` asks for that same run. If not, it must have a checkpoint to go on from.
pub fn asks_for_the_same(run: &Path, config: &Config, accept_changes: bool) -> Result<bool> {
    let changes = changed_keys(&Config::load(&run.join(CONFIG_FILE), &[])?, config);
    match (changes.is_empty(), Checkpoints::of_run(run).steps()?.is_empty()) {
        (false, true) => Err(Error::input(
            run.display(),
            format!(
                "has a finished run with other settings and no checkpoint; use another output.dir:{}",
                list_changes(&changes)
            ),
        )),
        (same, no_checkpoints) => Ok(same && (no_checkpoints || !accept_changes)),
    }
}

impl Output {
    pub fn set_state(&self, state: RunState) -> Result<()> {
        self.claim.check()?;
        RunStatus::new(self.total_steps, state).write(&self.run)
    }

    /// Clears up after earlier jobs, and does what the last left undone for the checkpoint at `resumed_after`.
    pub fn begin(&self, resumed_after: Option<u64>, damaged: &[u64]) -> Result<()> {
        self.set_state(RunState::Running)?;
        Staged::write(&self.run.join(CONFIG_FILE), self.config.to_table().to_string().as_bytes())?;
        let checkpoints = Checkpoints::of_run(&self.run);
        checkpoints.remove_partial()?;
        damaged.iter().try_for_each(|&step| checkpoints.set_aside(step))?;
        resumed_after.map_or(Ok(()), |step| self.after_commit(&checkpoints.folder(step)))
    }

    fn export(&self, checkpoint: &Path, to: &Path) -> Result<()> {
        checkpoint::export(&Checkpoint::open(checkpoint)?, to, false, self.config.output.dtype)
    }

    fn upload(&self, path: &Path) {
        if let Some(uploader) = &self.uploader {
            uploader.send(path.strip_prefix(&self.run).expect("only the run's own files are uploaded"));
        }
    }

    pub fn finish(&self, step: u64) -> Result<()> {
        let folder = self.run.join(FINAL);
        self.claim.check()?;
        self.export(&Checkpoints::of_run(&self.run).folder(step), &folder)?;
        log::info!("the {} is in {}", if self.config.lora.is_some() { "adapter" } else { "model" }, folder.display());
        self.upload(&folder);
        // The run counts as finished only now, so that a job killed while uploading does so again.
        self.wait_for_uploads();
        self.set_state(RunState::Finished)
    }

    pub fn wait_for_uploads(&self) {
        self.uploader.iter().cloned().for_each(Uploader::finish);
    }
}

impl Hooks for Output {
    fn before_commit(&self) -> Result<()> {
        // A resume keeps the lines up to its checkpoint, so they must be as safe as it is.
        let path = self.run.join(metrics::FILE);
        File::open(&path).and_then(|file| file.sync_all()).while_trying("write", &path)?;
        self.claim.check()
    }

    fn after_commit(&self, checkpoint: &Path) -> Result<()> {
        let model = checkpoint.join(MODEL_FOLDER);
        if self.config.checkpoint.export && !model.exists() {
            self.export(checkpoint, &model)?;
        }
        self.upload(checkpoint);
        Ok(())
    }
}
