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

struct Call {
    operation: &'static str,
    group: &'static str,
    /// Counted in ticks and not by the clock, so that a job that is suspended as a whole can go on afterwards.
    waited: Duration,
}

static CALLS: Mutex<BTreeMap<u64, Call>> = Mutex::new(BTreeMap::new());

fn calls() -> MutexGuard<'static, BTreeMap<u64, Call>> {
    CALLS.lock().expect("nothing panics with the calls locked")
}

/// A call that is timed until this is dropped.
pub struct Watch(u64);

pub fn watch(operation: &'static str, group: &'static str) -> Watch {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let id = NEXT.fetch_add(1, Ordering::Relaxed);
    calls().insert(id, Call { operation, group, waited: Duration::ZERO });
    Watch(id)
}

impl Drop for Watch {
    fn drop(&mut self) {
        calls().remove(&self.0);
    }
}

/// How far a GPU has come with a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// It waits for this rank's own earlier work, which is no stall however long it takes.
    Queued,
    Running,
    Done,
}

type Followed = (&'static str, Box<dyn FnMut() -> Progress + Send>);

/// Times one group's calls that a GPU runs, in order, after the host has moved on. Dropping it waits for them.
///
/// It asks from a thread of its own: a stuck GPU can block the question too, and the watchdog must stay awake.
pub struct Follower(Option<(mpsc::Sender<Followed>, JoinHandle<()>)>);

impl Follower {
    pub fn new(group: &'static str) -> Self {
        let (sender, followed) = mpsc::channel::<Followed>();
        let thread = std::thread::spawn(move || {
            for (operation, mut progress) in followed {
                let mut timed = watch(operation, group);
                loop {
                    match progress() {
                        Progress::Queued => timed = watch(operation, group),
                        Progress::Running => (),
                        Progress::Done => break,
                    }
                    std::thread::sleep(POLL);
                }
                drop(timed);
            }
        });
        Self(Some((sender, thread)))
    }

    pub fn follow(&self, operation: &'static str, progress: impl FnMut() -> Progress + Send + 'static) {
        let (sender, _) = self.0.as_ref().expect("only `drop` takes it");
        sender.send((operation, Box::new(progress))).expect("work on the GPU has failed");
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take().filter(|_| !std::thread::panicking()) {
            drop(sender);
            thread.join().expect("work on the GPU has failed");
        }
    }
}

pub fn start(timeout: Period) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(TICK);
            let overdue = calls().values_mut().find_map(|call| {
                call.waited += TICK;
                (call.waited > timeout.0).then_some((call.operation, call.group))
            });
            if let Some((operation, group)) = overdue {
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
        let (follower, (report, waits)) = (Follower::new("followed"), mpsc::channel());
        let mut states = [Queued, Queued, Running, Running, Done].into_iter();
        // Each question also does what a tick of the watchdog would.
        follower.follow("all-reduce", move || {
            for call in calls().values_mut().filter(|call| call.group == "followed") {
                call.waited += TICK;
                report.send(call.waited).unwrap();
            }
            states.next().unwrap()
        });
        drop(follower);
        assert_eq!(waits.try_iter().collect::<Vec<_>>(), [1, 1, 1, 2, 3].map(|ticks| ticks * TICK));
        assert!(calls().values().all(|call| call.group != "followed"));
    }
}
