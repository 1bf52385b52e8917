//! A reference model's scores of one data set's pairs, as they are kept on disk. `docs/formats.md` defines the format.
//!
//! They are a folder of small files that never change. So a kill loses only what was not yet written, and any number of
//! jobs can fill one folder at once, with no lock.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::error::{FileContext, Result};
use crate::files::{Staged, readable_entries};

const VERSION: u32 = 1;

/// By a pair's index: the log-probabilities of its chosen and its rejected answer.
pub type PairScores = BTreeMap<usize, [f64; 2]>;

#[derive(Serialize, Deserialize)]
struct ScoreFile {
    version: u32,
    scores: PairScores,
}

pub struct ScoreFolder {
    path: PathBuf,
    /// The files that have been read or written.
    seen: BTreeSet<String>,
}

/// A file is named after the hash of its content, which shows any damage.
fn name_for(bytes: &[u8]) -> String {
    format!("{:032x}.json", xxh3_128(bytes))
}

impl ScoreFolder {
    /// The folder need not exist.
    pub fn new(path: PathBuf) -> Self {
        Self { path, seen: BTreeSet::new() }
    }

    /// Adds what the new files have to `scores`. A pair that has a score keeps it.
    pub fn read_new_into(&mut self, scores: &mut PairScores) {
        let names = readable_entries(&self.path).filter_map(|entry| entry.file_name().into_string().ok());
        for name in BTreeSet::from_iter(names.filter(|name| name.ends_with(".json"))) {
            if !self.seen.insert(name.clone()) {
                continue;
            }
            let path = self.path.join(&name);
            let intact = fs::read(&path).ok().filter(|bytes| name_for(bytes) == name);
            match intact.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
                Some(ScoreFile { version: VERSION, scores: found }) => {
                    for (pair, log_probs) in found {
                        scores.entry(pair).or_insert(log_probs);
                    }
                }
                _ => log::warn!("passing over {}, which is damaged or from a later release", path.display()),
            }
        }
    }

    pub fn add(&mut self, scores: PairScores) -> Result<()> {
        if scores.is_empty() {
            return Ok(());
        }
        let bytes = serde_json::to_vec(&ScoreFile { version: VERSION, scores }).expect("scores are plain data");
        let name = name_for(&bytes);
        let path = self.path.join(&name);
        let mut staged = Staged::new(&path)?;
        staged.file().write_all(&bytes).while_trying("write", &path)?;
        self.seen.insert(name);
        // This also mends a damaged file that had the same scores.
        staged.replace()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: PathBuf) -> PairScores {
        let mut scores = PairScores::new();
        ScoreFolder::new(path).read_new_into(&mut scores);
        scores
    }

    #[test]
    fn scores_come_back_to_the_bit_and_a_damaged_file_gives_none() {
        let mut random = fastrand::Rng::with_seed(1);
        let dir = tempfile::tempdir().unwrap();
        let scores = PairScores::from_iter((0..200).map(|pair| (7 * pair, [-1e3 * random.f64(), -random.f64()])));
        let mut early = scores.clone();
        ScoreFolder::new(dir.path().into()).add(early.split_off(&700)).unwrap();
        let late_file = readable_entries(dir.path()).next().unwrap().path();
        ScoreFolder::new(dir.path().into()).add(early.clone()).unwrap();
        assert_eq!(read(dir.path().into()), scores);
        fs::write(&late_file, fs::read_to_string(&late_file).unwrap().replacen("707", "708", 1)).unwrap();
        assert_eq!(read(dir.path().into()), early);
    }
}
