//! Which files of a folder hold a split. It may be one that `save_to_disk` wrote, a data set's repository, or any other.
//!
//! The rules are those of `datasets`, apart from the cases in which that would guess. Those are refused.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::{AS_IN_A_SHELL, DataFile, Format};
use crate::config::OneOrMany;
use crate::data::Split;
use crate::files::read_text;

const SAVED_STATE: &str = "state.json";
const SAVED_SPLITS: &str = "dataset_dict.json";
const CARD: &str = "README.md";
/// These have the endings of data files, and are none. They are compared in lower case.
const NOT_DATA: [&str; 9] = [
    "config.json",
    "dataset_info.json",
    "dataset_infos.json",
    SAVED_SPLITS,
    SAVED_STATE,
    "license.txt",
    "licence.txt",
    "readme.txt",
    "requirements.txt",
];
/// The words that stand for each usual split. The first is its name.
const TRAIN: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev"];
const TEST: &[&str] = &["test", "testing", "eval", "evaluation"];
const MAX_DEPTH: usize = 16;
const MAX_NAMED: usize = 8;

/// A folder on the disk or on the hub. An error is words that follow its name.
pub struct Folder<'a> {
    /// Every file at any depth, by its path from the folder.
    pub files: BTreeSet<String>,
    pub read: &'a dyn Fn(&str) -> Result<String, String>,
}

/// Each split's files, by its name.
type Splits = BTreeMap<String, Vec<String>>;

/// The YAML at the top of a repository's README.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Card {
    configs: Vec<Subset>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Subset {
    config_name: String,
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

pub fn local_files(dir: &Path, split: Split) -> Result<Vec<PathBuf>, String> {
    let mut files = BTreeSet::new();
    list(dir, "", &mut files).map_err(|error| format!("cannot be listed: {error}"))?;
    let read = |name: &str| read_text(&dir.join(name)).map_err(|error| format!("cannot be read: {error}"));
    Ok(Folder { files, read: &read }.select(split)?.into_iter().map(|name| dir.join(name)).collect())
}

/// Adds the files below `dir`'s subfolder `prefix`, apart from hidden ones.
pub fn list(dir: &Path, prefix: &str, files: &mut BTreeSet<String>) -> std::io::Result<()> {
    if prefix.matches('/').count() > MAX_DEPTH {
        return Err(std::io::Error::other(format!("{prefix} is more than {MAX_DEPTH} folders deep")));
    }
    for entry in std::fs::read_dir(dir.join(prefix))? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        if is_hidden(&name) {
            continue;
        }
        if entry.path().is_dir() {
            list(dir, &format!("{name}/"), files)?;
        } else {
            files.insert(name);
        }
    }
    Ok(())
}

fn is_hidden(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with('.') || part == "__MACOSX" || part == "__pycache__")
}

fn format_of(name: &str) -> Option<Format> {
    let last_part = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let may_be_data = !is_hidden(name) && !NOT_DATA.contains(&last_part.as_str());
    DataFile::new(name.into()).ok().filter(|_| may_be_data).map(|data_file| data_file.format)
}

fn first_few<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more = if names.len() > MAX_NAMED { ", ..." } else { "" };
    Vec::from_iter(names.take(MAX_NAMED).map(String::as_str)).join(", ") + more
}

impl Folder<'_> {
    pub fn select(&self, split: Split) -> Result<Vec<String>, String> {
        if self.files.contains(SAVED_SPLITS) {
            let saved = self.files.iter().filter_map(|name| name.strip_suffix(SAVED_STATE)?.strip_suffix('/'));
            let splits = saved.map(|name| (name.into(), vec![format!("{name}/")])).collect();
            return self.saved_files(&pick(splits, split)?[0]);
        }
        if self.files.contains(SAVED_STATE) && self.files.iter().any(|name| name.ends_with(".arrow")) {
            return self.saved_files("");
        }
        let subset = self.default_subset()?;
        let dir = subset.data_dir.map_or(String::new(), |dir| format!("{}/", dir.trim_end_matches('/')));
        let patterns = match subset.data_files {
            None => return self.select_by_names(&dir, split),
            Some(DataFiles::Train(patterns)) => Splits::from([(TRAIN[0].into(), patterns.as_slice().into())]),
            Some(DataFiles::BySplit(all)) => {
                all.into_iter().map(|own| (own.split, own.path.as_slice().into())).collect()
            }
        };
        let mut files = Vec::new();
        for pattern in pick(patterns, split)? {
            let pattern = format!("{dir}{}", pattern.trim_start_matches("./"));
            files.extend(
                self.matching(&pattern).map_err(|problem| format!("has {pattern} in its {CARD}, which {problem}"))?,
            );
        }
        Ok(files)
    }

    /// The data files that a glob matches, by name.
    pub fn matching(&self, pattern: &str) -> Result<Vec<String>, String> {
        // Unlike the `glob` crate, `datasets` takes a last `**` to match files.
        let pattern = pattern.strip_suffix("**").map_or(pattern.into(), |start| format!("{start}**/*"));
        let glob = glob::Pattern::new(&pattern).map_err(|error| format!("is not a valid glob: {error}"))?;
        let matches = |name: &&String| glob.matches_with(name, AS_IN_A_SHELL) && format_of(name).is_some();
        let files = Vec::from_iter(self.files.iter().filter(matches).cloned());
        if files.is_empty() { Err("matches no data file".into()) } else { Ok(files) }
    }

    /// `map` leaves its caches in such a folder, so only the files that it lists are the data.
    fn saved_files(&self, dir: &str) -> Result<Vec<String>, String> {
        #[derive(Deserialize)]
        struct State {
            _data_files: Vec<Shard>,
        }
        #[derive(Deserialize)]
        struct Shard {
            filename: String,
        }
        let name = format!("{dir}{SAVED_STATE}");
        let state: State =
            serde_json::from_str(&(self.read)(&name)?).map_err(|error| format!("has a bad {name}: {error}"))?;
        let files = Vec::from_iter(state._data_files.iter().map(|shard| format!("{dir}{}", shard.filename)));
        match files.iter().find(|file| !self.files.contains(*file)) {
            Some(missing) => Err(format!("lacks {missing}, which its {name} lists")),
            None if files.is_empty() => Err("has no rows".into()),
            None => Ok(files),
        }
    }

    fn default_subset(&self) -> Result<Subset, String> {
        let text = if self.files.contains(CARD) { (self.read)(CARD)? } else { String::new() };
        let mut lines = text.trim_start().lines();
        if lines.next().map(str::trim_end) != Some("---") {
            return Ok(Subset::default());
        }
        let yaml = Vec::from_iter(lines.take_while(|line| line.trim_end() != "---")).join("\n");
        let card: Option<Card> = serde_saphyr::from_str(&yaml)
            .map_err(|error| format!("has a {CARD} whose YAML cannot be read ({error}); name its files with a glob"))?;
        let mut subsets = card.unwrap_or_default().configs;
        let marked = subsets.iter().position(|subset| subset.default || subset.config_name == "default");
        match marked.or((subsets.len() == 1).then_some(0)) {
            Some(index) => Ok(subsets.swap_remove(index)),
            None if subsets.is_empty() => Ok(Subset::default()),
            None => Err(format!(
                "has several subsets and no default: {}. Name the subfolder of one, or its files with a glob",
                first_few(subsets.iter().map(|subset| &subset.config_name))
            )),
        }
    }

    /// A folder whose files' names tell of no split is taken whole.
    fn select_by_names(&self, dir: &str, split: Split) -> Result<Vec<String>, String> {
        let mut data =
            Vec::from_iter(self.files.iter().filter(|name| name.starts_with(dir) && format_of(name).is_some()));
        // Beside tables, text files are notes.
        if data.iter().any(|name| format_of(name) != Some(Format::Text)) {
            data.retain(|name| format_of(name) != Some(Format::Text));
        }
        let mut splits = Splits::new();
        let mut others = Vec::new();
        for name in data {
            match split_of(&name[dir.len()..]) {
                Some(split) => splits.entry(split).or_default().push(name.clone()),
                None => others.push(name.clone()),
            }
        }
        let files = if splits.is_empty() {
            others
        } else if others.is_empty() {
            pick(splits, split)?
        } else {
            let files = pick(splits, split)?;
            log::warn!("{}: these files are in no split, and are left out: {}", split.key(), first_few(others.iter()));
            files
        };
        let first = files.first().ok_or("is a folder with no data file in it")?;
        match files.iter().find(|name| format_of(name) != format_of(first)) {
            Some(other) => {
                Err(format!("has both {first} and {other}, which may hold the same rows; name the files with a glob"))
            }
            None => Ok(files),
        }
    }
}

/// The usual split that one of the words of `text` stands for. Digits part words too.
fn usual_split_in(text: &str) -> Option<&'static str> {
    let mut words = text.split(|letter: char| !letter.is_alphabetic());
    let meaning =
        |word: &str| [TRAIN, VALIDATION, TEST].into_iter().find(|words| words.contains(&&*word.to_lowercase()));
    words.find_map(meaning).map(|words| words[0])
}

fn split_of(name: &str) -> Option<String> {
    static SHARD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$").expect("the pattern is valid"));
    // A shard has its split's whole name, such as "train_sft".
    if let Some(found) = SHARD.captures(name).filter(|found| usual_split_in(&found[1]).is_some()) {
        return Some(found[1].into());
    }
    usual_split_in(name).map(String::from)
}

fn pick(mut splits: Splits, split: Split) -> Result<Vec<String>, String> {
    let wanted: &[&str] = if split == Split::Train { &[TRAIN[0]] } else { &[VALIDATION[0], TEST[0]] };
    for &name in wanted {
        if let Some(files) = splits.remove(name) {
            return Ok(files);
        }
        match Vec::from_iter(splits.iter().filter(|(own, _)| usual_split_in(own) == Some(name)))[..] {
            [] => {}
            [(_, files)] => return Ok(files.clone()),
            _ => break,
        }
    }
    let remedy = if split == Split::Train { "" } else { ", or set data.validation_split" };
    Err(format!(
        "has no split named {}, only {}. Name the files with a glob{remedy}",
        wanted.join(" or "),
        first_few(splits.keys())
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `text` is that of every file that is read.
    fn selected(files: &str, text: &str, split: Split) -> String {
        let folder = Folder { files: files.split(' ').map(String::from).collect(), read: &|_| Ok(text.into()) };
        folder.select(split).map_or_else(|problem| problem, |files| files.join(" "))
    }

    #[test]
    fn splits_go_by_the_names_of_files_and_folders() {
        let shards = "data/test-00000-of-00001.parquet data/train-00000-of-00001-a0.parquet";
        for (files, train, validation) in [
            (shards, "data/train-00000-of-00001-a0.parquet", "data/test-00000-of-00001.parquet"),
            ("dev.csv test.csv my_train2.csv stats.json", "my_train2.csv", "dev.csv"),
            ("train/a.txt train/b.txt Val/c.txt LICENSE.txt", "train/a.txt train/b.txt", "Val/c.txt"),
            ("contest.jsonl.gz b.json notes.txt ._b.json", "b.json contest.jsonl.gz", "b.json contest.jsonl.gz"),
            ("train.h5 validation.h5", "train.h5", "validation.h5"),
        ] {
            assert_eq!(selected(files, "", Split::Train), train);
            assert_eq!(selected(files, "", Split::Validation), validation);
        }
    }

    #[test]
    fn a_card_and_a_saved_state_say_which_files_count() {
        let card = "---\r\nlicense: mit\r\nconfigs:\r\n- config_name: all\r\n  data_files: '*/*'\r\n- config_name: default\r\n  \
                    data_files:\r\n  - split: train\r\n    path: [b/**]\r\n---\r\n# Title: [";
        assert_eq!(selected("README.md a/train.json b/c/d.json", card, Split::Train), "b/c/d.json");
        let state = r#"{"_data_files": [{"filename": "data.arrow"}]}"#;
        assert_eq!(selected("state.json data.arrow cache-1.arrow", state, Split::Train), "data.arrow");
        let both = "dataset_dict.json test/state.json test/data.arrow train/state.json";
        assert_eq!(selected(both, state, Split::Validation), "test/data.arrow");
        assert!(selected(both, state, Split::Train).contains("lacks train/data.arrow"));
    }

    #[test]
    fn what_would_be_a_guess_is_refused() {
        let subsets = "---\nconfigs:\n- config_name: main\n- config_name: socratic\n---";
        for (files, split, words) in [
            ("README.md main/train.json socratic/train.json", Split::Train, "no default: main, socratic"),
            ("train_gen-00000-of-00001.json train_sft-00000-of-00001.json", Split::Train, "only train_gen, train_sft"),
            ("train.json", Split::Validation, "data.validation_split"),
            ("train.json train.parquet", Split::Train, "may hold the same rows"),
            ("loader.py", Split::Train, "no data file"),
        ] {
            let message = selected(files, subsets, split);
            assert!(message.contains(words), "{message}");
        }
    }
}
