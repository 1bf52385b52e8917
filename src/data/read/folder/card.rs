//! The YAML at the top of a repository's README, which lists its subsets and their files.

use serde::Deserialize;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::names::{Splits, TRAIN};
use crate::config::OneOrMany;

#[derive(Deserialize)]
struct Card {
    configs: Option<Vec<Subset>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Subset {
    pub config_name: String,
    default: bool,
    data_dir: Option<String>,
    data_files: Option<DataFiles>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum DataFiles {
    Train(OneOrMany),
    BySplit(Vec<SplitFiles>),
}

#[derive(Deserialize)]
struct SplitFiles {
    split: String,
    path: OneOrMany,
}

pub fn subsets_in(readme: &str) -> Result<Vec<Subset>, serde_saphyr::Error> {
    let mut lines = readme.trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Vec::new());
    }
    let yaml = Vec::from_iter(lines.take_while(|line| line.trim_end() != "---")).join("\n");
    // Published cards repeat keys, and share one list of features among hundreds of subsets.
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
        with_snippet: false,
    };
    let card: Option<Card> = serde_saphyr::from_str_with_options(&yaml, options)?;
    Ok(card.and_then(|card| card.configs).unwrap_or_default())
}

/// A path without its `.` parts, and with a slash after each of the others.
fn as_prefix(path: &str) -> String {
    path.split('/').filter(|part| !["", "."].contains(part)).map(|part| format!("{part}/")).collect()
}

impl Subset {
    pub fn is_default(&self) -> bool {
        self.default || self.config_name == "default"
    }

    /// What the names of its files start with.
    pub fn prefix(&self) -> String {
        as_prefix(self.data_dir.as_deref().unwrap_or_default())
    }

    /// Each split's globs, from the repository's root. `None` if the files' names must tell.
    pub fn patterns(&self) -> Option<Splits> {
        let from_root = |patterns: &OneOrMany| {
            let whole = patterns.as_slice().iter().map(|pattern| self.prefix() + &as_prefix(pattern));
            whole.map(|pattern| pattern.trim_end_matches('/').into()).collect()
        };
        Some(match self.data_files.as_ref()? {
            DataFiles::Train(patterns) => Splits::from([(TRAIN[0].into(), from_root(patterns))]),
            DataFiles::BySplit(all) => all.iter().map(|own| (own.split.clone(), from_root(&own.path))).collect(),
        })
    }

    /// Whether all its files are in the folder with this `prefix`.
    pub fn lies_in(&self, prefix: &str) -> bool {
        match self.patterns() {
            Some(splits) => splits.values().flatten().all(|pattern| pattern.starts_with(prefix)),
            None => self.prefix().starts_with(prefix),
        }
    }
}
