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
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::error::{FileContext, Result};
use folder::Run;

/// Prints the table, and writes the page to `to` or else to `report.html`.
pub fn run(run_dirs: &[PathBuf], to: Option<&Path>) -> Result<()> {
    let runs = run_dirs.iter().map(|dir| Run::read(dir)).collect::<Result<Vec<_>>>()?;
    let to = to.unwrap_or(Path::new("report.html"));
    to.parent().map_or(Ok(()), fs::create_dir_all).in_file(to)?;
    fs::write(to, page::render(&runs)).in_file(to)?;
    log::info!("wrote {}", to.display());
    match io::stdout().write_all(table::as_text(&runs).as_bytes()) {
        // The reader was `head`, or the like.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.while_trying("write to", Path::new("standard output")),
    }
}
