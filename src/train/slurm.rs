//! When Slurm will end this job.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use crate::comm::World;
use crate::error::Result;

/// `None` unless this is a Slurm job with a limit. All ranks call it together, and only rank 0 asks Slurm.
pub fn deadline(world: &World) -> Result<Option<Instant>> {
    let left = world.on_rank_zero("asking Slurm for the time limit", || Ok(time_left()))?;
    Ok(left.and_then(|left| Instant::now().checked_add(left)))
}

fn time_left() -> Option<Duration> {
    let job = std::env::var("SLURM_JOB_ID").ok()?;
    // Slurm sets this from version 23.02.
    if let Some(end) = std::env::var("SLURM_JOB_END_TIME").ok().and_then(|seconds| seconds.parse().ok()) {
        return Some(Duration::from_secs(end).saturating_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?));
    }
    let mut squeue = Command::new("squeue");
    // These hold a user's default filters, which could hide the job.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        squeue.env_remove(name);
    }
    let answer = squeue.args(["--noheader", "--format=%A %L", "--jobs", &job]).stdin(Stdio::null()).output();
    let answer = answer.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // An array's own id lists all its tasks.
    let left = answer.lines().find_map(|line| line.strip_prefix(&job)?.strip_prefix(' '));
    if left.is_none() {
        log::warn!("squeue did not give job {job}'s time limit; set train.time_limit to save before it");
    }
    parse_slurm_time(left?.trim())
}

/// `[days-][hours:]minutes:seconds`; `None` for "UNLIMITED" and the like.
fn parse_slurm_time(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let seconds = clock.split(':').try_fold(0, |sum, part| Some(60 * sum + u64::from(part.parse::<u32>().ok()?)))?;
    Some(Duration::from_secs(86_400 * u64::from(days.parse::<u32>().ok()?) + seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_times_parse() {
        let seconds = ["0:07", "59:01", "2:00:03", "1-02:00:03", "UNLIMITED", "INVALID", ""]
            .map(|text| parse_slurm_time(text).map(|time| time.as_secs()));
        assert_eq!(seconds, [Some(7), Some(3541), Some(7203), Some(93_603), None, None, None]);
    }
}
