//! Whether a path leads to the same files on every rank. A node-local or relative one may not.
//!
//! One rank looks for each host and working directory, and compares sizes and samples, so that the cost does not grow
//! with the files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use crate::comm::{World, host_name};
use crate::error::{Error, Result};

const OPERATION: &str = "comparing the ranks' files";
const SAMPLE_BYTES: u64 = 16 << 10;
/// For all the files of one comparison, though each gets two at least.
const SAMPLES: u64 = 1024;

pub struct SameFiles<'a> {
    world: &'a World,
    /// Whether any rank stands elsewhere than rank 0.
    is_needed: bool,
    /// Whether this is the first rank of its host and working directory.
    looks: bool,
}

impl<'a> SameFiles<'a> {
    pub fn new(world: &'a World) -> Self {
        let own = format!("{} {:?}", host_name(), std::env::current_dir().ok());
        let places = world.all_gather(OPERATION, own.clone());
        Self { world, is_needed: places.iter().any(|place| *place != own), looks: !places[..world.rank].contains(&own) }
    }

    /// Refuses `key`'s `path` if `list` gives a rank other files than rank 0. `None` is no opinion: from the
    /// leader, it leaves the complaint to whoever reads the files.
    pub fn require(&self, key: &str, path: &str, list: impl Fn() -> Option<Vec<PathBuf>>) -> Result<()> {
        if !self.is_needed {
            return Ok(());
        }
        let look = || list().map(|files| digest(&files));
        let own = self.world.patiently(OPERATION, || self.looks.then(look).flatten());
        let leaders = self.world.on_rank_zero(OPERATION, || Ok(own))?;
        self.world.together(OPERATION, || match own.zip(leaders) {
            Some((own, leaders)) if own != leaders => Err(Error::config(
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
    let (mut hash, samples) = (Xxh3::new(), (SAMPLES / files.len().max(1) as u64).max(2));
    for file in files {
        let is_readable = sample(file, samples, &mut hash).is_ok();
        hash.update(&[is_readable.into()]);
    }
    hash.digest()
}

/// Hashes the size, and stretches that are spread evenly from the first byte to the last. They cover a small file.
fn sample(path: &Path, most_samples: u64, hash: &mut Xxh3) -> std::io::Result<()> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    hash.update(&size.to_le_bytes());
    let (samples, mut bytes) =
        (size.div_ceil(SAMPLE_BYTES).min(most_samples), vec![0; size.min(SAMPLE_BYTES) as usize]);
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
        let (file, mut random) = (tempfile::NamedTempFile::new().unwrap(), fastrand::Rng::with_seed(3));
        let notices_change = |size: u64, at: u64| {
            [0, size].into_iter().for_each(|size| file.as_file().set_len(size).unwrap());
            let before = digest(&[file.path().into()]);
            file.as_file().write_all_at(&[1], at).unwrap();
            digest(&[file.path().into()]) != before
        };
        for size in (0..200).map(|_| 1 + random.u64(..10 * SAMPLE_BYTES)).collect::<Vec<_>>() {
            assert!(notices_change(size, random.u64(..size)) && notices_change(size, size));
        }
        let huge = 1 << 30;
        assert!(notices_change(huge, 0) && notices_change(huge, huge - 1) && !notices_change(huge, SAMPLE_BYTES));
    }
}
