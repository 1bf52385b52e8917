//! File helpers: reading users' text, finding their cache folder, and writing files atomically without a lock.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use encoding_rs_rw::{DecodingReader, MalformedError};
use tempfile::NamedTempFile;

use crate::error::{Error, FileContext, Result};

const PREFIX: &str = ".meshtune-";
const SUFFIX: &str = ".partial";
/// A staged file this old was left by a killed job, since a live writer modifies its file far more often.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// The pauses between the attempts of [`retrying`].
const RETRY_PAUSES: [Duration; 3] = [Duration::from_millis(100), Duration::from_millis(900), Duration::from_secs(3)];

/// `$XDG_CACHE_HOME`, or else `~/.cache`.
pub fn user_cache() -> Option<PathBuf> {
    match std::env::var_os("XDG_CACHE_HOME") {
        Some(dir) if !dir.is_empty() => Some(dir.into()),
        _ => std::env::home_dir().map(|home| home.join(".cache")),
    }
}

/// Removes a folder of ours, if it exists. That can fail, as when someone has one of its files open on NFS. A failure
/// only wastes space, so it gives a warning and the run continues.
pub fn discard(folder: &Path) {
    if let Err(error) = fs::remove_dir_all(folder)
        && error.kind() != ErrorKind::NotFound
    {
        log::warn!("cannot remove {}: {error}", folder.display());
    }
}

/// Retries `attempt` for a few seconds, since a network file system's errors are often transient.
pub fn retrying<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    for pause in RETRY_PAUSES {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(_) => std::thread::sleep(pause),
        }
    }
    attempt()
}

/// Decodes a user's text to UTF-8, and drops the byte-order mark that some editors add. With such a mark the input may
/// be UTF-16. If the text is malformed, the reader yields everything before that point and then fails.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodingReader::new(io::BufReader::with_capacity(1 << 16, bytes), encoding_rs::UTF_8.new_decoder())
}

/// What to tell the user when reading from [`decoded`] fails.
pub fn read_problem(error: &io::Error) -> String {
    match MalformedError::wrapped_in(error) {
        Some(_) => "is not valid UTF-8, or UTF-16 with a byte-order mark; save the file as UTF-8".into(),
        None => error.to_string(),
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    match decoded(File::open(path).in_file(path)?).read_to_string(&mut text) {
        Ok(_) => Ok(text),
        Err(error) if MalformedError::wrapped_in(&error).is_some() => {
            let line = text.matches('\n').count() + 1;
            Err(Error::input(format!("{}, line {line}", path.display()), read_problem(&error)))
        }
        Err(error) => Err(error).in_file(path),
    }
}

/// A temporary file beside its target, which is renamed into place once it is complete. Dropping it removes it.
pub struct Staged {
    file: NamedTempFile,
    target: PathBuf,
}

impl Staged {
    pub fn new(target: &Path) -> Result<Self> {
        let dir = match target.parent() {
            Some(dir) if !dir.as_os_str().is_empty() => dir,
            _ => Path::new("."),
        };
        fs::create_dir_all(dir).while_trying("create", dir)?;
        remove_abandoned(dir);
        // A group may share the folder, so the umask decides who may read. tempfile would allow only the owner.
        let file = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(SUFFIX)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(dir)
            .while_trying("write in", dir)?;
        Ok(Self { file, target: target.into() })
    }

    /// Replaces `target` with `bytes` atomically.
    pub fn write(target: &Path, bytes: &[u8]) -> Result<()> {
        let mut staged = Self::new(target)?;
        staged.file().write_all(bytes).while_trying("write", target)?;
        staged.replace()
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn file(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    pub fn replace(self) -> Result<()> {
        self.file.as_file().sync_all().while_trying("write", &self.target)?;
        self.file.persist(&self.target).map(drop).while_trying("write", &self.target)
    }

    /// Like `replace`, for a target that is named after its content. If another job wrote the target first, its file
    /// stays, because on NFS replacing it would break the jobs that have it open.
    pub fn publish(self) -> Result<()> {
        self.file.as_file().sync_all().while_trying("write", &self.target)?;
        match self.file.persist_noclobber(&self.target) {
            Ok(_) => Ok(()),
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(()),
            // Some file systems have neither an exclusive rename nor hard links.
            Err(failure) => failure.file.persist(&self.target).map(drop).while_trying("write", &self.target),
        }
    }
}

/// The entries of a folder, skipping any that cannot be read. A missing or unreadable folder has none.
pub fn readable_entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn staged_files(dir: &Path) -> impl Iterator<Item = fs::DirEntry> {
    let is_staged = |name: &str| name.starts_with(PREFIX) && name.ends_with(SUFFIX);
    readable_entries(dir).filter(move |entry| entry.file_name().to_str().is_some_and(is_staged))
}

/// Removes old staged files that killed jobs left. They may be another user's, so a failure is ignored.
fn remove_abandoned(dir: &Path) {
    for entry in staged_files(dir) {
        if let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified())
            && modified.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}

/// Removes all staged files, however recent. Use it only in a folder that no other job can be writing to.
pub fn remove_staged(dir: &Path) {
    for entry in staged_files(dir) {
        fs::remove_file(entry.path()).ok();
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn malformed_text_is_refused_by_its_line() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("text");
        for bytes in [&b"a\nb\xe9"[..], b"\xff\xfea\0\n\0\0\xd8b\0"] {
            fs::write(&path, bytes).unwrap();
            assert!(read_text(&path).unwrap_err().to_string().contains("text, line 2: is not valid UTF-8, or UTF-16"));
        }
    }

    #[test]
    fn the_first_to_publish_wins_and_nothing_is_left_behind() {
        let dir = tempfile::tempdir().unwrap();
        let target = dir.path().join("file");
        let writers = ["first", "second"].map(|text| {
            let mut staged = Staged::new(&target).unwrap();
            staged.file().write_all(text.as_bytes()).unwrap();
            staged
        });
        assert!(!target.exists());
        for staged in writers {
            staged.publish().unwrap();
        }
        assert_eq!(fs::read_to_string(&target).unwrap(), "first");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn only_old_partial_files_are_cleared() {
        let dir = tempfile::tempdir().unwrap();
        let now = SystemTime::now();
        let old = now - 2 * ABANDONED_AFTER;
        let files = [(".meshtune-a.partial", old), (".meshtune-b.partial", now), ("theirs.partial", old)];
        for (name, time) in files {
            File::create(dir.path().join(name)).unwrap().set_modified(time).unwrap();
        }
        Staged::write(&dir.path().join("file"), b"").unwrap();
        assert_eq!(files.map(|(name, _)| dir.path().join(name).exists()), [false, true, true]);
    }
}
