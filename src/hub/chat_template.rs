//! The chat templates in a model's folder.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::{NAMED_TEMPLATES_DIR, PROCESSOR_TEMPLATE_FILE, TEMPLATE_FILE};
use super::side_files::{GENERATION_CONFIG, eos_token_ids};
use super::{CONFIG, ModelFolder, TOKENIZER_CONFIG};
use crate::error::{Error, Result};
use crate::files::{read_text, readable_entries};

pub const DEFAULT_TEMPLATE: &str = "default";

/// Jinja sources by name. Most models have only `DEFAULT_TEMPLATE`.
pub type Templates = BTreeMap<String, String>;

/// What a model must carry in order to be prompted as it was trained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainedTemplate {
    pub sources: Templates,
    /// The tokens that end an assistant's turn.
    pub stop_tokens: Vec<u32>,
}

impl ModelFolder {
    /// As in transformers, template files take precedence over the templates in `tokenizer_config.json`.
    pub fn chat_templates(&self) -> Result<Templates> {
        let mut templates = self.templates_in_files()?;
        if templates.is_empty() {
            templates = self.templates_in_tokenizer_config()?;
        }
        if templates.is_empty() { self.template_of_processor() } else { Ok(templates) }
    }

    /// Some multimodal models have their template only in a file of their processor's.
    fn template_of_processor(&self) -> Result<Templates> {
        let file = self.optional_object(PROCESSOR_TEMPLATE_FILE)?.unwrap_or_default();
        match file.get("chat_template").and_then(Value::as_str) {
            Some(source) if self.optional_object(CONFIG)?.is_some_and(|config| config.contains_key("text_config")) => {
                Ok([(DEFAULT_TEMPLATE.into(), source.into())].into())
            }
            _ => Ok(Templates::new()),
        }
    }

    fn templates_in_files(&self) -> Result<Templates> {
        let mut templates = Templates::new();
        for file in readable_entries(&self.dir.join(NAMED_TEMPLATES_DIR)) {
            let path = file.path();
            if let Some(file_name) = file.file_name().to_str()
                && let Some(name) = file_name.strip_suffix(".jinja")
                && path.is_file()
            {
                templates.insert(name.into(), read_text(&path)?);
            }
        }
        let default = self.dir.join(TEMPLATE_FILE);
        if default.is_file() {
            templates.insert(DEFAULT_TEMPLATE.into(), read_text(&default)?);
        }
        Ok(templates)
    }

    fn templates_in_tokenizer_config(&self) -> Result<Templates> {
        let config = self.optional_object(TOKENIZER_CONFIG)?.unwrap_or_default();
        let name_and_source =
            |entry: &Value| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
        let templates = match config.get("chat_template") {
            None | Some(Value::Null) => Some(Templates::new()),
            Some(Value::String(source)) => Some([(DEFAULT_TEMPLATE.into(), source.clone())].into()),
            Some(Value::Array(entries)) => entries.iter().map(name_and_source).collect(),
            Some(_) => None,
        };
        let problem = "chat_template must be a string, or a list of objects with a name and a template";
        templates.ok_or_else(|| Error::input(self.dir.join(TOKENIZER_CONFIG).display(), problem))
    }

    /// The folder's templates and stop tokens, if it has a template.
    pub fn trained_template(&self) -> Result<Option<TrainedTemplate>> {
        let sources = self.chat_templates()?;
        let generation_config = self.optional_object(GENERATION_CONFIG)?.unwrap_or_default();
        let stop_tokens =
            eos_token_ids(&generation_config).iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        Ok((!sources.is_empty()).then_some(TrainedTemplate { sources, stop_tokens }))
    }

    /// The text that `tokenizer_config.json` gives for a named token, such as "eos_token".
    pub fn named_token(&self, name: &str) -> Result<Option<String>> {
        let config = self.optional_object(TOKENIZER_CONFIG)?.unwrap_or_default();
        let Some(token) = config.get(name) else { return Ok(None) };
        Ok(token.as_str().or(token["content"].as_str()).map(Into::into))
    }
}
