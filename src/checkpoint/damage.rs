//! Tells a damaged checkpoint from one that cannot be read just now.
//!
//! A checkpoint is damaged if a file is missing, has the wrong size, or fails its checksum. That is reported as
//! [`Error::Refused`]. An I/O error says nothing about the checkpoint itself, and is an [`Error::Failed`].

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::comm::World;
use crate::error::{Error, FileContext, Result};
use crate::files::retrying;

/// Opens one of a checkpoint's files, and passes it to `read`.
pub(super) fn read_stored<T>(path: &Path, read: impl Fn(File) -> io::Result<T>) -> Result<T> {
    // The inner error is damage. The outer one is an I/O error, which is retried.
    let attempt = || match File::open(path).and_then(&read) {
        Err(error) if is_missing(path) => Ok(Err(error)),
        outcome => outcome.map(Ok),
    };
    retrying(attempt).while_trying("read", path)?.in_file(path)
}

/// This lists the folder, since NFS may keep reporting a file as missing after it has once failed to find it.
fn is_missing(path: &Path) -> bool {
    let Some(folder) = path.parent() else { return false };
    let Some(name) = path.file_name() else { return false };
    match fs::read_dir(Path::new(".").join(folder)) {
        Ok(mut entries) => entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() != name)),
        Err(error) if error.kind() == ErrorKind::NotFound => is_missing(folder),
        Err(error) => error.kind() == ErrorKind::NotADirectory,
    }
}

/// All ranks call this with what they found wrong with the checkpoint in `folder`, and get the same first damage.
/// It fails if a rank could not read the checkpoint, since skipping a good one would throw work away.
pub fn agree_on_damage(world: &World, folder: &Path, own_error: Option<&Error>) -> Result<Option<String>> {
    const OPERATION: &str = "checking a checkpoint";
    world.on_all_ranks(OPERATION, || match own_error {
        // A rank that cannot see the folder at all has lost its file system.
        Some(error) if matches!(error, Error::Failed(_)) || !folder.exists() => Err(Error::Failed(format!(
            "{error}. The checkpoint may well be good, so run the same command again. \
             If it stays unreadable, move {} away to go on from the one before",
            folder.display()
        ))),
        _ => Ok(()),
    })?;
    Ok(world.first_error(OPERATION, own_error))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn only_a_file_that_is_not_listed_counts_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let read = |mut file: File| file.read(&mut [0]);
        fs::write(&file, "x").unwrap();
        assert_eq!(read_stored(&file, read).unwrap(), 1);
        for missing in ["other", "gone/file", "file/file"] {
            assert!(matches!(read_stored(&folder.path().join(missing), read), Err(Error::Refused(_))), "{missing}");
        }
        let denied = read_stored(&file, |_| Err::<(), _>(ErrorKind::NotFound.into()));
        assert!(matches!(denied, Err(Error::Failed(_))));
    }
}
