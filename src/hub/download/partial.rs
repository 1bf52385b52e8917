//! The unfinished download of a large file. It is kept so that if a job is killed, the next one can resume it.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};

use crate::error::{FileContext, Result};
use crate::hub::cache::has_size;

/// An unfinished blob that this job has locked. Dropping it leaves the file for the next job.
pub struct Partial {
    pub file: File,
    path: PathBuf,
    blob: PathBuf,
}

fn path_for(blob: &Path) -> PathBuf {
    blob.with_extension("meshtune.incomplete")
}

impl Partial {
    /// Returns `None`, without waiting, if another job has locked the file, another user owns it, or the file system
    /// has no locks.
    pub fn try_lock(blob: &Path) -> Option<Self> {
        let path = path_for(blob);
        fs::create_dir_all(path.parent()?).ok()?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path).ok()?;
        file.try_lock().ok()?;
        let partial = Self { file, path, blob: blob.into() };
        // The job that held the lock may have renamed the file to the blob between our opening and locking it.
        partial.is_still_at_path().then_some(partial)
    }

    /// Removes any unfinished download of a blob that is already complete.
    pub fn remove_for(blob: &Path) {
        fs::remove_file(path_for(blob)).ok();
    }

    fn is_still_at_path(&self) -> bool {
        match (self.file.metadata(), fs::metadata(&self.path)) {
            (Ok(opened), Ok(at_path)) => opened.ino() == at_path.ino(),
            _ => false,
        }
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.file.metadata().while_trying("read", &self.path)?.len() == 0)
    }

    pub fn clear(&mut self) -> Result<()> {
        self.file.set_len(0).while_trying("write", &self.path)
    }

    pub fn sha256(&mut self) -> Result<String> {
        let digest = |file: &mut File| -> io::Result<_> {
            let mut context = Context::new(&SHA256);
            let mut buffer = vec![0; 1 << 20];
            file.rewind()?;
            loop {
                match file.read(&mut buffer)? {
                    0 => return Ok(context.finish()),
                    count => context.update(&buffer[..count]),
                }
            }
        };
        let digest = digest(&mut self.file).while_trying("read", &self.path)?;
        Ok(digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Renames the finished file to the blob. If another job's blob is already there it stays, because on NFS replacing
    /// it would break its readers.
    pub fn finish(self, size: u64) -> Result<()> {
        if has_size(&self.blob, size) {
            return Ok(());
        }
        self.file.sync_all().while_trying("write", &self.blob)?;
        let renamed = if self.is_still_at_path() {
            fs::rename(&self.path, &self.blob)
        } else {
            Err(io::Error::other("its download was removed meanwhile"))
        };
        // Where locks hold only within a node, another node's job may have finished this same file.
        if has_size(&self.blob, size) { Ok(()) } else { renamed.while_trying("write", &self.blob) }
    }
}
