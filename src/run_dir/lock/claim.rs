//! One job's hold on a run's folder: taking the lock, keeping it alive, and noticing that it is gone.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use super::owner::Owner;
use super::{LOCK, OWNER, POLL, STALE_AFTER};
use crate::checkpoint::CONFIG_FILE;
use crate::comm::failure;
use crate::error::{Error, FileContext, Result};
use crate::files::{discard, retrying};
use crate::run_dir::metrics;
use crate::run_dir::status::{self, RunStatus};

const HEARTBEAT: Duration = Duration::from_secs(3);
/// A file that goes missing may be the first that `rm -r` reached, which would fail if we put it back at once.
pub const DELETION_GRACE: Duration = Duration::from_secs(1);
const DRAFT: &str = "new";
const DEAD: &str = "dead";

/// Proof of ownership, which any thread can check.
#[derive(Clone)]
pub struct Claim {
    run: PathBuf,
    pub(super) owner: Owner,
    /// When `run.json` was written, by this job or before it. Every job that trains writes that file, so another time
    /// shows that one has been here, even after it has released its lock.
    status_time: Arc<Mutex<Option<SystemTime>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Held,
    /// The lock alone was removed or garbled, and may be put back.
    Removed,
    TakenOver,
    FolderDeleted,
}

/// Keeps a lock alive until it is dropped.
pub struct Heartbeat {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

/// `None` for a missing file. Opening it makes NFS fetch its attributes afresh.
fn modified(path: &Path) -> io::Result<Option<SystemTime>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file?.metadata()?.modified().map(Some),
    }
}

/// Whether reading an owner failed for what the file holds. It is put in place whole, so that is no other job's doing.
fn is_garbled(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
}

fn last_heartbeat(lock: &Path) -> Option<SystemTime> {
    modified(&lock.join(OWNER)).ok()?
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
    pub(super) fn new(run: &Path, owner: Owner) -> Self {
        Self { run: run.into(), owner, status_time: Arc::default() }
    }

    pub(super) fn lock(&self) -> PathBuf {
        self.run.join(LOCK)
    }

    fn beside_lock(&self, role: &str, tag: &str) -> PathBuf {
        self.run.join(format!(".{LOCK}-{role}-{tag}"))
    }

    fn status_time(&self) -> MutexGuard<'_, Option<SystemTime>> {
        self.status_time.lock().expect("a panic ends the job")
    }

    fn read_status_time(&self) -> Result<Option<SystemTime>> {
        let path = self.run.join(status::FILE);
        retrying(|| modified(&path)).while_trying("read", &path)
    }

    pub(super) fn is_held(&self) -> bool {
        Owner::read(&self.lock()).is_ok_and(|holder| holder == self.owner)
    }

    fn standing(&self, status_time: Option<SystemTime>) -> io::Result<Standing> {
        match Owner::read(&self.lock()) {
            Ok(holder) if holder == self.owner => return Ok(Standing::Held),
            Ok(_) => return Ok(Standing::TakenOver),
            Err(error) if error.kind() == ErrorKind::NotFound || is_garbled(&error) => {}
            Err(error) => return Err(error),
        }
        if let Some(time) = modified(&self.run.join(status::FILE))? {
            return Ok(if Some(time) == status_time { Standing::Removed } else { Standing::TakenOver });
        }
        // The folder itself proves nothing once the run has begun: a save under way may have kept it from going.
        let remains = match status_time {
            Some(_) => self.run.join(CONFIG_FILE).try_exists()? || self.run.join(metrics::FILE).try_exists()?,
            None => self.run.try_exists()?,
        };
        Ok(if remains { Standing::Removed } else { Standing::FolderDeleted })
    }

    fn refuse_if_lost(&self, standing: Standing) -> Result<()> {
        let run = self.run.display();
        match standing {
            Standing::Held | Standing::Removed => Ok(()),
            Standing::TakenOver => Err(Error::Failed(format!("another job has taken over {run}"))),
            Standing::FolderDeleted => {
                Err(Error::Failed(format!("output.dir: {run} was deleted or moved while the job was running")))
            }
        }
    }

    /// Fails if the folder is gone, or if another job has taken it over, as it may after this one was frozen for a
    /// minute. Puts a lock back that was merely removed.
    pub fn check(&self) -> Result<()> {
        self.check_against(*self.status_time())
    }

    fn check_against(&self, status_time: Option<SystemTime>) -> Result<()> {
        let standing = || retrying(|| self.standing(status_time)).while_trying("read", &self.lock());
        let mut found = standing()?;
        if found == Standing::Removed {
            std::thread::sleep(DELETION_GRACE);
            found = standing()?;
        }
        if found == Standing::Removed {
            log::warn!("{} was removed or damaged; putting it back", self.lock().display());
            if Owner::read(&self.lock()).is_err_and(|error| is_garbled(&error)) {
                drop(fs::remove_file(self.lock().join(OWNER)));
            }
            let placed = self.place().while_trying("write", &self.lock());
            // Another job may have been quicker.
            return self.refuse_if_lost(standing()?).and(placed);
        }
        self.refuse_if_lost(found)
    }

    /// As [`Claim::check`], but it neither waits nor writes: a lock that is missing or unreadable gets the benefit of
    /// the doubt.
    pub fn check_leniently(&self) -> Result<()> {
        self.standing(*self.status_time()).map_or(Ok(()), |standing| self.refuse_if_lost(standing))
    }

    pub fn write_status(&self, status: RunStatus) -> Result<()> {
        let mut status_time = self.status_time();
        self.check_against(*status_time)?;
        status.write(&self.run)?;
        *status_time = self.read_status_time()?.or(*status_time);
        Ok(())
    }

    /// Puts the lock in place, unless there is one. It never creates the run's folder.
    fn place(&self) -> io::Result<()> {
        let draft = self.beside_lock(DRAFT, &self.owner.tag());
        fs::create_dir(&draft)
            .and_then(|()| fs::write(draft.join(OWNER), self.owner.to_json()))
            .and_then(|()| fs::rename(&draft, self.lock()))
            .inspect_err(|_| drop(fs::remove_dir_all(&draft)))
    }

    /// The inner error is the file system's, for a folder that cannot be written.
    pub(super) fn take(&self) -> Result<io::Result<()>> {
        let mut placed = fs::create_dir_all(&self.run).and_then(|()| self.place());
        let is_occupied = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::NotADirectory)
        };
        if placed.as_ref().is_err_and(is_occupied) && self.run.is_dir() {
            placed = Ok(self.replace_dead_owner()?);
        }
        if placed.is_ok() {
            *self.status_time() = self.read_status_time()?;
        }
        Ok(placed)
    }

    fn replace_dead_owner(&self) -> Result<()> {
        let lock = self.lock();
        if lock.exists() && !lock.join(OWNER).exists() {
            return Err(Error::config("output.dir", format!("{} is in the way of the run's lock", lock.display())));
        }
        let holder = Owner::read(&lock).ok();
        if holder.as_ref().and_then(|holder| self.owner.knows_alive(holder)).unwrap_or_else(|| has_heartbeat(&lock)) {
            let who =
                holder.map_or_else(String::new, |holder| format!(" (process {} on {})", holder.process, holder.host));
            return Err(Error::Refused(format!("another live job{who} is using {}", self.run.display())));
        }
        // The dead lock is kept under its owner's name. So of two jobs that both found it dead, the second cannot
        // move the first's lock there too, and fails below.
        drop(fs::rename(&lock, self.beside_lock(DEAD, &holder.map_or_else(String::new, |holder| holder.tag()))));
        self.place()
            .map_err(|error| Error::Refused(format!("another job has just taken {}: {error}", self.run.display())))
    }

    /// Also removes the locks and drafts that killed jobs left. What stays is taken over or removed by the next job.
    pub(super) fn release(&self) {
        if !matches!(self.standing(*self.status_time()), Ok(Standing::Held | Standing::Removed)) {
            return;
        }
        self.remove_beside_lock(DRAFT);
        if self.is_held() {
            drop(fs::rename(self.lock(), self.beside_lock(DEAD, &self.owner.tag())));
        }
        // Succeeds only if the owner's file was removed from it.
        drop(fs::remove_dir(self.lock()));
        self.remove_beside_lock(DEAD);
    }

    fn remove_beside_lock(&self, role: &str) {
        let entries = fs::read_dir(&self.run).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&format!(".{LOCK}-{role}-")))
            .for_each(|entry| discard(&entry.path()));
    }

    /// The heartbeat also ends a job that has lost its folder, however long the step or the download at hand takes.
    pub(super) fn start_heartbeat(self) -> Heartbeat {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let mut previous = None;
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let standing = self.standing(*self.status_time()).ok();
                match standing {
                    Some(Standing::Held) => self.beat(),
                    // Anything else must last for two beats, which gives the training loop the first word.
                    Some(Standing::Removed) if standing == previous => drop(self.check()),
                    Some(standing) if Some(standing) == previous => {
                        if let Err(lost) = self.refuse_if_lost(standing) {
                            failure::abort(&lost.to_string(), lost.exit_code());
                        }
                    }
                    _ => {}
                }
                previous = standing;
            }
        });
        Heartbeat { stop, thread: Some(thread) }
    }

    /// Writes the same bytes again, so that the file server sets the time. A missed beat does no harm.
    fn beat(&self) {
        let file = File::options().write(true).open(self.lock().join(OWNER));
        drop(file.and_then(|mut file| file.write_all(&self.owner.to_json())));
    }
}

impl Drop for Heartbeat {
    /// Waits for the thread, which might otherwise put a released lock back.
    fn drop(&mut self) {
        self.stop.send(()).ok();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(run: &Path, change: impl FnOnce(&mut Owner)) -> Claim {
        let mut owner = Owner::this_process();
        change(&mut owner);
        Claim::new(run, owner)
    }

    #[test]
    fn a_live_owner_is_refused_and_a_dead_or_requeued_one_replaced_at_once() {
        let run = tempfile::tempdir().unwrap();
        let dead = claim(run.path(), |owner| owner.started += 1);
        let elsewhere = claim(run.path(), |owner| (owner.host, owner.slurm_job) = ("other".into(), Some("7".into())));
        let requeued = claim(run.path(), |owner| (owner.slurm_job, owner.slurm_restarts) = (Some("7".into()), 1));
        elsewhere.take().unwrap().unwrap();
        requeued.take().unwrap().unwrap();
        assert!(elsewhere.check_leniently().is_err() && requeued.check().is_ok());
        assert!(dead.take().unwrap_err().to_string().contains("another live job"));

        fs::remove_dir_all(requeued.lock()).unwrap();
        dead.take().unwrap().unwrap();
        requeued.take().unwrap().unwrap();
        assert!(dead.check().is_err() && requeued.check().is_ok());
    }

    #[test]
    fn the_heartbeat_puts_a_removed_lock_back() {
        let run = tempfile::tempdir().unwrap();
        let claim = claim(run.path(), |_| ());
        claim.take().unwrap().unwrap();
        claim.write_status(RunStatus::new(1, status::RunState::Running)).unwrap();
        let _heartbeat = claim.clone().start_heartbeat();
        fs::remove_dir_all(claim.lock()).unwrap();
        let give_up = Instant::now() + STALE_AFTER;
        while !claim.is_held() {
            assert!(Instant::now() < give_up);
            std::thread::sleep(POLL);
        }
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
        elsewhere.take().unwrap().unwrap();
        let beating = elsewhere.clone().start_heartbeat();
        make_stale();
        assert_eq!(here.take().unwrap_err().exit_code(), 2);
        drop(beating);
        make_stale();
        here.take().unwrap().unwrap();
        assert!(elsewhere.check().is_err());
    }
}
