//! One live job for each output folder, without `flock`, which Lustre and NFS sites often lack.
//!
//! The lock is a folder that names its owner. It is put in place by a rename, which fails if one is there already.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::comm::{World, failure, host_name};
use crate::error::{Error, Result};

const LOCK: &str = "lock";
const OWNER: &str = "owner.json";
const HEARTBEAT: Duration = Duration::from_secs(3);
/// A job whose lock has had no heartbeat for this long is dead.
const STALE_AFTER: Duration = Duration::from_secs(60);
/// How long a new file may take to show on another node.
const VISIBLE_WITHIN: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Owner {
    host: String,
    /// The boot and the namespace that `process` belongs to: a host's name alone may be shared by containers.
    process_space: String,
    process: u32,
    /// In clock ticks since boot, which tells this process from a later one with its id.
    started: u64,
    slurm_job: Option<String>,
    slurm_restarts: u64,
}

/// Proof of ownership, which any thread can check.
#[derive(Clone)]
pub struct Claim {
    run: PathBuf,
    owner: Owner,
}

/// Held by every rank. The leader's keeps the heartbeat, and releases the lock when it is dropped.
pub struct RunLock {
    pub claim: Claim,
    heartbeat: Option<Sender<()>>,
    created_run: bool,
}

/// Whether a live job has the run's lock, judged by its heartbeat alone.
pub fn is_held(run: &Path) -> bool {
    let heartbeat = fs::metadata(run.join(LOCK).join(OWNER)).and_then(|file| file.modified());
    // A heartbeat in the future comes from a host whose clock is ahead of ours.
    heartbeat.is_ok_and(|time| time.elapsed().unwrap_or_default() <= STALE_AFTER)
}

/// `None` for a process that is gone, or has only to be reaped.
fn start_of(process: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|&state| state != "Z")?;
    fields.nth(18)?.parse().ok()
}

impl Owner {
    fn this_process() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        Self {
            host: host_name(),
            process_space: format!("{} {}", boot.trim(), namespace.display()),
            process: std::process::id(),
            started: start_of(std::process::id()).unwrap_or(0),
            slurm_job: std::env::var("SLURM_JOB_ID").ok(),
            slurm_restarts: std::env::var("SLURM_RESTART_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0),
        }
    }

    fn read(lock: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(lock.join(OWNER)).ok()?).ok()
    }

    fn tag(&self) -> String {
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{self:?}").as_bytes()))
    }

    /// Whether `other` is alive, where that can be known without waiting for its heartbeat.
    fn knows_alive(&self, other: &Self) -> Option<bool> {
        if (&other.host, &other.process_space) == (&self.host, &self.process_space) {
            return Some(start_of(other.process) == Some(other.started));
        }
        let was_requeued = other.slurm_job.is_some()
            && other.slurm_job == self.slurm_job
            && other.slurm_restarts < self.slurm_restarts;
        was_requeued.then_some(false)
    }
}

/// Opening the file makes NFS fetch its attributes afresh.
fn last_heartbeat(lock: &Path) -> Option<SystemTime> {
    File::open(lock.join(OWNER)).and_then(|file| file.metadata()?.modified()).ok()
}

/// Watches for a heartbeat until the last is stale. Nodes' clocks may differ, so even an old one gets a few beats.
fn has_heartbeat(lock: &Path) -> bool {
    let (last, watching) = (last_heartbeat(lock), Instant::now());
    let age = last.map_or(STALE_AFTER, |beat| beat.elapsed().unwrap_or_default());
    let patience = STALE_AFTER.saturating_sub(age).max(3 * HEARTBEAT);
    log::info!(
        "{} is held from another node; waiting up to {} s for a sign of life",
        lock.display(),
        patience.as_secs()
    );
    while watching.elapsed() < patience && last_heartbeat(lock) == last {
        std::thread::sleep(POLL);
    }
    last_heartbeat(lock).is_some_and(|beat| Some(beat) != last)
}

impl Claim {
    fn lock(&self) -> PathBuf {
        self.run.join(LOCK)
    }

    fn beside_lock(&self, role: &str, tag: &str) -> PathBuf {
        self.run.join(format!(".{LOCK}-{role}-{tag}"))
    }

    /// Fails if another job has taken the lock over, as it may after this one was frozen for a minute.
    pub fn check(&self) -> Result<()> {
        let held = Owner::read(&self.lock()).as_ref() == Some(&self.owner);
        if held { Ok(()) } else { Err(Error::Failed(format!("another job has taken over {}", self.run.display()))) }
    }

    /// As [`Claim::check`], but a lock that cannot be read just now gets the benefit of the doubt.
    pub fn check_leniently(&self) -> Result<()> {
        if Owner::read(&self.lock()).is_some_and(|holder| holder != self.owner) { self.check() } else { Ok(()) }
    }

    fn take(&self) -> Result<()> {
        let (lock, draft) = (self.lock(), self.beside_lock("new", &self.owner.tag()));
        let owner = serde_json::to_vec(&self.owner).expect("an owner is plain data");
        fs::create_dir_all(&draft)
            .and_then(|()| fs::write(draft.join(OWNER), owner))
            .map_err(|error| Error::config("output.dir", format!("cannot write in {}: {error}", self.run.display())))?;
        let taken = fs::rename(&draft, &lock).or_else(|_| {
            if lock.exists() && !lock.join(OWNER).exists() {
                return Err(Error::config("output.dir", format!("{} is in the way of the run's lock", lock.display())));
            }
            let holder = Owner::read(&lock);
            if holder.as_ref().and_then(|holder| self.owner.knows_alive(holder)).unwrap_or_else(|| has_heartbeat(&lock))
            {
                let who = holder
                    .map_or_else(String::new, |holder| format!(" (process {} on {})", holder.process, holder.host));
                return Err(Error::Refused(format!("another live job{who} is using {}", self.run.display())));
            }
            // The dead lock is kept under its owner's name. So of two jobs that both found it dead, the second
            // cannot move the first's lock there too, and fails below.
            drop(fs::rename(&lock, self.beside_lock("dead", &holder.map_or_else(String::new, |holder| holder.tag()))));
            fs::rename(&draft, &lock)
                .map_err(|error| Error::Refused(format!("another job has just taken {}: {error}", self.run.display())))
        });
        taken.inspect_err(|_| drop(fs::remove_dir_all(&draft)))
    }

    fn beat_until_dropped(self) -> Sender<()> {
        let (alive, released) = mpsc::channel();
        let owner = serde_json::to_vec(&self.owner).expect("an owner is plain data");
        std::thread::spawn(move || {
            while released.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                if self.check().is_ok() {
                    // The same bytes again, so that the file server sets the time. A missed beat does no harm.
                    drop(
                        File::options()
                            .write(true)
                            .open(self.lock().join(OWNER))
                            .and_then(|mut file| std::io::Write::write_all(&mut file, &owner)),
                    );
                }
            }
        });
        alive
    }
}

impl RunLock {
    /// Creates the run's folder if need be, locks it, and checks that every rank sees it.
    pub fn acquire(world: &World, run: &Path) -> Result<Self> {
        let (owner, created_run) = world.on_leader("locking output.dir", || {
            let (claim, created_run) = (Claim { run: run.into(), owner: Owner::this_process() }, !run.exists());
            claim.take().map(|()| (claim.owner, created_run))
        })?;
        let claim = Claim { run: run.into(), owner };
        let lock =
            Self { heartbeat: world.is_leader().then(|| claim.clone().beat_until_dropped()), claim, created_run };
        world.together("looking for output.dir", || lock.wait_until_visible())?;
        failure::set_marker(lock.claim.lock().join("failed"));
        Ok(lock)
    }

    fn wait_until_visible(&self) -> Result<()> {
        let (run, waiting) = (&self.claim.run, Instant::now());
        while self.claim.check().is_err() {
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
        let Claim { run, owner } = &self.claim;
        if self.heartbeat.take().is_none() || self.claim.check().is_err() {
            return;
        }
        // What cannot be removed here is taken over or removed by the next job.
        drop(fs::rename(self.claim.lock(), self.claim.beside_lock("dead", &owner.tag())));
        let entries = fs::read_dir(run).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&format!(".{LOCK}-dead-")))
            .for_each(|entry| drop(fs::remove_dir_all(entry.path())));
        if self.created_run {
            // Succeeds only if the job was refused before it wrote anything.
            drop(fs::remove_dir(run));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(run: &Path, change: impl FnOnce(&mut Owner)) -> Claim {
        let mut owner = Owner::this_process();
        change(&mut owner);
        Claim { run: run.into(), owner }
    }

    #[test]
    fn a_live_owner_is_refused_and_a_dead_or_requeued_one_replaced_at_once() {
        let run = tempfile::tempdir().unwrap();
        let dead = claim(run.path(), |owner| owner.started += 1);
        let elsewhere = claim(run.path(), |owner| (owner.host, owner.slurm_job) = ("other".into(), Some("7".into())));
        let requeued = claim(run.path(), |owner| (owner.slurm_job, owner.slurm_restarts) = (Some("7".into()), 1));
        elsewhere.take().unwrap();
        requeued.take().unwrap();
        assert!(elsewhere.check_leniently().is_err() && requeued.check().is_ok());
        assert!(dead.take().unwrap_err().to_string().contains("another live job"));

        fs::remove_dir_all(requeued.lock()).unwrap();
        dead.take().unwrap();
        requeued.take().unwrap();
        assert!(dead.check().is_err() && requeued.check().is_ok());
    }

    #[test]
    fn a_users_own_folder_named_lock_is_left_alone() {
        let run = tempfile::tempdir().unwrap();
        let notes = run.path().join("lock/notes");
        fs::create_dir_all(&notes).unwrap();
        assert!(claim(run.path(), |_| ()).take().unwrap_err().to_string().contains("in the way"));
        assert!(notes.exists() && fs::read_dir(run.path()).unwrap().count() == 1);
    }

    #[test]
    fn a_lock_from_another_node_holds_for_as_long_as_it_beats() {
        let run = tempfile::tempdir().unwrap();
        let (elsewhere, here) = (claim(run.path(), |owner| owner.host = "other".into()), claim(run.path(), |_| ()));
        let make_stale =
            || File::open(elsewhere.lock().join(OWNER)).unwrap().set_modified(SystemTime::now() - STALE_AFTER).unwrap();
        elsewhere.take().unwrap();
        let beating = elsewhere.clone().beat_until_dropped();
        make_stale();
        assert_eq!(here.take().unwrap_err().exit_code(), 2);
        drop(beating);
        make_stale();
        here.take().unwrap();
        assert!(elsewhere.check().is_err());
    }
}
