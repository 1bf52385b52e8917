//! A TOML file and its overrides become a typed, checked description of the run.

mod check;
mod table;
mod tables;
#[cfg(test)]
mod tests;
mod values;

use std::path::Path;

use serde::Serialize;
use toml::Value;

use crate::error::{Error, FileContext, Result};
use crate::files::read_text;
use table::Table;
pub use tables::*;
pub use values::*;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Config {
    pub model: Model,
    pub data: Data,
    pub train: Train,
    pub optimizer: Optimizer,
    pub parallel: Parallel,
    /// Present, even if empty: the base is frozen.
    pub lora: Option<Lora>,
    pub checkpoint: Checkpoint,
    pub output: Output,
    pub remote: Remote,
}

const TABLES: [&str; 9] = ["model", "data", "train", "optimizer", "parallel", "lora", "checkpoint", "output", "remote"];

impl Config {
    /// Reads a file, applies `table.key=value` overrides in order, and checks the result.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        // The parser would keep Windows line ends inside a multi-line template, and they would be trained.
        let text = read_text(path)?.replace("\r\n", "\n");
        Self::from_table(text.parse().in_file(path)?, overrides)
    }

    pub fn from_table(file: toml::Table, overrides: &[String]) -> Result<Self> {
        let mut config = Self::default();
        for (name, entries) in file {
            let (Value::Table(entries), Some(_)) = (entries, config.table(&name)) else {
                return Err(unknown_key(&name));
            };
            for (key, value) in entries {
                config.set(&format!("{name}.{key}"), vec![value])?;
            }
        }
        for assignment in overrides {
            let (key, text) = assignment
                .split_once('=')
                .ok_or_else(|| Error::config(assignment, "an override has the form table.key=value"))?;
            config.set(key.trim(), readings(text))?;
        }
        config.check()?;
        Ok(config)
    }

    pub fn to_table(&self) -> toml::Table {
        toml::Table::try_from(self).expect("every setting came from a TOML value")
    }

    /// Each key that has another value in `new`, with "was ..., is ...".
    pub fn differences(&self, new: &Self) -> Vec<(String, String)> {
        let tables = [self.to_table(), new.to_table()];
        let difference = |key: String| {
            let (table, name) = key.split_once('.')?;
            let [was, is] = tables.each_ref().map(|config| config.get(table).and_then(|table| table.get(name)));
            let show = |value: Option<&Value>| value.map_or("unset".into(), Value::to_string);
            (was != is).then(|| (key.clone(), format!("was {}, is {}", show(was), show(is))))
        };
        Self::keys().into_iter().filter_map(difference).collect()
    }

    /// Every key, as "table.key".
    pub fn keys() -> Vec<String> {
        let mut config = Self::default();
        let mut keys_of = |name| config.table(name).map_or(&[][..], |table| table.keys());
        TABLES.iter().flat_map(|name| keys_of(name).iter().map(move |key| format!("{name}.{key}"))).collect()
    }

    fn table(&mut self, name: &str) -> Option<&mut dyn Table> {
        Some(match name {
            "model" => &mut self.model,
            "data" => &mut self.data,
            "train" => &mut self.train,
            "optimizer" => &mut self.optimizer,
            "parallel" => &mut self.parallel,
            "lora" => self.lora.get_or_insert_default(),
            "checkpoint" => &mut self.checkpoint,
            "output" => &mut self.output,
            "remote" => &mut self.remote,
            _ => return None,
        })
    }

    /// Sets a key to the first candidate that suits its type.
    fn set(&mut self, full_key: &str, candidates: Vec<Value>) -> Result<()> {
        if let Some(argument) = full_key.strip_prefix("data.template_args.") {
            // The template's arguments have no declared types, so the first reading stands.
            let entry = candidates.into_iter().take(1).map(|value| (argument.to_owned(), value));
            self.data.template_args.get_or_insert_default().extend(entry);
            return Ok(());
        }
        let (name, key) = full_key.split_once('.').ok_or_else(|| unknown_key(full_key))?;
        let table =
            self.table(name).filter(|table| table.keys().contains(&key)).ok_or_else(|| unknown_key(full_key))?;
        let mut first_problem = None;
        for candidate in candidates {
            match table.set(key, candidate) {
                Ok(()) => return Ok(()),
                Err(problem) => first_problem.get_or_insert(problem),
            };
        }
        Err(Error::config(full_key, first_problem.unwrap_or_default()))
    }
}

/// What an override's text may mean: a TOML value, a number that TOML spells otherwise (".5"), or the text itself.
fn readings(text: &str) -> Vec<Value> {
    let typed = text.parse::<Value>().ok().or_else(|| text.parse().ok().map(Value::Float));
    // A date would pass for a string or a table, in a spelling that the user did not type.
    let typed = typed.filter(|value| !value.is_datetime());
    typed.into_iter().chain([Value::String(text.to_owned())]).collect()
}

fn unknown_key(given: &str) -> Error {
    let last_part = |key: &str| key.rsplit('.').next().unwrap_or(key).to_owned();
    // The name alone counts most, so that a right key in the wrong table is found.
    let likeness = |known: &String| {
        let weight = if last_part(given) == last_part(known) { 4.0 } else { 2.0 };
        weight * strsim::jaro_winkler(&last_part(given), &last_part(known)) + strsim::jaro_winkler(given, known)
    };
    let mut known = Config::keys();
    if !given.contains('.') {
        known.extend(TABLES.map(String::from));
    }
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).map_or("", String::as_str);
    if nearest == given {
        return Error::config(given, format!("is a table: set one of its keys, as {given}.KEY"));
    }
    Error::config(given, format!("unknown key; did you mean {nearest}?"))
}
