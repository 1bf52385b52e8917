//! Ends the job when a call waits too long for other ranks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use super::failure;
use crate::config::Period;
use crate::error::EXIT_FAILED;

const TICK: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
struct Call {
    operation: &'static str,
    group: &'static str,
    /// This is counted in ticks and not by the clock, so that a job that is suspended as a whole can go on afterwards.
    waited: Duration,
}

static CALLS: Mutex<BTreeMap<u64, Call>> = Mutex::new(BTreeMap::new());

fn calls() -> MutexGuard<'static, BTreeMap<u64, Call>> {
    CALLS.lock().expect("nothing panics with the calls locked")
}

/// The watchdog times a call for as long as this guard lives.
pub struct Watch {
    id: u64,
}

pub fn watch(operation: &'static str, group: &'static str) -> Watch {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let id = NEXT.fetch_add(1, Ordering::Relaxed);
    calls().insert(id, Call { operation, group, waited: Duration::ZERO });
    Watch { id }
}

impl Drop for Watch {
    fn drop(&mut self) {
        calls().remove(&self.id);
    }
}

/// How far a GPU has come with a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// The call waits for this rank's own earlier work, which is not a stall however long it takes.
    Queued,
    Running,
    Done,
}

struct TrackedCall {
    operation: &'static str,
    progress: Box<dyn FnMut() -> Progress + Send>,
}

/// Times the calls on one group's stream, which the GPU runs in order after the host has moved on. Dropping it waits
/// for them.
///
/// It polls from a thread of its own, because a stuck GPU can block the poll too, and the watchdog must keep running.
pub struct StreamMonitor {
    /// Only `drop` leaves this empty.
    worker: Option<Worker>,
}

struct Worker {
    calls: mpsc::Sender<TrackedCall>,
    thread: JoinHandle<()>,
}

impl StreamMonitor {
    pub fn new(group: &'static str) -> Self {
        let (calls, tracked) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            for TrackedCall { operation, mut progress } in tracked {
                let mut timer = watch(operation, group);
                loop {
                    match progress() {
                        // The timeout counts from when the call runs, so the timer starts again.
                        Progress::Queued => timer = watch(operation, group),
                        Progress::Running => (),
                        Progress::Done => break,
                    }
                    std::thread::sleep(POLL);
                }
                drop(timer);
            }
        });
        Self { worker: Some(Worker { calls, thread }) }
    }

    pub fn track(&self, operation: &'static str, progress: impl FnMut() -> Progress + Send + 'static) {
        let worker = self.worker.as_ref().expect("only `drop` takes it");
        worker.calls.send(TrackedCall { operation, progress: Box::new(progress) }).expect("work on the GPU has failed");
    }
}

impl Drop for StreamMonitor {
    fn drop(&mut self) {
        if let Some(Worker { calls, thread }) = self.worker.take()
            && !std::thread::panicking()
        {
            drop(calls);
            thread.join().expect("work on the GPU has failed");
        }
    }
}

/// Adds a tick to each call's wait. Stops at the first call that has waited longer than `timeout`, and returns it.
fn tick(timeout: Duration) -> Option<Call> {
    for call in calls().values_mut() {
        call.waited += TICK;
        if call.waited > timeout {
            return Some(*call);
        }
    }
    None
}

pub fn start(timeout: Period) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(TICK);
            if let Some(Call { operation, group, .. }) = tick(timeout.0) {
                let cause = format!(
                    "{operation} in the {group} group took longer than parallel.timeout ({timeout}); \
                     another rank has stalled or died"
                );
                failure::abort(&cause, EXIT_FAILED);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::Progress::{Done, Queued, Running};
    use super::*;

    #[test]
    fn a_queued_call_is_timed_only_from_when_it_runs() {
        let monitor = StreamMonitor::new("tracked");
        let (report, waits) = mpsc::channel();
        let mut states = [Queued, Queued, Running, Running, Done].into_iter();
        // Each poll also does what a tick of the watchdog would.
        monitor.track("all-reduce", move || {
            for call in calls().values_mut().filter(|call| call.group == "tracked") {
                call.waited += TICK;
                report.send(call.waited).unwrap();
            }
            states.next().unwrap()
        });
        drop(monitor);
        assert_eq!(waits.try_iter().collect::<Vec<_>>(), [1, 1, 1, 2, 3].map(|ticks| ticks * TICK));
        assert!(calls().values().all(|call| call.group != "tracked"));
    }
}
