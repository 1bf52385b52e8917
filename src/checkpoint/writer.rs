//! Writes a file while training runs on the same cores, at little cost to the training.
//!
//! Filling the page cache takes several times the processor time of a direct write of the same bytes, and a training
//! thread that loses its core holds up all the others. So blocks bypass the cache until the write becomes urgent. The
//! rest then goes into the cache, which is quicker than any disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

const BLOCK_BYTES: usize = 8 << 20;
/// A direct write needs an aligned buffer, and this is enough for any page size.
const ALIGNMENT: usize = 64 << 10;

pub struct Writer<'a> {
    file: File,
    /// The same file, opened for direct writes. It is `None` if the file system has none, and after any cached write.
    direct: Option<File>,
    urgent: &'a AtomicBool,
    /// Holds padding up to `start`, for the alignment, and then what there is of the next block.
    buffer: Vec<u8>,
    start: usize,
    written: u64,
}

impl<'a> Writer<'a> {
    pub fn create(path: &Path, urgent: &'a AtomicBool) -> io::Result<Self> {
        let file = File::create(path)?;
        let direct = File::options().write(true).custom_flags(libc::O_DIRECT).open(path).ok();
        let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + BLOCK_BYTES);
        let start = buffer.as_ptr().align_offset(ALIGNMENT);
        buffer.resize(start, 0);
        Ok(Self { file, direct, urgent, buffer, start, written: 0 })
    }

    /// Returns once the file is on disk.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        self.file.sync_all()
    }
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == self.start + BLOCK_BYTES {
            self.flush()?;
        }
        let taken = bytes.len().min(self.start + BLOCK_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        let block = &self.buffer[self.start..];
        let may_go_direct = block.len() == BLOCK_BYTES && !self.urgent.load(Ordering::Relaxed);
        // The error of a direct write is ignored. A real one, such as a full disk, shows again in the cached write.
        let went_direct =
            may_go_direct && self.direct.as_ref().is_some_and(|file| file.write_all_at(block, self.written).is_ok());
        if !went_direct {
            self.direct = None;
            self.file.write_all_at(block, self.written)?;
        }
        self.written += block.len() as u64;
        self.buffer.truncate(self.start);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_complete_whenever_the_write_becomes_urgent() {
        let folder = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(2);
        let mut bytes = vec![0; 3 * BLOCK_BYTES + 5];
        random.fill(&mut bytes);
        for (length, urgent_from) in [(0, 0), (2 * BLOCK_BYTES, usize::MAX), (bytes.len(), 0), (bytes.len(), 12)] {
            let path = folder.path().join("file");
            let urgent = AtomicBool::new(false);
            let mut writer = Writer::create(&path, &urgent).unwrap();
            for (index, part) in bytes[..length].chunks(1_000_003).enumerate() {
                urgent.store(index >= urgent_from, Ordering::Relaxed);
                writer.write_all(part).unwrap();
            }
            writer.finish().unwrap();
            assert!(std::fs::read(&path).unwrap() == bytes[..length], "{length} bytes");
        }
    }
}
