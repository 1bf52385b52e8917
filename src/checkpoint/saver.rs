//! Saving beside training. Each rank writes its shard on a thread; when all have, rank 0 commits on one.
//!
//! A save that fails is owed, and the run makes another: the fault may have passed, or someone may have deleted the
//! folder that it was going to. A second failure in a row ends the job.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::folder::sync_folder;
use super::manifest::{Manifest, StoredBoxes, StoredFile};
use super::shard::{Index, Snapshot};
use super::{BASE_FOLDER, CONFIG_FILE, Checkpoints, Progress, is_still_whole};
use crate::comm::World;
use crate::config::Config;
use crate::error::{FileContext, Result};
use crate::files::{self, Staged};
use crate::hub::SideFiles;
use crate::parallel::zero::Store;

/// What the run adds to a commit. Called on rank 0, on any thread.
pub trait Hooks: Send + Sync {
    /// Fails if the run's folder is no longer this job's, which ends the job.
    fn may_write(&self) -> Result<()>;
    /// An error here leaves the checkpoint uncommitted.
    fn before_commit(&self) -> Result<()>;
    fn after_commit(&self, checkpoint: &Path) -> Result<()>;
}

pub struct Saver<'a> {
    world: &'a World,
    committer: Arc<Committer>,
    phase: Phase,
    /// Closes when the writer has read the optimizer's own buffers.
    reading_live: Option<Receiver<()>>,
    /// Tells the writer to stop sparing the cores: training is waiting for it, or has no use for them.
    hurry: Arc<AtomicBool>,
    longest_write: Option<Duration>,
    longest_commit: Option<Duration>,
    last_failed: bool,
}

/// The longest that each part of a save has taken, once it has been timed.
#[derive(Clone, Copy, Default)]
pub struct SaveTimes {
    /// Of this rank's shard.
    pub write: Option<Duration>,
    /// With all that follows it: removing old checkpoints, and the export.
    pub commit: Option<Duration>,
    /// Whether a save is under way, which the next must wait for.
    pub under_way: bool,
}

enum Phase {
    Idle,
    Writing(Box<Progress>, JoinHandle<Result<(Index, Duration)>>),
    /// With the step. Only rank 0 has a thread.
    Committing(u64, Option<JoinHandle<Result<Duration>>>),
}

struct Committer {
    checkpoints: Checkpoints,
    config: Config,
    /// Read once, so that no save depends on the base's folder. Empty on all ranks but rank 0.
    base: SideFiles,
    hooks: Arc<dyn Hooks>,
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().expect("a panic ends the job before its thread")
}

/// All ranks make the same calls, in the same order.
impl<'a> Saver<'a> {
    pub fn new(
        world: &'a World,
        checkpoints: Checkpoints,
        config: Config,
        base: SideFiles,
        hooks: Arc<dyn Hooks>,
    ) -> Self {
        let committer = Arc::new(Committer { checkpoints, config, base, hooks });
        Self {
            world,
            committer,
            phase: Phase::Idle,
            reading_live: None,
            hurry: Arc::default(),
            longest_write: None,
            longest_commit: None,
            last_failed: false,
        }
    }

    pub fn times(&self) -> SaveTimes {
        SaveTimes { write: self.longest_write, commit: self.longest_commit, under_way: !self.is_idle() }
    }

    fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    /// Whether the last save failed, and no other has been started.
    pub fn owes_save(&self) -> bool {
        self.last_failed && self.is_idle()
    }

    /// Finishes the save under way, and then looks on the disk for a whole checkpoint of `step`.
    pub fn has_checkpoint(&mut self, step: u64) -> Result<bool> {
        self.finish()?;
        let Committer { checkpoints, hooks, .. } = &*self.committer;
        self.world.on_rank_zero("looking for the last checkpoint", || {
            hooks.may_write()?;
            is_still_whole(&checkpoints.folder(step))
        })
    }

    /// Starts a save, once the one before is committed.
    pub fn begin(&mut self, progress: Progress, store: &Store) -> Result<()> {
        self.finish()?;
        let started = Instant::now();
        let (snapshot, (reading, released)) = (Snapshot::of(store), mpsc::channel::<()>());
        self.reading_live = snapshot.is_live.then_some(released);
        let (checkpoints, step, rank) = (self.committer.checkpoints.clone(), progress.step, self.world.rank);
        // Beside a GPU the cores are free, so the writer need not spare them.
        self.hurry.store(!snapshot.is_live, Ordering::Relaxed);
        let hurry = self.hurry.clone();
        let write = move || {
            let index = snapshot.write(&checkpoints.create_partial(step)?, rank, &hurry, || drop(reading))?;
            Ok((index, started.elapsed()))
        };
        self.phase = Phase::Writing(Box::new(progress), std::thread::spawn(write));
        Ok(())
    }

    /// Returns when the weights and moments may change again.
    pub fn wait_for_buffers(&mut self) {
        self.hurry.store(true, Ordering::Relaxed);
        let released = self.reading_live.take();
        if matches!(self.phase, Phase::Writing(..)) {
            self.world.patiently("waiting for a checkpoint's writer", || released.map(|released| released.recv()));
        }
    }

    /// Whether this rank has something for [`Saver::advance`] to pick up without waiting.
    pub fn is_ready(&self) -> bool {
        match &self.phase {
            Phase::Idle => false,
            Phase::Writing(_, thread) => thread.is_finished(),
            Phase::Committing(_, thread) => thread.as_ref().is_none_or(JoinHandle::is_finished),
        }
    }

    /// Waits for the current phase of a save, and starts the next.
    pub fn advance(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.phase, Phase::Idle) {
            Phase::Idle => {}
            Phase::Writing(progress, thread) => {
                self.hurry.store(true, Ordering::Relaxed);
                let step = progress.step;
                let Some((index, took)) = self.settle("writing a checkpoint", step, || join(thread))? else {
                    return Ok(());
                };
                self.longest_write = self.longest_write.max(Some(took));
                let (shards, committer) =
                    (self.world.gather("listing a checkpoint's boxes", index), self.committer.clone());
                let commit = move || {
                    let started = Instant::now();
                    committer.commit(*progress, shards).map(|()| started.elapsed())
                };
                self.phase = Phase::Committing(step, self.world.is_rank_zero().then(|| std::thread::spawn(commit)));
            }
            Phase::Committing(step, thread) => {
                const OPERATION: &str = "committing a checkpoint";
                if let Some(took) = self.settle(OPERATION, step, || thread.map(join).transpose())? {
                    self.longest_commit = self.longest_commit.max(self.world.all_gather(OPERATION, took)[0]);
                    self.last_failed = false;
                }
            }
        }
        Ok(())
    }

    /// Waits for a phase of the save of `step` on all ranks. `None` if it failed on any, and another save is owed.
    fn settle<T>(&mut self, operation: &'static str, step: u64, wait: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let world = self.world;
        let outcome = world.patiently(operation, wait);
        let Some(fault) = world.first_fault(operation, outcome.as_ref().err()) else { return outcome.map(Some) };
        let is_committed = world.on_rank_zero(operation, || self.committer.clear_failed_save(step))?;
        // If the checkpoint is whole, what failed is its export, and another save would not help.
        if is_committed || std::mem::replace(&mut self.last_failed, true) {
            return world.together(operation, || outcome).map(Some);
        }
        log::warn!("the save of step {step} failed, and will be made again: {fault}");
        Ok(None)
    }

    pub fn finish(&mut self) -> Result<()> {
        while !self.is_idle() {
            self.advance()?;
        }
        Ok(())
    }
}

impl Committer {
    /// Gives a failed save's space back. Returns whether it had been committed, and is whole, all the same.
    fn clear_failed_save(&self, step: u64) -> Result<bool> {
        self.hooks.may_write()?;
        files::discard(&self.checkpoints.partial(step));
        is_still_whole(&self.checkpoints.folder(step))
    }

    fn commit(&self, progress: Progress, shards: Vec<Index>) -> Result<()> {
        let step = progress.step;
        self.hooks.may_write()?;
        self.hooks.before_commit()?;
        self.complete(progress, shards)?;
        self.checkpoints.commit(step)?;
        let folder = self.checkpoints.folder(step);
        log::info!("saved {}", folder.display());
        self.checkpoints.rotate(self.config.checkpoint.keep)?;
        self.hooks.after_commit(&folder)
    }

    /// Adds all but the shards, the manifest last.
    fn complete(&self, progress: Progress, shards: Vec<Index>) -> Result<()> {
        let folder = self.checkpoints.partial(progress.step);
        let mut manifest = Manifest::new(progress);
        for Index { file, boxes } in shards {
            manifest.files.push(file);
            for (name, shape, stored) in boxes {
                manifest.tensors.entry(name).or_insert(StoredBoxes { shape, boxes: Vec::new() }).boxes.push(stored);
            }
        }
        let config = self.config.to_table().to_string().into_bytes();
        let base = self.base.iter().map(|(name, bytes)| (format!("{BASE_FOLDER}/{name}"), bytes));
        for (name, bytes) in base.chain([(CONFIG_FILE.into(), &config)]) {
            Staged::write(&folder.join(&name), bytes)?;
            manifest.files.push(StoredFile::of(name, bytes));
        }
        sync_folder(&folder.join(BASE_FOLDER))?;
        manifest.write(&folder)?;
        // A file that rank 0 cannot see went to a folder that is not shared, or has been deleted since.
        manifest.files.iter().try_for_each(|file| file.verify(&folder)).while_trying("commit", &folder)
    }
}
