//! What a run's folder says about it. The job may be writing there meanwhile.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::metrics::Metrics;
use crate::checkpoint::Checkpoints;
use crate::error::{Error, FileContext, Result};
use crate::train::status::{RunState, RunStatus, STALE_AFTER};

pub struct Run {
    pub name: String,
    pub state: &'static str,
    pub total_steps: Option<u64>,
    /// The step of the newest committed checkpoint.
    pub checkpoint: Option<u64>,
    /// Each "table.key" of the config, with its value as TOML spells it.
    pub settings: BTreeMap<String, String>,
    pub metrics: Metrics,
}

impl Run {
    pub fn read(dir: &Path) -> Result<Self> {
        fs::metadata(dir).in_file(dir)?;
        if !["run.json", "metrics.jsonl", "config.toml", "train.log"].iter().any(|name| dir.join(name).exists()) {
            return Err(Error::input(dir.display(), "is not a run's folder; give the output.dir of a run"));
        }
        let status = RunStatus::read(dir)?;
        Ok(Self {
            name: dir.components().as_path().display().to_string(),
            state: state(dir, status.map(|status| status.state)),
            total_steps: status.map(|status| status.total_steps),
            checkpoint: newest_checkpoint(dir),
            settings: settings(&dir.join("config.toml"))?,
            metrics: Metrics::read(&dir.join("metrics.jsonl"))?,
        })
    }
}

fn state(dir: &Path, recorded: Option<RunState>) -> &'static str {
    let heartbeat = fs::metadata(dir.join("lock/owner.json")).and_then(|file| file.modified());
    // A heartbeat in the future comes from a host whose clock is ahead of ours.
    let alive = heartbeat.is_ok_and(|time| time.elapsed().unwrap_or_default() <= STALE_AFTER);
    match recorded {
        Some(RunState::Finished) => "finished",
        Some(RunState::Stopped) => "stopped",
        Some(RunState::Failed) => "failed",
        Some(RunState::Running) | None if alive => "running",
        None if dir.join("final").is_dir() => "finished",
        Some(RunState::Running) | None => "interrupted",
    }
}

fn newest_checkpoint(dir: &Path) -> Option<u64> {
    let checkpoints = Checkpoints::of_run(dir);
    checkpoints.steps().ok()?.into_iter().find(|&step| checkpoints.has_manifest(step))
}

/// Plain TOML rather than a `Config`, so that another release's keys are shown too.
fn settings(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut settings = BTreeMap::new();
    if path.exists() {
        let config: toml::Table = fs::read_to_string(path).in_file(path)?.parse().in_file(path)?;
        for (name, table) in &config {
            let entries = table.as_table().into_iter().flatten();
            settings.extend(entries.map(|(key, value)| (format!("{name}.{key}"), value.to_string())));
        }
    }
    Ok(settings)
}
