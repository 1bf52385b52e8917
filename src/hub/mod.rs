//! Hugging Face model folders: finding or downloading one, and reading its config, tokenizer, templates and weights.
//! Data sets come through the same client and cache.

mod cache;
mod chat_template;
mod client;
mod download;
mod files;
mod repository;
mod settings;
mod side_files;
#[cfg(test)]
pub mod testing;
mod tokenizer;
pub mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, FileContext, Result};
use crate::files::read_text;
pub use chat_template::{DEFAULT_TEMPLATE, Templates, TrainedTemplate};
pub use download::DatasetRepository;
pub use side_files::{SideFiles, side_files};
pub use tokenizer::Tokenizer;

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// This file of a run's best model says how it scored.
pub const VALIDATION_FILE: &str = "validation.json";
const MAIN: &str = "main";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// How much of a model a command reads. Each level includes the files of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Config,
    /// The tokenizer, the chat templates and the other small files.
    Tokenizer,
    Weights,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelFolder {
    /// An absolute path.
    pub dir: PathBuf,
    /// The commit that a hub id resolved to.
    pub revision: Option<String>,
    /// Texts that take the place of the files with these names, for this run and in its exports.
    edited: BTreeMap<String, String>,
    /// The tokens that those edits have added.
    pub new_tokens: BTreeSet<String>,
}

impl ModelFolder {
    pub fn new(dir: PathBuf, revision: Option<String>) -> Self {
        Self { dir, revision, edited: BTreeMap::new(), new_tokens: BTreeSet::new() }
    }

    /// Opens the folder `path`. If there is none, treats `path` as a hub id and downloads what `need` asks for.
    pub fn fetch(path: &str, revision: Option<&str>, need: Need) -> Result<Self> {
        let local = Path::new(path);
        if local.is_dir() {
            return Self::local(local, revision);
        }
        if local.exists() {
            return Err(Error::config("model.path", format!("{path} is a file; name the folder that holds {CONFIG}")));
        }
        if !download::is_hub_id(path) {
            return Err(Error::config("model.path", format!("there is no folder {path}")));
        }
        let settings = settings::Settings::from_environment()?;
        download::fetch(&settings, path, revision.unwrap_or(MAIN), None, need)
    }

    /// Downloads more files of the same commit of a hub model. `path` and `revision` are those given to `fetch`.
    pub fn fetch_more(&self, path: &str, revision: Option<&str>, need: Need) -> Result<()> {
        let Some(commit) = self.revision.as_deref() else { return Ok(()) };
        let settings = settings::Settings::from_environment()?;
        download::fetch(&settings, path, revision.unwrap_or(MAIN), Some(commit), need)?;
        Ok(())
    }

    fn local(dir: &Path, revision: Option<&str>) -> Result<Self> {
        if revision.is_some() {
            let problem = format!("applies to a hub id, but model.path is the folder {}", dir.display());
            return Err(Error::config("model.revision", problem));
        }
        if !dir.join(CONFIG).is_file() {
            let is_adapter = dir.join(ADAPTER_CONFIG).is_file();
            let hint = if is_adapter { ": it is a LoRA adapter, which belongs in lora.init_from" } else { "" };
            return Err(Error::config("model.path", format!("{} has no {CONFIG}{hint}", dir.display())));
        }
        Ok(Self::new(dir.canonicalize().in_file(dir)?, None))
    }

    /// The contents of `config.json`.
    pub fn config(&self) -> Result<Value> {
        self.object(CONFIG).map(Value::Object)
    }

    /// Makes every later read of the file `name` give this `value`. The folder itself is not written to.
    pub fn edit(&mut self, name: &str, value: &Value) {
        self.edited.insert(name.into(), format!("{value:#}\n"));
    }

    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.dir.join(name);
        self.edited.get(name).map_or_else(|| fs::read(&path).in_file(&path), |text| Ok(text.clone().into()))
    }

    fn text(&self, name: &str) -> Result<String> {
        self.edited.get(name).cloned().map_or_else(|| read_text(&self.dir.join(name)), Ok)
    }

    fn object(&self, name: &str) -> Result<Map<String, Value>> {
        serde_json::from_str(&self.text(name)?).in_file(&self.dir.join(name))
    }

    /// The JSON object in the file `name`, or `None` if the folder has no such file.
    fn optional_object(&self, name: &str) -> Result<Option<Map<String, Value>>> {
        let exists = self.edited.contains_key(name) || self.dir.join(name).exists();
        exists.then(|| self.object(name)).transpose()
    }
}

/// A key of `config.json` such as `eos_token_id`. A multimodal model may have it only in its `text_config`.
fn special_token_setting<'a>(config: &'a Value, key: &str) -> &'a Value {
    if config[key].is_null() { &config["text_config"][key] } else { &config[key] }
}

pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(path)?).in_file(path)
}
