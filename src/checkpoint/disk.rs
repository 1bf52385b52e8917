//! Operations on folders that saving, loading and exporting have in common.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{FileContext, Result};

/// Renames a folder or file to `LABEL-N-NAME`, which frees its name and keeps it for the user to look at.
pub fn set_aside(path: &Path, label: &str) -> Result<PathBuf> {
    let name = path.file_name().unwrap_or_default().display();
    let mut candidates = (1..).map(|copy| path.with_file_name(format!("{label}-{copy}-{name}")));
    let kept = candidates.find(|candidate| !candidate.exists()).expect("some name is free");
    fs::rename(path, &kept).while_trying("rename", path)?;
    Ok(kept)
}

/// Makes a folder's entries survive a power cut.
pub(super) fn sync_folder(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some network file systems cannot sync a folder, and have no need to.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result.while_trying("sync", folder),
    }
}

/// The names of a folder's entries, sorted. A missing folder has none.
pub(super) fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.while_trying("list", folder)?,
    };
    let mut names = Vec::new();
    for entry in entries {
        names.push(entry.while_trying("list", folder)?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}
