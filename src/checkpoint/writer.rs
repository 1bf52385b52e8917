//! Writes a file beside training on the same cores, at little cost to it.
//!
//! Filling the page cache takes several times the processor time of handing the same bytes to the disk, and a training
//! thread that loses its core holds up all the others. So blocks go past the cache until the writer is told to
//! hurry. Then the rest goes into the cache, which is quicker than any disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

const BLOCK_BYTES: usize = 8 << 20;
/// What direct writes ask of an address, on any page size.
const ALIGNMENT: usize = 64 << 10;

pub struct Writer<'a> {
    file: File,
    /// Absent where the file system has no direct writes.
    direct: Option<File>,
    hurry: &'a AtomicBool,
    /// Padding up to `start`, and then the next block so far.
    buffer: Vec<u8>,
    start: usize,
    written: u64,
}

impl<'a> Writer<'a> {
    pub fn create(path: &Path, hurry: &'a AtomicBool) -> io::Result<Self> {
        let file = File::create(path)?;
        let direct = File::options().write(true).custom_flags(libc::O_DIRECT).open(path).ok();
        let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + BLOCK_BYTES);
        let start = buffer.as_ptr().align_offset(ALIGNMENT);
        buffer.resize(start, 0);
        Ok(Self { file, direct, hurry, buffer, start, written: 0 })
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
        let may_go_direct = block.len() == BLOCK_BYTES && !self.hurry.load(Ordering::Relaxed);
        // A real fault, such as a full disk, shows again in the plain write.
        self.direct = self.direct.take().filter(|file| may_go_direct && file.write_all_at(block, self.written).is_ok());
        if self.direct.is_none() {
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
    fn the_file_is_whole_whenever_the_hurry_starts() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
        let mut bytes = vec![0; 3 * BLOCK_BYTES + 5];
        random.fill(&mut bytes);
        for (length, hurried_from) in [(0, 0), (2 * BLOCK_BYTES, usize::MAX), (bytes.len(), 0), (bytes.len(), 12)] {
            let (path, hurry) = (folder.path().join("file"), AtomicBool::new(false));
            let mut writer = Writer::create(&path, &hurry).unwrap();
            for (index, part) in bytes[..length].chunks(1_000_003).enumerate() {
                hurry.store(index >= hurried_from, Ordering::Relaxed);
                writer.write_all(part).unwrap();
            }
            writer.finish().unwrap();
            assert!(std::fs::read(&path).unwrap() == bytes[..length], "{length} bytes");
        }
    }
}
