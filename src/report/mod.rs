//! `meshtune report`: the state of some runs as a table, and their curves as one HTML page.

mod axis;
mod chart;
mod curve;
mod folder;
mod metrics;
mod page;
pub mod settings;
mod table;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{FileContext, Result};
use folder::Run;
pub use folder::{runs_at, state_of};

/// Writes the page to `to`, by default `report.html`, and returns the table as text.
pub fn run(run_dirs: &[PathBuf], to: Option<&Path>) -> Result<String> {
    let mut runs = read_runs(run_dirs)?;
    let all_settings = Vec::from_iter(runs.iter().map(|run| &run.settings));
    let keys = settings::differing_keys(&all_settings);
    let labels = Vec::from_iter(all_settings.iter().map(|own| settings::label(own, &keys)));
    for (run, label) in runs.iter_mut().zip(labels) {
        run.label = label;
    }
    let to = to.unwrap_or(Path::new("report.html"));
    if let Some(folder) = to.parent() {
        fs::create_dir_all(folder).in_file(to)?;
    }
    fs::write(to, page::render(&runs)).in_file(to)?;
    log::info!("wrote {}", to.display());
    Ok(table::as_text(&runs))
}

/// A run that cannot be read gets only a warning, so that one damaged run does not hide a whole sweep. If no run can be
/// read, the first problem is returned as the error.
fn read_runs(dirs: &[PathBuf]) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    let mut problems = Vec::new();
    let mut seen = HashSet::new();
    for dir in dirs {
        let run_dirs = match folder::runs_at(dir) {
            Ok(run_dirs) => run_dirs,
            Err(problem) => {
                problems.push(problem);
                continue;
            }
        };
        for run_dir in run_dirs.into_iter().filter(|dir| seen.insert(dir.canonicalize().unwrap_or(dir.clone()))) {
            match Run::read(&run_dir) {
                Ok(run) => runs.push(run),
                Err(problem) => {
                    problems.push(problem);
                    runs.push(Run::unreadable(&run_dir));
                }
            }
        }
    }
    let none_was_read = runs.iter().all(Run::is_unreadable);
    let result = if none_was_read && !problems.is_empty() { Err(problems.remove(0)) } else { Ok(runs) };
    for problem in problems {
        log::warn!("{problem}");
    }
    result
}
