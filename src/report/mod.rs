//! `meshtune report`: the state of some runs as a table, and their curves as one HTML page.

mod axis;
mod chart;
mod curve;
mod folder;
mod metrics;
mod page;
mod table;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{FileContext, Result};
use folder::Run;

/// Writes the page to `to` or else to `report.html`, and returns the table.
pub fn run(run_dirs: &[PathBuf], to: Option<&Path>) -> Result<String> {
    let run_dirs = run_dirs.iter().map(|dir| folder::runs_at(dir)).collect::<Result<Vec<_>>>()?.concat();
    let runs = run_dirs.iter().map(|dir| Run::read(dir)).collect::<Result<Vec<_>>>()?;
    let to = to.unwrap_or(Path::new("report.html"));
    to.parent().map_or(Ok(()), fs::create_dir_all).in_file(to)?;
    fs::write(to, page::render(&runs)).in_file(to)?;
    log::info!("wrote {}", to.display());
    Ok(table::as_text(&runs))
}
