//! Takes the lock for a whole job, and checks that every rank can see it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::claim::{Claim, Heartbeat, POLL};
use super::owner::Owner;
use crate::comm::{World, failure, host_name};
use crate::error::{Error, Result};

/// How long a new file may take to show on another node.
const VISIBLE_WITHIN: Duration = Duration::from_secs(10);

/// Every rank has one. Rank 0's runs the heartbeat, and releases the lock when it is dropped.
pub struct RunLock {
    pub claim: Claim,
    run: PathBuf,
    heartbeat: Option<Heartbeat>,
    created_run: bool,
}

/// The reason why the lock cannot be written. That is not an error yet, since a finished run needs no lock.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unwritable(String);

impl From<Unwritable> for Error {
    fn from(Unwritable(problem): Unwritable) -> Self {
        Self::config("output.dir", problem)
    }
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
        world.on_all_ranks("looking for output.dir", || lock.wait_until_visible())?;
        failure::set_marker(lock.claim.lock().join("failed"));
        Ok(Ok(lock))
    }

    fn wait_until_visible(&self) -> Result<()> {
        let run = &self.run;
        let started = Instant::now();
        while !self.claim.is_held() {
            if started.elapsed() > VISIBLE_WITHIN {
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
            for folder in run.ancestors().take(2) {
                drop(fs::read_dir(folder).map(Iterator::count));
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        // Only rank 0 has a heartbeat, which must stop before the lock is released.
        let Some(heartbeat) = self.heartbeat.take() else { return };
        drop(heartbeat);
        self.claim.release();
        if self.created_run {
            // This succeeds only if the job was refused before it wrote anything.
            drop(fs::remove_dir(&self.run));
        }
    }
}
