//! Remote storage through the site's own tool: fetching a model or data, and uploading what a run saves.

mod command;
mod fetch;
mod process;
#[cfg(test)]
mod tests;
mod upload;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

pub use fetch::fetch;
pub use upload::{UploadLimits, Uploader};

/// A tool that is slower than this counts as hung.
const MIN_BYTES_PER_SECOND: u64 = 1_000_000;

/// Whether a path starts with `scheme://`.
pub fn is_remote(path: &str) -> bool {
    scheme(path).is_some()
}

fn scheme(path: &str) -> Option<&str> {
    // A URL's scheme cannot have an underscore, but the name of an rclone remote can.
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "+-._".contains(letter);
    let (scheme, _) = path.split_once("://")?;
    let is_valid = scheme.starts_with(|letter: char| letter.is_ascii_alphanumeric()) && scheme.chars().all(is_allowed);
    is_valid.then_some(scheme)
}

fn has_scheme(path: &str, name: &str) -> bool {
    scheme(path).is_some_and(|scheme| scheme.eq_ignore_ascii_case(name))
}

fn max_transfer_time(bytes: u64) -> Duration {
    Duration::from_secs(bytes / MIN_BYTES_PER_SECOND)
}

/// Every file at or below `path`.
fn files_below(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        files.extend(files_below(&entry?.path())?);
    }
    Ok(files)
}
