//! The job's ranks, and the small messages by which they stay of one mind.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{failure, watchdog};
use crate::error::{Error, Result};

/// How the names start of variables that launchers set for their ranks: Open MPI, PMIx, PMI, Cray and MVAPICH.
const LAUNCHER_VARIABLES: [&str; 7] =
    ["OMPI_COMM_WORLD_", "PMIX_RANK", "PMI_", "PALS_", "ALPS_APP_", "MPIRUN_RANK", "MV2_COMM_WORLD_"];
const HEARTBEAT: Duration = Duration::from_millis(200);

/// All ranks call its methods together and in the same order. Dropping it waits for the other ranks, so a rank that
/// fails alone calls [`failure::abort`] instead.
pub struct World {
    pub rank: usize,
    pub size: usize,
    universe: Option<Universe>,
}

impl World {
    /// One rank that never starts MPI.
    pub fn alone() -> Self {
        Self { rank: 0, size: 1, universe: None }
    }

    /// Joins the ranks that a launcher started, if one did. Call it before any thread is started.
    pub fn start() -> Result<Self> {
        let launched = std::env::vars_os()
            .any(|(name, _)| LAUNCHER_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)));
        let world = if launched { Self::join()? } else { Self::alone() };
        let slurm_number = |name| std::env::var(name).ok().and_then(|text| text.parse::<usize>().ok());
        match slurm_number("SLURM_STEP_NUM_TASKS") {
            Some(tasks) if tasks > world.size => {
                if slurm_number("SLURM_PROCID").is_some_and(|task| task > 0) {
                    // Task 0 says it for all. srun may kill it once another task has ended.
                    std::thread::sleep(Duration::from_secs(2));
                    return Err(Error::Reported { code: crate::error::EXIT_BAD_INPUT });
                }
                Err(Error::Refused(format!(
                    "srun started {tasks} tasks, but MPI joined only {}, so each would train alone. \
                     Pass srun --mpi=pmix, or another type that srun --mpi=list shows and your MPI supports. \
                     For slurm/train.sh, set SLURM_MPI_TYPE to it.",
                    world.size
                )))
            }
            _ => Ok(world),
        }
    }

    fn join() -> Result<Self> {
        // SAFETY: this is the start of the program, and MPI has yet to start its threads.
        unsafe { super::nccl::order_launches() };
        // `patiently` lends MPI to a second thread.
        let (universe, threading) =
            keeping_usr1(|| mpi::initialize_with_threading(Threading::Serialized)).expect("MPI starts once");
        if threading < Threading::Serialized {
            return Err(Error::Refused("this MPI library lacks MPI_THREAD_SERIALIZED; load another".into()));
        }
        let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
        failure::set_rank(rank);
        Ok(Self { rank, size, universe: Some(universe) })
    }

    pub fn is_rank_zero(&self) -> bool {
        self.rank == 0
    }

    /// Every rank's value, by rank. `operation` names the exchange if it times out.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, operation: &'static str, value: T) -> Vec<T> {
        self.collect(operation, value, true)
    }

    /// Every rank's value on rank 0, and nothing on the others.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, operation: &'static str, value: T) -> Vec<T> {
        self.collect(operation, value, false)
    }

    fn collect<T: Serialize + DeserializeOwned>(&self, operation: &'static str, value: T, everywhere: bool) -> Vec<T> {
        if self.size == 1 {
            return vec![value];
        }
        let (_watch, world) = (watchdog::watch(operation, "world"), SimpleCommunicator::world());
        let own =
            serde_json::to_vec(&value).unwrap_or_else(|error| panic!("cannot send a message for {operation}: {error}"));
        let mut lengths = vec![0_i32; self.size];
        world.all_gather_into(&(own.len() as i32), &mut lengths[..]);
        if !everywhere && !self.is_rank_zero() {
            world.process_at_rank(0).gather_varcount_into(&own[..]);
            return Vec::new();
        }
        let starts: Vec<_> = lengths.iter().scan(0, |at, length| Some(std::mem::replace(at, *at + length))).collect();
        let mut all = vec![0_u8; lengths.iter().sum::<i32>() as usize];
        let mut parts = PartitionMut::new(&mut all[..], &lengths[..], &starts[..]);
        if everywhere {
            world.all_gather_varcount_into(&own[..], &mut parts);
        } else {
            world.process_at_rank(0).gather_varcount_into_root(&own[..], &mut parts);
        }
        let parse = |(&start, &length): (&i32, &i32)| serde_json::from_slice(&all[start as usize..][..length as usize]);
        starts.iter().zip(&lengths).map(|part| parse(part).expect("all ranks run the same binary")).collect()
    }

    /// Runs `work` on every rank, and returns when all are done.
    ///
    /// `work` must not communicate. It may outlast `parallel.timeout`: the ranks exchange heartbeats meanwhile, so
    /// only one that has stopped altogether trips the watchdog.
    pub fn patiently<T>(&self, operation: &'static str, work: impl FnOnce() -> T) -> T {
        let (working, finished) = mpsc::channel::<()>();
        let is_busy = move || finished.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout);
        std::thread::scope(|scope| {
            if self.size > 1 {
                scope.spawn(move || while anyone_is_busy(operation, is_busy()) {});
            }
            let _working = working;
            work()
        })
    }

    /// The lowest rank's fault, on every rank, for a failure that the job can get past.
    pub fn first_fault(&self, operation: &'static str, own: Option<&Error>) -> Option<String> {
        self.all_gather(operation, own.map(Error::to_string)).into_iter().flatten().next()
    }

    /// For work that the other ranks will not wait to hear about: its failure ends the job on the spot.
    pub fn or_abort<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(error) if self.size > 1 => failure::abort(&error.to_string(), error.exit_code()),
            result => result,
        }
    }

    /// Runs `work` [patiently](World::patiently). A failure on any rank is one on all, and is printed once.
    pub fn together<T>(&self, operation: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.patiently(operation, work);
        let own_failure = result.as_ref().err().map(|error| (error.exit_code(), error.message()));
        let failures = self.all_gather(operation, own_failure);
        let Some((rank, (code, cause))) =
            failures.into_iter().enumerate().find_map(|(rank, failure)| Some((rank, failure?)))
        else {
            return result;
        };
        if let Some(cause) = cause.filter(|_| self.is_rank_zero()) {
            log::error!("{}{cause}", if rank == 0 { String::new() } else { format!("rank {rank}: ") });
        }
        Err(Error::Reported { code })
    }

    /// For a `result` that is a failure on all ranks or on none. A failure is printed once; success sends nothing.
    pub fn report_once<T>(&self, result: Result<T>) -> Result<T> {
        result.or_else(|error| self.together("reporting a failure", || Err(error)))
    }

    /// As [`World::together`], but only rank 0 works, and every rank gets its result.
    pub fn on_rank_zero<T: Serialize + DeserializeOwned>(
        &self,
        operation: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = self.together(operation, || self.is_rank_zero().then(work).transpose())?;
        // In a list, so that a result which JSON writes as null is still told from no result.
        let mut results = self.all_gather(operation, Vec::from_iter(own));
        Ok(results.swap_remove(0).swap_remove(0))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let _watch = watchdog::watch("leaving MPI", "world");
        self.universe = None;
    }
}

/// Runs `start`, and undoes what it does to the handling of USR1. One that arrives meanwhile is handled afterwards.
///
/// MPICH takes USR1 for its launcher's news of a dead rank, and calls the handler that it replaced with one argument
/// where ours needs three.
fn keeping_usr1<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: these C structs may be all zeros, and the calls only fill them in, and then restore what they held.
    unsafe {
        let (mut usr1, mut mask, mut action) = std::mem::zeroed();
        libc::sigemptyset(&mut usr1);
        libc::sigaddset(&mut usr1, libc::SIGUSR1);
        libc::pthread_sigmask(libc::SIG_BLOCK, &usr1, &mut mask);
        libc::sigaction(libc::SIGUSR1, std::ptr::null(), &mut action);
        let result = start();
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
        result
    }
}

/// One heartbeat. It sleeps between polls, where MPI would spin and take a core from the rank that is working.
fn anyone_is_busy(operation: &'static str, busy: bool) -> bool {
    let (_watch, world) = (watchdog::watch(operation, "world"), SimpleCommunicator::world());
    let (own, mut any) = (i32::from(busy), 0);
    mpi::request::scope(|scope| {
        let mut request = world.immediate_all_reduce_into(scope, &own, &mut any, SystemOperation::max());
        while let Err(unfinished) = request.test() {
            request = unfinished;
            std::thread::sleep(Duration::from_micros(500));
        }
    });
    any > 0
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    use signal_hook::low_level::raise;

    use super::*;

    #[test]
    fn a_library_cannot_take_usr1() {
        extern "C" fn swallow(_: libc::c_int) {}
        let signalled = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(libc::SIGUSR1, signalled.clone()).unwrap();
        keeping_usr1(|| {
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(libc::SIGUSR1, swallow as *const () as libc::sighandler_t) };
            raise(libc::SIGUSR1).unwrap();
        });
        assert!(signalled.swap(false, Ordering::SeqCst));
        raise(libc::SIGUSR1).unwrap();
        assert!(signalled.load(Ordering::SeqCst));
    }
}
