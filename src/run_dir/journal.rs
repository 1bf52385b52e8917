//! A file that a job appends to for hours, and can put back if it is moved or deleted meanwhile.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::checkpoint::set_aside;
use crate::error::{FileContext, Result};
use crate::files::{Staged, retrying};

pub struct Journal {
    pub path: PathBuf,
    /// The open handle still reaches the file after it has been moved or deleted.
    pub file: File,
}

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(path).while_trying("write", path)?;
        Ok(Self { path: path.into(), file })
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let written = retrying(|| match self.file.write(bytes) {
                // NFS does not keep a file that another host deletes. The run's next save starts a new one.
                Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => Ok(bytes.len()),
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                written => written,
            });
            bytes = &bytes[written.while_trying("write", &self.path)?..];
        }
        Ok(())
    }

    /// Whether the path still names the file that is open.
    pub fn is_in_place(&self) -> bool {
        let Ok(open) = self.file.metadata() else { return false };
        let Ok(named) = fs::metadata(&self.path) else { return false };
        open.dev() == named.dev() && open.ino() == named.ino()
    }

    /// If the file is no longer at its path, copies it back there and continues in the copy. Any other file that has
    /// taken the path is set aside.
    pub fn restore(&mut self) -> Result<()> {
        if self.is_in_place() {
            return Ok(());
        }
        log::warn!("{} was moved, deleted or replaced; putting it back", self.path.display());
        let mut copy = Staged::new(&self.path)?;
        match self.file.rewind().and_then(|()| io::copy(&mut self.file, copy.file())) {
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                copy.file().set_len(0).while_trying("write", &self.path)?;
            }
            copied => copied.map(drop).while_trying("write", &self.path)?,
        }
        if self.path.exists() {
            set_aside(&self.path, "earlier")?;
        }
        copy.replace()?;
        *self = Self::open(&self.path)?;
        Ok(())
    }
}
