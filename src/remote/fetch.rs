//! Copies a remote file or folder to the local disk, once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use super::command::CopyCommand;
use super::process::Timeout;
use super::{files_below, has_scheme};
use crate::config::Remote;
use crate::error::{Error, FileContext, Result};
use crate::files::discard;

const HUB_DATASET_PAGES: &str = "https://huggingface.co/datasets/";

/// Returns the path of the local copy of `from`, which is below `into` and has the same base name.
///
/// A complete copy from an earlier call is reused. Only one process at a time may fetch into a folder. A tool that
/// writes nothing new for `timeout` is killed.
pub fn fetch(settings: &Remote, from: &str, into: &Path, timeout: Duration) -> Result<PathBuf> {
    if settings.fetch.is_none() && from.starts_with(HUB_DATASET_PAGES) {
        return Err(Error::input(from, "write a hub's data set as hf://datasets/OWNER/NAME[@REVISION][/PATH]"));
    }
    let name = base_name(from)?;
    // The tool could mistake a relative path for an option ("-run") or for one of its remotes ("run:1").
    let into = std::path::absolute(into).while_trying("resolve", into)?;
    // Each source gets its own folder, since two may have the same base name.
    let key = format!("{:016x}", xxh3_64(from.trim_end_matches('/').as_bytes()));
    let published = into.join(&key);
    let local = published.join(name);
    if local.exists() {
        log::info!("using the copy of {from} in {}", local.display());
        return Ok(local);
    }
    let command = CopyCommand::for_fetch(settings.fetch.as_deref(), from)?;

    fs::create_dir_all(&into).while_trying("create", &into)?;
    for entry in fs::read_dir(&into).while_trying("list", &into)?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(key.as_bytes()) {
            discard(&entry.path());
        }
    }
    // Each attempt gets a new name, since a killed job's command may still be writing under the old one.
    let partial = TempDir::with_prefix_in(format!("{key}.partial-"), &into).while_trying("write in", &into)?;
    let target = partial.path().join(name);
    log::info!("fetching {from}");
    let timeout = Timeout::Idle { duration: timeout, folder: partial.path() };
    command.copy(from, &target, timeout).map_err(|error| Error::input(from, error))?;

    // An object store has no folders, so a tool may copy a path that does not exist without complaint.
    let files = if target.exists() { files_below(&target).while_trying("list", &target)? } else { Vec::new() };
    if files.is_empty() {
        return Err(Error::input(from, "the fetch command succeeded but brought no file; does this path exist?"));
    }
    for file in files {
        File::open(&file).and_then(|file| file.sync_all()).while_trying("flush", &file)?;
    }
    fs::rename(partial.path(), &published).while_trying("create", &published)?;
    Ok(local)
}

fn base_name(from: &str) -> Result<&str> {
    let mut path = from.split_once("://").map_or(from, |(_, path)| path);
    if has_scheme(from, "http") || has_scheme(from, "https") {
        path = path.split(['?', '#']).next().unwrap_or(path);
    }
    if path.contains('*') {
        return Err(Error::input(from, "a remote path cannot be a pattern; list the files"));
    }
    let name = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    if matches!(name, "" | "." | "..") {
        return Err(Error::input(from, "a remote path must end in the name of a file or a folder"));
    }
    Ok(name)
}
