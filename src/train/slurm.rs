//! Finds out when Slurm will end this job.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use crate::comm::World;
use crate::error::Result;

/// Returns `None` outside a Slurm job with a time limit. All ranks call it together, and only rank 0 asks Slurm.
pub fn deadline(world: &World) -> Result<Option<Instant>> {
    let left = world.on_rank_zero("asking Slurm for the time limit", || Ok(time_left()))?;
    Ok(left.and_then(|left| Instant::now().checked_add(left)))
}

fn time_left() -> Option<Duration> {
    let job = std::env::var("SLURM_JOB_ID").ok()?;
    // Slurm sets this from version 23.02.
    if let Ok(end) = std::env::var("SLURM_JOB_END_TIME")
        && let Ok(end) = end.parse()
    {
        let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
        return Some(Duration::from_secs(end).saturating_sub(now));
    }
    let mut squeue = Command::new("squeue");
    // These variables hold a user's default filters, which could hide the job.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        squeue.env_remove(name);
    }
    let answer = squeue.args(["--noheader", "--format=%A %L", "--jobs", &job]).stdin(Stdio::null()).output();
    let answer = answer.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // For the id of a job array, squeue lists all the array's tasks, so this job's line has to be picked out.
    let left = answer.lines().find_map(|line| line.strip_prefix(&job)?.strip_prefix(' '));
    let Some(left) = left else {
        log::warn!("squeue did not give job {job}'s time limit; set train.time_limit to save before it");
        return None;
    };
    parse_slurm_time(left.trim())
}

/// Parses `[days-][hours:]minutes:seconds`. Returns `None` for "UNLIMITED" and the like.
fn parse_slurm_time(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let mut seconds = 0;
    for part in clock.split(':') {
        seconds = 60 * seconds + number(part)?;
    }
    Some(Duration::from_secs(86_400 * number(days)? + seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_times_parse() {
        for (text, seconds) in [("0:07", 7), ("59:01", 3541), ("2:00:03", 7203), ("1-02:00:03", 93_603)] {
            assert_eq!(parse_slurm_time(text), Some(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["UNLIMITED", "INVALID", ""] {
            assert_eq!(parse_slurm_time(text), None, "{text}");
        }
    }
}
