//! One live job for each output folder, without `flock`, which Lustre and NFS sites often lack.
//!
//! The lock is a folder that names its owner. It is put in place by a rename, which fails if one is there already.

mod claim;
mod owner;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::comm::{World, failure, host_name};
use crate::error::{Error, Result};
use claim::Heartbeat;
pub use claim::{Claim, DELETION_GRACE};
use owner::Owner;

const LOCK: &str = "lock";
const OWNER: &str = "owner.json";
/// A job whose lock has had no heartbeat for this long is dead.
const STALE_AFTER: Duration = Duration::from_secs(60);
/// How long a new file may take to show on another node.
const VISIBLE_WITHIN: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

/// Held by every rank. Rank 0's keeps the heartbeat, and releases the lock when it is dropped.
pub struct RunLock {
    pub claim: Claim,
    run: PathBuf,
    heartbeat: Option<Heartbeat>,
    created_run: bool,
}

/// Why a folder takes no lock. That is no error yet, since a finished run needs none.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unwritable(String);

impl From<Unwritable> for Error {
    fn from(Unwritable(problem): Unwritable) -> Self {
        Self::config("output.dir", problem)
    }
}

/// Whether a live job has the run's lock, judged by its heartbeat alone.
pub fn is_held(run: &Path) -> bool {
    let heartbeat = fs::metadata(run.join(LOCK).join(OWNER)).and_then(|file| file.modified());
    // A heartbeat in the future comes from a host whose clock is ahead of ours.
    heartbeat.is_ok_and(|time| time.elapsed().unwrap_or_default() <= STALE_AFTER)
}

impl RunLock {
    /// Creates the run's folder if need be, locks it, and checks that every rank sees it.
    pub fn acquire(world: &World, run: &Path) -> Result<Result<Self, Unwritable>> {
        const OPERATION: &str = "locking output.dir";
        let (owner, created_run) = world.on_rank_zero(OPERATION, || Ok((Owner::this_process(), !run.exists())))?;
        let claim = Claim::new(run, owner);
        let unwritable = world.on_rank_zero(OPERATION, || {
            Ok(claim.take()?.err().map(|error| Unwritable(format!("cannot write in {}: {error}", run.display()))))
        })?;
        if let Some(unwritable) = unwritable {
            return Ok(Err(unwritable));
        }
        let heartbeat = world.is_rank_zero().then(|| claim.clone().start_heartbeat());
        let lock = Self { claim, run: run.into(), heartbeat, created_run };
        world.together("looking for output.dir", || lock.wait_until_visible())?;
        failure::set_marker(lock.claim.lock().join("failed"));
        Ok(Ok(lock))
    }

    fn wait_until_visible(&self) -> Result<()> {
        let (run, waiting) = (&self.run, Instant::now());
        while !self.claim.is_held() {
            if waiting.elapsed() > VISIBLE_WITHIN {
                let host = host_name();
                return Err(Error::config(
                    "output.dir",
                    format!(
                        "{} on {host} is not the folder that rank 0 sees; it must be on a shared file system",
                        run.display()
                    ),
                ));
            }
            // Listing a folder makes NFS forget that an entry was missing from it.
            run.ancestors().take(2).for_each(|folder| drop(fs::read_dir(folder).map(Iterator::count)));
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        if self.heartbeat.take().is_none() {
            return;
        }
        self.claim.release();
        if self.created_run {
            // Succeeds only if the job was refused before it wrote anything.
            drop(fs::remove_dir(&self.run));
        }
    }
}
