//! Reasons to save and stop before the run's end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGTERM, SIGUSR1};

use crate::config::Period;
use crate::error::{FileContext, Result};

/// Before any save has been timed: a slow shared file system's bytes per second, for the whole job.
const ASSUMED_WRITE_RATE: f64 = 300e6;
/// For committing, and for the launcher to wind up.
const EXIT_MARGIN: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    Signal,
    TimeLimit,
    StopAfter,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Signal => "signal",
            Self::TimeLimit => "time-limit",
            Self::StopAfter => "stop-after",
        }
    }

    /// Tells a job script, which sees only the exit code, whether requeueing makes sense.
    pub fn report_to_script(self, steps_advanced: u64) -> Result<()> {
        let Some(path) = std::env::var_os("MESHTUNE_STOP_FILE") else { return Ok(()) };
        std::fs::write(&path, format!("cause={}\nsteps_advanced={steps_advanced}\n", self.name()))
            .while_trying("write", path.as_ref())
    }
}

pub struct StopConditions {
    started: Instant,
    signalled: Arc<AtomicBool>,
    time_limit: Option<Duration>,
    allocation_ends: Option<Instant>,
    /// How long a save is expected to take until one has been timed.
    first_save: Duration,
}

impl StopConditions {
    /// Call first of all: from here on USR1 and TERM ask for a stop instead of killing the rank.
    pub fn listen() -> Self {
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in [SIGUSR1, SIGTERM] {
            signal_hook::flag::register(signal, signalled.clone()).expect("these signals can be caught");
        }
        Self { started: Instant::now(), signalled, time_limit: None, allocation_ends: None, first_save: Duration::ZERO }
    }

    pub fn limit_allocation(&mut self, ends: Option<Instant>) {
        self.allocation_ends = ends;
    }

    /// When to stop waiting for uploads, so that the job still ends by itself and is requeued.
    pub fn upload_deadline(&self) -> Option<Instant> {
        self.allocation_ends.and_then(|end| end.checked_sub(EXIT_MARGIN / 2))
    }

    pub fn limit_time(&mut self, time_limit: Option<Period>, checkpoint_bytes: u64) {
        self.time_limit = time_limit.map(|limit| limit.0);
        let allocation_left = self.allocation_ends.map(|end| end.saturating_duration_since(Instant::now()));
        // A mere guess must not use up a short job, which would then be requeued after every step.
        let job = self.time_limit.into_iter().chain(allocation_left).min().unwrap_or_default();
        self.first_save = Duration::from_secs_f64(checkpoint_bytes as f64 / ASSUMED_WRITE_RATE).min(job / 10);
    }

    /// Whether to stop now rather than do more work that takes about `next`.
    pub fn cause(&self, next: Duration, longest_save: Option<Duration>) -> Option<Cause> {
        let save = longest_save.unwrap_or(self.first_save);
        // Twice, since a save may have to wait for the one before it.
        let reserve = 2 * save + EXIT_MARGIN;
        let over_limit = self.time_limit.is_some_and(|limit| self.started.elapsed() + next + save > limit);
        let allocation_ending = self.allocation_ends.is_some_and(|end| Instant::now() + 2 * next + reserve > end);
        if self.signalled.load(Ordering::Relaxed) {
            Some(Cause::Signal)
        } else {
            (over_limit || allocation_ending).then_some(Cause::TimeLimit)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allocation_keeps_time_for_a_step_and_a_save() {
        let seconds = Duration::from_secs;
        let mut conditions = StopConditions {
            started: Instant::now(),
            signalled: Arc::default(),
            time_limit: None,
            allocation_ends: None,
            first_save: seconds(0),
        };
        conditions.limit_allocation(Some(Instant::now() + seconds(100)));
        conditions.limit_time(None, 30_000_000_000);
        assert_eq!(conditions.cause(seconds(1), None), None);
        assert_eq!(conditions.cause(seconds(35), None), Some(Cause::TimeLimit));
        assert_eq!(conditions.cause(seconds(1), Some(seconds(40))), Some(Cause::TimeLimit));
        assert_eq!(conditions.cause(seconds(1), Some(seconds(10))), None);
        assert_eq!(conditions.cause(seconds(35), Some(seconds(10))), Some(Cause::TimeLimit));
    }
}
