//! What to tell a user whose setting is unknown: it is another trainer's, in the wrong table, or misspelt.

use std::sync::LazyLock;

use serde::Deserialize;

use super::{Config, TABLES};

/// If more keys than this match, none of them is suggested.
const MAX_SUGGESTIONS: usize = 3;
const MAX_EXPLAINED_KEYS: usize = 100;

/// Keys of other trainers that get the same advice.
#[derive(Deserialize)]
struct Group {
    /// The keys' names, separated by white space.
    names: String,
    advice: String,
}

static FOREIGN_KEYS: LazyLock<Vec<Group>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        group: Vec<Group>,
    }
    toml::from_str::<File>(include_str!("foreign_keys.toml")).expect("the tests read this file").group
});

/// Returns a line for each distinct piece of advice. Each line starts with the keys that it applies to.
pub fn explain_unknown_keys(keys: &[String]) -> String {
    struct Line<'a> {
        keys: Vec<&'a str>,
        problem: String,
    }
    let mut lines: Vec<Line> = Vec::new();
    for key in keys.iter().take(MAX_EXPLAINED_KEYS) {
        let problem = problem_with(key);
        match lines.iter_mut().find(|line| line.problem == problem) {
            Some(line) if line.keys.contains(&key.as_str()) => {}
            Some(line) => line.keys.push(key),
            None => lines.push(Line { keys: vec![key], problem }),
        }
    }
    let mut lines: Vec<_> = lines.iter().map(|line| format!("{}: {}", line.keys.join(", "), line.problem)).collect();
    if keys.len() > MAX_EXPLAINED_KEYS {
        lines.push(format!("and {} more", keys.len() - MAX_EXPLAINED_KEYS));
    }
    lines.join("\n  ")
}

/// Says what is wrong with one unknown key. It may be spelt as a `--flag`, or with the `+` of Hydra's overrides.
fn problem_with(given: &str) -> String {
    let key = given.trim_start_matches(['-', '+']).replace('-', "_").to_lowercase();
    let own_keys = Config::keys();
    if own_keys.contains(&key) {
        return format!("write it as {key}=VALUE");
    }
    if TABLES.contains(&given) {
        let advice = foreign_advice(&key).map(str::to_owned).unwrap_or_else(|| format!("set {given}.KEY"));
        return format!("is a table, not a key; {advice}");
    }
    let unknown = if given.starts_with('-') { "unknown flag" } else { "unknown key" };
    if let Some(advice) = advice_for(&key, &own_keys) {
        return format!("{unknown}; {advice}");
    }
    let table = key.split('.').next().unwrap_or_default();
    let siblings = Vec::from_iter(own_keys.iter().filter_map(|own| own.strip_prefix(table)?.strip_prefix('.')));
    if siblings.is_empty() {
        format!("{unknown}; leave it out, or find the setting that you want in docs/config.md")
    } else {
        format!("{unknown}; [{table}] has {}", siblings.join(", "))
    }
}

/// Tries each explanation of an unknown key in turn, from the most certain to the least.
fn advice_for(key: &str, own_keys: &[String]) -> Option<String> {
    if let Some(advice) = foreign_advice(key) {
        return Some(advice.to_owned());
    }

    let name = last_part(key);
    let mut foreign_tables = key.rsplit('.').skip(1).filter(|table| !TABLES.contains(table));
    let table_advice = foreign_tables.find_map(foreign_advice).map(str::to_owned);
    // A key named "path" could be the path of anything, so its table says more than its name.
    if name == "path" && table_advice.is_some() {
        return table_advice;
    }
    if let Some(keys) = list_suggestions(key, own_keys.iter().filter(|own| last_part(own) == name)) {
        return Some(format!("set {keys}"));
    }
    if table_advice.is_some() {
        return table_advice;
    }

    let own_table = key.split_once('.').map(|(table, _)| table).filter(|table| TABLES.contains(table));
    let is_in_own_table = |own: &str| own.split('.').next() == own_table;
    // In another table, a short name such as "test" is more often a word of its own than a typo for "text".
    let is_misspelt = |known: &str| (is_in_own_table(known) || name.len() > 4) && is_typo_of(name, last_part(known));
    if let Some(keys) = list_suggestions(key, own_keys.iter().filter(|own| is_misspelt(own))) {
        return Some(format!("did you mean {keys}?"));
    }
    if let Some(table) = table_meant_by(key) {
        return Some(format!("did you mean {table}?"));
    }
    for (foreign, advice) in foreign_names() {
        if !foreign.contains('.') && is_misspelt(foreign) {
            return Some(format!("for {foreign}, {advice}"));
        }
    }

    let has_all_words = |own: &str| {
        let has = |word| last_part(own).split('_').any(|own_word| own_word == word);
        // A name of one word says too little to send the user to another table.
        (own_table.is_none() || is_in_own_table(own) || name.contains('_')) && name.split('_').all(has)
    };
    let keys = list_suggestions(key, own_keys.iter().filter(|own| has_all_words(own)))?;
    Some(format!("did you mean {keys}?"))
}

/// Each key of another trainer, with its advice.
fn foreign_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    FOREIGN_KEYS.iter().flat_map(|group| group.names.split_whitespace().map(|name| (name, group.advice.as_str())))
}

/// The advice for the longest name that `key` ends in.
fn foreign_advice(key: &str) -> Option<&'static str> {
    let ends_in = |name: &str| key.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    foreign_names().filter(|(name, _)| ends_in(name)).max_by_key(|(name, _)| name.len()).map(|(_, advice)| advice)
}

/// Joins the candidates with "or", keeping only those in `key`'s own table if it has any. Returns `None` if that leaves
/// none, or too many.
fn list_suggestions<'a>(key: &str, candidates: impl Iterator<Item = &'a String>) -> Option<String> {
    let table = key.split('.').next().and_then(table_meant_by);
    let (same_table, other_tables): (Vec<_>, Vec<_>) =
        candidates.map(String::as_str).partition(|own| own.split('.').next() == table);
    let offered = if same_table.is_empty() { other_tables } else { same_table };
    (1..=MAX_SUGGESTIONS).contains(&offered.len()).then(|| offered.join(" or "))
}

/// The table that `name` is, or is a misspelling of.
fn table_meant_by(name: &str) -> Option<&'static str> {
    TABLES.into_iter().find(|table| name == *table || is_typo_of(name, table))
}

fn last_part(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}

/// Whether `given` is within a typo or two of `known`. A very short name allows none, since one edit to it gives a
/// different word.
pub fn is_typo_of(given: &str, known: &str) -> bool {
    let max_edits = match known.len() {
        0..4 => 0,
        4..12 => 1,
        _ => 2,
    };
    given.len().abs_diff(known.len()) <= max_edits && strsim::damerau_levenshtein(given, known) <= max_edits
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_key_that_the_advice_names_exists() {
        let key = regex::Regex::new(&format!(r"\b({})\.\w+", TABLES.join("|"))).unwrap();
        let named = BTreeSet::from_iter(
            FOREIGN_KEYS.iter().flat_map(|group| key.find_iter(&group.advice)).map(|found| found.as_str().to_owned()),
        );
        assert!(named.len() > 40);
        let own_keys = BTreeSet::from_iter(Config::keys());
        let missing: Vec<_> = named.difference(&own_keys).collect();
        assert!(missing.is_empty(), "{missing:?}");
        // A key in a misspelt table would escape that search.
        let dotted = regex::Regex::new(r"[a-z]\w*\.[a-z]\w*").unwrap();
        for found in FOREIGN_KEYS.iter().flat_map(|group| dotted.find_iter(&group.advice)) {
            let is_file = [".json", ".jsonl", ".md"].iter().any(|ending| found.as_str().ends_with(ending));
            assert!(is_file || named.contains(found.as_str()) || found.as_str() == "mlp.up_proj", "{}", found.as_str());
        }
    }

    /// Once meshtune has a key, advice for that name is out of date.
    #[test]
    fn a_foreign_name_is_listed_once_and_is_not_our_own() {
        let mut seen = BTreeSet::new();
        for (name, _) in foreign_names() {
            assert!(seen.insert(name), "{name}");
        }
        let shadowed = Vec::from_iter(Config::keys().into_iter().filter(|key| foreign_advice(key).is_some()));
        // These names mean something else in Axolotl, ms-swift and TRL.
        assert_eq!(shadowed, ["data.tokens", "train.loss_scale", "output.dtype"]);
    }

    #[test]
    fn every_foreign_name_gets_its_advice_in_any_table_and_as_a_flag() {
        for (name, advice) in foreign_names().filter(|(name, _)| !name.contains('.')) {
            let flag = format!("--{}", name.replace('_', "-"));
            for given in [name.to_owned(), format!("parallel.{name}"), format!("my.args.{name}"), flag] {
                assert!(problem_with(&given).ends_with(advice), "{given}: {}", problem_with(&given));
            }
        }
    }

    #[test]
    fn any_one_typo_in_a_long_name_leads_to_its_key() {
        let mut random = fastrand::Rng::with_seed(3);
        for key in Config::keys().into_iter().filter(|key| last_part(key).len() > 6) {
            for _ in 0..10 {
                let mut typo = key.clone().into_bytes();
                let at = random.usize(key.len() - last_part(&key).len()..key.len() - 1);
                match random.u8(..3) {
                    0 => drop(typo.remove(at)),
                    1 => typo.insert(at, random.lowercase() as u8),
                    _ => typo.swap(at, at + 1),
                }
                let typo = String::from_utf8(typo).unwrap();
                assert!(problem_with(&typo).contains(&key), "{typo}: {}", problem_with(&typo));
            }
        }
    }

    #[test]
    fn an_unrelated_name_gets_no_suggestion() {
        let in_tables = ["train.banana", "data.min_length", "optimizer.momentum", "lora.beta2x", "é.é"];
        let short = ["data.type", "data.size", "train.weight"];
        for given in in_tables.into_iter().chain(short).chain(["strict", "test", "type", "beta", "x", ""]) {
            assert!(!problem_with(given).contains("did you mean"), "{given}: {}", problem_with(given));
        }
        assert_eq!(problem_with("output.colour"), "unknown key; [output] has dir, dtype");
    }
}
