//! Saving beside training. Each rank writes its shard on a thread; when all have, the leader commits on one.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::folder::sync_folder;
use super::manifest::{Manifest, StoredBoxes, StoredFile};
use super::shard::{Index, Snapshot};
use super::{BASE_FOLDER, CONFIG_FILE, Checkpoints, Progress};
use crate::comm::World;
use crate::config::Config;
use crate::error::{FileContext, Result};
use crate::files::{self, Staged};
use crate::hub::SideFiles;
use crate::parallel::zero::Store;

/// What the run adds to a commit. Called on the leader, from the committing thread.
pub trait Hooks: Send + Sync {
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
    /// The longest that this rank has taken to write its shard.
    pub longest_write: Option<Duration>,
}

enum Phase {
    Idle,
    Writing(Box<Progress>, JoinHandle<Result<(Index, Duration)>>),
    /// Only the leader has a thread.
    Committing(Option<JoinHandle<Result<()>>>),
}

struct Committer {
    checkpoints: Checkpoints,
    config: Config,
    /// Read once, so that no save depends on the base's folder. Empty on all ranks but the leader.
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
        Self { world, committer, phase: Phase::Idle, reading_live: None, hurry: Arc::default(), longest_write: None }
    }

    /// Starts a save, once the one before is committed.
    pub fn begin(&mut self, progress: Progress, store: &Store) -> Result<()> {
        self.finish()?;
        let started = Instant::now();
        let (snapshot, (reading, released)) = (Snapshot::of(store), mpsc::channel::<()>());
        self.reading_live = snapshot.is_live.then_some(released);
        let (folder, rank) = (self.committer.checkpoints.partial(progress.step), self.world.rank);
        // Beside a GPU the cores are free, so the writer need not spare them.
        self.hurry.store(!snapshot.is_live, Ordering::Relaxed);
        let hurry = self.hurry.clone();
        let write = move || Ok((snapshot.write(&folder, rank, &hurry, || drop(reading))?, started.elapsed()));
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
            Phase::Committing(thread) => thread.as_ref().is_none_or(JoinHandle::is_finished),
        }
    }

    /// Waits for the current phase of a save, and starts the next.
    pub fn advance(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.phase, Phase::Idle) {
            Phase::Idle => {}
            Phase::Writing(progress, thread) => {
                self.hurry.store(true, Ordering::Relaxed);
                let written = self.world.together("writing a checkpoint", || join(thread));
                let (index, took) =
                    written.inspect_err(|_| self.committer.discard(self.world.is_leader(), progress.step))?;
                self.longest_write = self.longest_write.max(Some(took));
                let (shards, committer) =
                    (self.world.gather("listing a checkpoint's boxes", index), self.committer.clone());
                let commit = move || committer.commit(*progress, shards);
                self.phase = Phase::Committing(self.world.is_leader().then(|| std::thread::spawn(commit)));
            }
            Phase::Committing(thread) => {
                self.world.together("committing a checkpoint", || thread.map_or(Ok(()), join))?
            }
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        while !matches!(self.phase, Phase::Idle) {
            self.advance()?;
        }
        Ok(())
    }
}

impl Committer {
    /// Gives a failed save's space back. The next job would do it too.
    fn discard(&self, is_leader: bool, step: u64) {
        if is_leader {
            files::discard(&self.checkpoints.partial(step));
        }
    }

    fn commit(&self, progress: Progress, shards: Vec<Index>) -> Result<()> {
        let step = progress.step;
        self.hooks.before_commit()?;
        self.complete(progress, shards).inspect_err(|_| self.discard(true, step))?;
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
            // A shard that the leader cannot see went to a folder that is not shared.
            file.verify(&folder).while_trying("commit", &folder)?;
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
        manifest.write(&folder)
    }
}
