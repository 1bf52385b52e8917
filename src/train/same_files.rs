//! Checks that a path leads to the same files on every rank, which a node-local or relative path may not.
//!
//! Only one rank reads the files for each pair of host and working directory. It hashes their sizes and samples of
//! their contents, so that the cost does not grow with the size of the files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use crate::comm::{World, host_name};
use crate::error::{Error, Result};

const OPERATION: &str = "comparing the ranks' files";
const SAMPLE_BYTES: u64 = 16 << 10;
/// These samples are divided among all the files of one comparison, though each file gets at least two.
const SAMPLES: u64 = 1024;

pub struct SameFiles<'a> {
    world: &'a World,
    /// Whether any rank's host or working directory differs from rank 0's.
    is_needed: bool,
    /// Whether this is the first rank of its host and working directory.
    reads_files: bool,
}

impl<'a> SameFiles<'a> {
    pub fn new(world: &'a World) -> Self {
        let own = format!("{} {:?}", host_name(), std::env::current_dir().ok());
        let places = world.all_gather(OPERATION, own.clone());
        let is_needed = places.iter().any(|place| *place != own);
        let reads_files = !places[..world.rank].contains(&own);
        Self { world, is_needed, reads_files }
    }

    /// Refuses `path`, the value of `key`, if the files that `list` returns on some rank differ from rank 0's.
    ///
    /// A rank on which `list` returns `None` is not compared. If that is rank 0, no rank is, and the code that reads
    /// the files is left to report the problem.
    pub fn require(&self, key: &str, path: &str, list: impl Fn() -> Option<Vec<PathBuf>>) -> Result<()> {
        if !self.is_needed {
            return Ok(());
        }
        let own_digest = self
            .world
            .with_heartbeat(OPERATION, || if self.reads_files { list().map(|files| digest(&files)) } else { None });
        let rank_zero_digest = self.world.on_rank_zero(OPERATION, || Ok(own_digest))?;
        self.world.on_all_ranks(OPERATION, || match (own_digest, rank_zero_digest) {
            (Some(own), Some(rank_zero)) if own != rank_zero => Err(Error::config(
                key,
                format!(
                    "the ranks disagree: on {}, from {}, {path} is not what rank 0 sees; \
                     give an absolute path on a shared file system",
                    host_name(),
                    std::env::current_dir().unwrap_or_default().display()
                ),
            )),
            _ => Ok(()),
        })
    }
}

fn digest(files: &[PathBuf]) -> u64 {
    let mut hash = Xxh3::new();
    let samples_per_file = (SAMPLES / files.len().max(1) as u64).max(2);
    for file in files {
        let is_readable = hash_samples(file, samples_per_file, &mut hash).is_ok();
        hash.update(&[is_readable.into()]);
    }
    hash.digest()
}

/// Hashes the file's size, and samples spread evenly from its first byte to its last. They cover all of a small file.
fn hash_samples(path: &Path, max_samples: u64, hash: &mut Xxh3) -> std::io::Result<()> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    hash.update(&size.to_le_bytes());
    let samples = size.div_ceil(SAMPLE_BYTES).min(max_samples);
    let mut bytes = vec![0; size.min(SAMPLE_BYTES) as usize];
    for index in 0..samples {
        let offset = index * (size - bytes.len() as u64) / (samples - 1).max(1);
        file.read_exact_at(&mut bytes, offset)?;
        hash.update(&bytes);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_shows_in_a_small_file_and_a_huge_one_is_only_sampled() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut random = fastrand::Rng::with_seed(3);
        let notices_change = |size: u64, at: u64| {
            // Truncating first leaves a file of zeros.
            file.as_file().set_len(0).unwrap();
            file.as_file().set_len(size).unwrap();
            let before = digest(&[file.path().into()]);
            file.as_file().write_all_at(&[1], at).unwrap();
            digest(&[file.path().into()]) != before
        };
        let sizes: Vec<_> = (0..200).map(|_| 1 + random.u64(..10 * SAMPLE_BYTES)).collect();
        for size in sizes {
            assert!(notices_change(size, random.u64(..size)) && notices_change(size, size));
        }
        let huge = 1 << 30;
        assert!(notices_change(huge, 0) && notices_change(huge, huge - 1) && !notices_change(huge, SAMPLE_BYTES));
    }
}
