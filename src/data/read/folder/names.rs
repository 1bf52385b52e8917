//! What the names of files and folders say of their splits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

use crate::data::Split;
use crate::data::read::{DataFile, Format, warn_once};

/// These have the endings of data files, and are none. They are compared in lower case.
const NOT_DATA: &str = "config.json dataset_info.json dataset_infos.json dataset_dict.json state.json license.txt \
                        licence.txt readme.txt requirements.txt";
/// The words that stand for each usual split. The first is its name.
pub const TRAIN: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev"];
const TEST: &[&str] = &["test", "testing", "eval", "evaluation"];
const MAX_NAMED: usize = 8;
const REMEDY: &str = "Name a subfolder, or the files with a glob";

/// Each split's files, by its name.
pub type Splits = BTreeMap<String, Vec<String>>;

pub fn is_hidden(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with('.') || part == "__MACOSX" || part == "__pycache__")
}

/// `None` for a file that has no rows of the data set.
pub fn format_of(name: &str) -> Option<Format> {
    let last_part = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let is_cache_of_map = last_part.starts_with("cache-") && last_part.ends_with(".arrow");
    let may_be_data = !is_hidden(name) && !is_cache_of_map && !NOT_DATA.split(' ').any(|known| known == last_part);
    DataFile::new(name.into()).ok().filter(|_| may_be_data).map(|data_file| data_file.format)
}

pub fn first_few<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more = if names.len() > MAX_NAMED { ", ..." } else { "" };
    Vec::from_iter(names.take(MAX_NAMED).map(String::as_str)).join(", ") + more
}

/// The usual splits that the `words` stand for.
fn meanings<'a>(words: impl Iterator<Item = &'a str>) -> BTreeSet<&'static str> {
    let meaning =
        |word: &str| [TRAIN, VALIDATION, TEST].into_iter().find(|words| words.contains(&&*word.to_lowercase()));
    words.filter_map(meaning).map(|words| words[0]).collect()
}

/// The usual splits that a path stands for, by the innermost of its parts that names any, and the index of that part.
fn splits_named_in(path: &str) -> Option<(usize, BTreeSet<&'static str>)> {
    let is_document = format_of(path) == Some(Format::Text);
    let parts = Vec::from_iter(path.split('/'));
    let in_part = |(index, part): (usize, &&str)| {
        // A document's title may have any word in it.
        let is_title = is_document && index + 1 == parts.len();
        let ends_word =
            |letter: char| if is_title { letter == '.' || letter.is_ascii_digit() } else { !letter.is_alphabetic() };
        Some((index, meanings(part.split(ends_word)))).filter(|(_, splits)| !splits.is_empty())
    };
    parts.iter().enumerate().rev().find_map(in_part)
}

/// A name that all the shards of one split have in common, such as "data/train_sft-*.parquet".
fn split_of(path: &str) -> Result<Option<String>, String> {
    static NUMBERING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\d{5}-of-\d{5}(-[0-9a-f]+)?|\d+").expect("the pattern is valid"));
    let Some((innermost, named)) = splits_named_in(path) else { return Ok(None) };
    if named.len() > 1 {
        return Err(format!("has {path}, which could be of several splits. {REMEDY}"));
    }
    let mut is_within_split = false;
    let parts = path.split('/').take(innermost + 1).map(|part| {
        is_within_split |= splits_named_in(part).is_some();
        if is_within_split { NUMBERING.replace_all(part, "*") } else { part.into() }
    });
    Ok(Some(Vec::from_iter(parts).join("/")))
}

/// The one entry of `splits` that `split` takes.
pub fn pick(mut splits: Splits, split: Split) -> Result<Vec<String>, String> {
    let wanted: &[&str] = if split == Split::Train { &[TRAIN[0]] } else { &[VALIDATION[0], TEST[0]] };
    for &name in wanted {
        if let Some(files) = splits.remove(name) {
            return Ok(files);
        }
        let stands_for_it = |own: &&String| splits_named_in(own).is_some_and(|(_, named)| named.contains(name));
        match Vec::from_iter(splits.keys().filter(stands_for_it))[..] {
            [] => {}
            [only] => return Ok(splits[only].clone()),
            ref several => {
                return Err(format!("has several {name} splits: {}. {REMEDY}", first_few(several.iter().copied())));
            }
        }
    }
    let or_else = if split == Split::Train { "" } else { ", or set data.validation_split" };
    Err(format!("has no {} split, only {}. {REMEDY}{or_else}", wanted.join(" or "), first_few(splits.keys())))
}

/// Those of the `files` that start with `prefix` and are of `split`. If none of their names tells of a split, all are.
pub fn select(files: &BTreeSet<String>, prefix: &str, split: Split) -> Result<Vec<String>, String> {
    let data = files.iter().filter(|name| name.starts_with(prefix) && format_of(name).is_some()).cloned();
    let (mut left_out, mut data): (Vec<_>, Vec<_>) = data.partition(|name| format_of(name) == Some(Format::Text));
    // A few text files beside tables are notes.
    if left_out.len() > data.len() {
        data.append(&mut left_out);
    }
    let mut splits = Splits::new();
    let mut unnamed = Vec::new();
    for name in data {
        match split_of(&name[prefix.len()..])? {
            Some(split) => splits.entry(split).or_default().push(name),
            None => unnamed.push(name),
        }
    }
    if !splits.is_empty() && unnamed.len() > splits.values().map(Vec::len).sum() {
        return Err(format!("has {}, but most of its files are in no split. {REMEDY}", first_few(splits.keys())));
    }
    let selected = if splits.is_empty() { std::mem::take(&mut unnamed) } else { pick(splits, split)? };
    refuse_copies(&selected)?;
    left_out.append(&mut unnamed);
    if !left_out.is_empty() {
        warn_once(format!("{}: these files are left out: {}", split.key(), first_few(left_out.iter())));
    }
    Ok(selected)
}

/// Data is often published twice, in two formats or with and without compression.
fn refuse_copies(files: &[String]) -> Result<(), String> {
    static ENDINGS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)\.\w+(\.(gz|gzip|zst|zstd))?$").expect("the pattern is valid"));
    let first = files.first().ok_or("is a folder with no data file in it")?;
    let mut by_stem = BTreeMap::new();
    for name in files {
        let twin = by_stem.insert(ENDINGS.replace(name, ""), name);
        if let Some(other) = twin.or((format_of(name) != format_of(first)).then_some(first)) {
            return Err(format!("has both {other} and {name}, which may hold the same rows. {REMEDY}"));
        }
    }
    Ok(())
}
