//! Reads a run's state, settings and metrics from its folder, in which a job may be writing at the same time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::metrics::Metrics;
use crate::checkpoint::{CONFIG_FILE, Checkpoints};
use crate::error::{Error, FileContext, Result};
use crate::run_dir::lock::is_held;
use crate::run_dir::status::{self, RunState, RunStatus};
use crate::run_dir::{FINAL, LOG_FILE, metrics::FILE as METRICS_FILE};

const UNREADABLE: &str = "unreadable";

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

fn is_run(dir: &Path) -> bool {
    [status::FILE, METRICS_FILE, CONFIG_FILE, LOG_FILE].iter().any(|name| dir.join(name).exists())
}

/// Returns `dir` itself if it is a run's folder. Otherwise returns the runs' folders in it, such as a sweep's.
pub fn runs_at(dir: &Path) -> Result<Vec<PathBuf>> {
    if is_run(dir) {
        return Ok(vec![dir.into()]);
    }
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>).in_file(dir)?;
    let mut runs = Vec::from_iter(entries.iter().map(|entry| entry.path()).filter(|path| is_run(path)));
    if runs.is_empty() {
        return Err(Error::input(dir.display(), "is not a run's folder, and holds none; give the output.dir of a run"));
    }
    // Names that differ only in a final number are sorted by length first, so that task-2 comes before task-10.
    runs.sort_by_cached_key(|path| {
        let name = path.to_string_lossy();
        let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        (stem.to_owned(), name.len(), path.clone())
    });
    Ok(runs)
}

impl Run {
    pub fn read(dir: &Path) -> Result<Self> {
        let status = RunStatus::read(dir)?;
        Ok(Self {
            name: name(dir),
            state: state(dir, status.map(|status| status.state)),
            total_steps: status.map(|status| status.total_steps),
            checkpoint: newest_checkpoint(dir),
            settings: settings(&dir.join(CONFIG_FILE))?,
            metrics: Metrics::read(&dir.join(METRICS_FILE))?,
        })
    }

    /// The table's placeholder for a run that [`Self::read`] fails on.
    pub fn unreadable(dir: &Path) -> Self {
        Self {
            name: name(dir),
            state: UNREADABLE,
            total_steps: None,
            checkpoint: newest_checkpoint(dir),
            settings: BTreeMap::new(),
            metrics: Metrics::default(),
        }
    }

    pub fn is_unreadable(&self) -> bool {
        self.state == UNREADABLE
    }
}

fn name(dir: &Path) -> String {
    dir.components().as_path().display().to_string()
}

fn state(dir: &Path, recorded: Option<RunState>) -> &'static str {
    match recorded {
        Some(RunState::Finished) => "finished",
        Some(RunState::Stopped) => "stopped",
        Some(RunState::Failed) => "failed",
        Some(RunState::Running) | None if is_held(dir) => "running",
        None if dir.join(FINAL).is_dir() => "finished",
        Some(RunState::Running) | None => "interrupted",
    }
}

fn newest_checkpoint(dir: &Path) -> Option<u64> {
    let checkpoints = Checkpoints::of_run(dir);
    checkpoints.steps().ok()?.into_iter().find(|&step| checkpoints.has_manifest(step))
}

/// Reads the config as plain TOML and not as a `Config`, so that another release's keys are shown too.
fn settings(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut settings = BTreeMap::new();
    if path.exists() {
        let config: toml::Table = fs::read_to_string(path).in_file(path)?.parse().in_file(path)?;
        for (name, table) in &config {
            let Some(entries) = table.as_table() else { continue };
            for (key, value) in entries {
                settings.insert(format!("{name}.{key}"), value.to_string());
            }
        }
    }
    Ok(settings)
}
