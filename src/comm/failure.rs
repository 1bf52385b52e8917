//! Ends the whole job from one rank, with the first cause printed once.

use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use super::network;
use crate::device::memory;
use crate::error::EXIT_FAILED;

/// How long a failing rank waits for another to report first. A launcher kills a job's other ranks in less time.
const REPORT_DELAY: Duration = Duration::from_secs(5);

static RANK: AtomicUsize = AtomicUsize::new(0);
static MEMORY_ADVICE: OnceLock<String> = OnceLock::new();
static MARKER: Mutex<Option<PathBuf>> = Mutex::new(None);

thread_local! {
    static CATCHES_PANICS: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn set_rank(rank: usize) {
    RANK.store(rank, Ordering::Relaxed);
}

/// Names a folder that does not exist yet. Of the ranks that fail, the one that creates it prints the error.
pub fn set_marker(folder: PathBuf) {
    *MARKER.lock().expect("nothing panics with the marker locked") = Some(folder);
}

/// Sets the advice to add to the message if memory runs out.
pub fn set_memory_advice(advice: String) {
    MEMORY_ADVICE.get_or_init(|| advice);
}

/// Makes a panic on any thread end the job. libtorch's errors arrive as panics.
pub fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        if CATCHES_PANICS.get() {
            return;
        }
        let payload = panic.payload();
        let message = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied())
            .unwrap_or_default();
        // libtorch appends its own stack to each message.
        let message = message.split("Exception raised from").next().unwrap_or(message).trim_end_matches("\\n");
        let cause = match panic.location() {
            _ if memory::is_out_of_memory(message) => {
                format!("out of memory. {}\n{message}", MEMORY_ADVICE.get().map_or("", String::as_str))
            }
            Some(location) => format!("internal error at {location}: {message}"),
            None => format!("internal error: {message}"),
        };
        log::debug!("{}", std::backtrace::Backtrace::force_capture());
        abort(&cause, EXIT_FAILED)
    }));
}

/// Runs `work` in a library that panics on some user input. A panic gives `None` and does not end the job.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outer = CATCHES_PANICS.replace(true);
    let result = std::panic::catch_unwind(AssertUnwindSafe(work));
    CATCHES_PANICS.set(outer);
    result.ok()
}

/// Prints `cause` and ends every rank. Use it for a failure that the other ranks cannot be told of.
pub fn abort(cause: &str, code: u8) -> ! {
    static ABORTING: AtomicBool = AtomicBool::new(false);
    if ABORTING.swap(true, Ordering::SeqCst) {
        // Another thread of this rank is already aborting.
        std::thread::sleep(3 * REPORT_DELAY);
    }
    let rank = RANK.load(Ordering::Relaxed);
    // Where NCCL's log is captured, its warnings would otherwise be lost with the process.
    let cause = [vec![cause.to_owned()], network::warnings()].concat().join("\n");
    if mpi::environment::is_initialized() && !mpi::environment::is_finalized() {
        let marker = MARKER.lock().ok().and_then(|marker| marker.clone());
        let reports_first = match marker {
            Some(marker) => std::fs::create_dir(marker).is_ok(),
            None => rank == 0,
        };
        if !reports_first {
            std::thread::sleep(REPORT_DELAY);
        }
        log::error!("rank {rank}: {cause}");
        // SAFETY: sets a timer, whose signal ends this process should MPI hang on the way out.
        unsafe { libc::alarm(30) };
        SimpleCommunicator::world().abort(code.into());
    }
    log::error!("{cause}");
    // SAFETY: skips the exit handlers, which could wait for a thread that is stuck.
    unsafe { libc::_exit(code.into()) }
}
