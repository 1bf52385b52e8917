//! Ends the job when a call waits too long for other ranks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use super::failure;
use crate::config::Period;
use crate::error::EXIT_FAILED;

const TICK: Duration = Duration::from_millis(200);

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
